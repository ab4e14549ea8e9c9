"""Oracles of the ops whose shapes depend on data."""

import itertools

import numpy as np


def nonzero(x, size):
    return np.nonzero(x)


def unique_consecutive(x, size):
    runs = [list(run) for _, run in itertools.groupby(x.flat)]
    return np.array([run[0] for run in runs], x.dtype), np.array(list(map(len, runs)), np.int64)


def unique_all(x, size):
    return tuple(np.unique_all(x))
