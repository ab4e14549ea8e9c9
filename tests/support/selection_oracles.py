"""Oracles of the ops whose shapes depend on data."""

import numpy as np


def nonzero(x, size):
    return np.nonzero(x)


def unique_all(x, size):
    return tuple(np.unique_all(x))
