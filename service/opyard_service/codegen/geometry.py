"""Loops as data: how many steps each takes, and how far each operand moves in a step."""

from collections.abc import Iterable
from typing import NamedTuple

from opyard._core.lengths import same

LINE_BYTES = 64  # of a CPU's cache


class Loop(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """One for each operand, in elements."""


def coalesced(loops: Iterable[Loop]) -> list[Loop]:
    """Drop loops of one step, and merge neighbours that every operand walks as if they were one."""
    merged: list[Loop] = []
    for loop in loops:
        if loop.extent == 1:
            continue
        if merged and same(merged[-1].strides, [step * loop.extent for step in loop.strides]):
            merged[-1] = Loop(merged[-1].extent * loop.extent, loop.strides)
        else:
            merged.append(loop)
    return merged


def flattened(loops: Iterable[Loop]) -> list[int]:
    """The table that `locate` reads in generated code."""
    return [number for loop in loops for number in (loop.extent, *loop.strides)]


def batch_strides(strides: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Of a stack of matrices, on each of a product's `rank` batch axes."""
    return (0,) * (rank - len(strides[:-2])) + strides[:-2]


def stacked(loops: list[Loop], rows: int, row_stride: int) -> tuple[list[Loop], int, int]:
    """Against one matrix, a batch of left operands that lie end to end is one tall operand.

    Takes and gives a product's batch loops, and its left operand's rows and their stride.
    """
    if loops:
        extent, (left, right, *_) = loops[-1]
        if same(right, 0) and (rows == 1 or same(left, rows * row_stride)):
            return loops[:-1], rows * extent, left // rows
    return loops, rows, row_stride


def ceil_div(number: int, unit: int) -> int:
    return (number + unit - 1) // unit


def round_up(number: int, unit: int) -> int:
    return (number + unit - 1) // unit * unit
