"""The clients, each a process."""

import contextlib
import multiprocessing
import os
import random
import time

import numpy as np

import opyard
from soak.grpc_roles import GRPC_ROLES
from soak.http_roles import bad_http_calls
from soak.ledger import Step
from soak.roles import HTTP_ROLES, Visit, Wrong

ROLES = [*HTTP_ROLES, bad_http_calls, *GRPC_ROLES]
HANG_SECONDS = 120
_STEPS_OF_A_VISIT = 30
_LONGEST_PAUSE = 0.5

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


class Crowd:
    """Its clients work for as long as the block lasts."""

    def __init__(self, size, url, ledger):
        self._size, self._url, self._ledger = size, url, ledger
        # An Event has a lock, which a client could hold as it is killed.
        self._must_leave = _PROCESSES.RawValue("b", False)

    def __enter__(self):
        self._clients = [self._start(seat) for seat in range(self._size)]
        return self

    def replace_one(self):
        seat = random.randrange(self._size)
        self._clients[seat].kill()
        self._clients[seat].join()
        self._clients[seat] = self._start(seat)

    def __exit__(self, *_):
        self._must_leave.value, start = True, time.monotonic()
        for seat, client in enumerate(self._clients):
            client.join(max(0, start + HANG_SECONDS - time.monotonic()))
            if client.exitcode != 0:
                outcome = "a hang" if client.exitcode is None else f"the status {client.exitcode}"
                self._ledger.add(Step(_role(seat).__name__, outcome, start, time.monotonic()))
                client.kill()

    def _start(self, seat):
        arguments = (seat, self._url, self._ledger, self._must_leave)
        client = _PROCESSES.Process(target=_work, args=arguments, daemon=True)
        client.start()
        return client


def _role(seat):
    return ROLES[seat % len(ROLES)]


def _work(seat, url, ledger, must_leave):
    os.nice(5)  # the clients share the server's cores, and there are many more of them
    role, generator = _role(seat), np.random.default_rng()
    transport = ("stream", "http")[seat // len(ROLES) % 2]
    while not must_leave.value and multiprocessing.parent_process().is_alive():
        with contextlib.ExitStack() as leaving:
            yard = None
            for _ in range(_STEPS_OF_A_VISIT):
                time.sleep(generator.uniform(0, _LONGEST_PAUSE))
                if must_leave.value:
                    break
                with _recorded(role, ledger):
                    yard = yard or leaving.enter_context(opyard.connect(url, transport=transport))
                    role(Visit(yard, generator, ledger))


@contextlib.contextmanager
def _recorded(role, ledger):
    start, outcome, detail = time.monotonic(), "right", ""
    try:
        yield
    except Exception as error:
        outcome = "wrong" if isinstance(error, Wrong) else type(error).__name__
        detail = str(error)[:300]
    ledger.add(Step(role.__name__, outcome, start, time.monotonic(), detail))
