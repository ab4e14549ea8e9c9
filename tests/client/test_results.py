"""A large result's memory is used again, but never while anything can still see it."""

import numpy as np
import pytest

SHAPE = (2**12, 2**11)


def filled(yard, value):
    return yard.ops.add(np.full((SHAPE[0], 1), value, np.float32), np.zeros(SHAPE[1], np.float32))


@pytest.mark.parametrize(
    "keep",
    [lambda y: y, lambda y: y[5:].T[::2], lambda y: memoryview(y[0]), np.from_dlpack],
    ids=["itself", "a view", "a buffer", "dlpack"],
)
def test_what_still_sees_a_result_is_unchanged_by_later_calls(any_yard, keep):
    kept = keep(filled(any_yard, 1))
    later = filled(any_yard, 2)
    later += 1
    assert (np.asarray(kept) == 1).all() and (later == 3).all()


def test_a_dropped_result_gives_its_memory_to_the_next(yard):
    address = filled(yard, 1).ctypes.data
    in_between = np.ones(SHAPE, np.float32)  # which would take that address, if it were free
    second = filled(yard, 2)
    assert second.ctypes.data == address != in_between.ctypes.data
    assert (second == 2).all()
