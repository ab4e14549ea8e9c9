"""Judging a kernel's result on a caller's data, which may be of any size."""

import enum
from collections.abc import Sequence

import numpy as np

from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.errors import LimitExceeded
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.memory.pool import Reservation
from opyard_service.publishing.verification.judge import Inputs, Reference, judge
from opyard_service.publishing.verification.priorities import is_primitive
from opyard_service.publishing.verification.values import Kind
from opyard_service.registry.op import Call

_BLOCK = 2**15  # elements
# What the judge allocates for each element, once it must allow for cancellation.
_BYTES_PER_INPUT, _BYTES_PER_OUTPUT = 48, 160


class Agreement(enum.IntEnum):
    NONE = 0
    LOOSE = 1
    """Only with the allowance for cancellation, which on tiny values allows anything."""
    CLOSE = 2


def agreement(
    call: Call,
    actual: Sequence[NDArray],
    expected: Sequence[NDArray],
    inputs: Inputs,
    reference: Reference,
    pool: HostPool,
) -> Agreement:
    """Within the tolerances of verification. Most results are so near that they pass a block at a
    time. One that is not, and that there is no memory to judge whole, does not agree."""
    rng, is_strict = np.random.default_rng(0), is_primitive(call)

    def passes(ours: Sequence[NDArray], theirs: Sequence[NDArray], by: Reference | None) -> bool:
        return not judge(ours, theirs, inputs, by, rng, Kind.RANDOM, is_strict=is_strict).mismatch

    blocks = (
        (ours.reshape(-1)[at : at + _BLOCK], theirs.reshape(-1)[at : at + _BLOCK])
        for ours, theirs in zip(actual, expected, strict=True)
        for at in range(0, ours.size, _BLOCK)
    )
    if all(np.array_equal(bytes_of(x), bytes_of(y)) or passes([x], [y], None) for x, y in blocks):
        return Agreement.CLOSE
    with Reservation(pool) as workspace:
        try:
            workspace.grow(
                _BYTES_PER_INPUT * sum(each.size for each in inputs if each is not None)
                + _BYTES_PER_OUTPUT * sum(each.size for each in actual)
            )
            return Agreement.LOOSE if passes(actual, expected, reference) else Agreement.NONE
        except LimitExceeded:
            return Agreement.NONE


def has_constant(inputs: Inputs, results: Sequence[NDArray]) -> bool:
    """Whether a result, or an input of several elements, has only one value and NaNs."""

    def is_constant(array: NDArray) -> bool:
        flat = array.reshape(-1)
        blocks = (flat[at : at + _BLOCK] for at in range(0, flat.size, _BLOCK))
        return all(((each == flat[0]) | (each != each)).all() for each in blocks)

    return any(map(is_constant, (*(x for x in inputs if x is not None and x.size > 1), *results)))
