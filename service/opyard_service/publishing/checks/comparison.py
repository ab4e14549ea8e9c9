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


class Agreement(enum.Enum):
    NONE = enum.auto()
    LOOSE = enum.auto()
    """Only within the effect of moving the inputs slightly, which may be enough to hide a fault."""
    CLOSE = enum.auto()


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
        except LimitExceeded:
            return Agreement.NONE
        return Agreement.LOOSE if passes(actual, expected, reference) else Agreement.NONE


def shows_little(results: Sequence[NDArray]) -> bool:
    """Whether each is one value over and over, as it often is for the zeros of a warm-up."""

    def is_constant(result: NDArray) -> bool:
        raw, step = bytes_of(result), result.itemsize
        pairs = ((raw[at : at + _BLOCK + step]) for at in range(0, raw.size, _BLOCK))
        return all(np.array_equal(each[:-step], each[step:]) for each in pairs)

    return all(map(is_constant, results))
