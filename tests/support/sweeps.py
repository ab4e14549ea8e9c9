"""Sweeps of which `make test` runs a part, and `make test-services` the rest."""

import pytest


def slow(cases):
    return [pytest.param(each, marks=pytest.mark.slow) for each in cases]
