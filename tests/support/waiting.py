"""Waiting for what another thread or process does."""

import time

PATIENCE = 60
"""Seconds, after which a test gives up on what should have been quick."""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
