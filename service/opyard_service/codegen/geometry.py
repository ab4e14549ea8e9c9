"""Loops as data: how many steps each takes, and how far each operand moves in a step."""

from collections.abc import Iterable
from typing import NamedTuple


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
        if merged and merged[-1].strides == tuple(step * loop.extent for step in loop.strides):
            merged[-1] = Loop(merged[-1].extent * loop.extent, loop.strides)
        else:
            merged.append(loop)
    return merged


def flattened(loops: Iterable[Loop]) -> list[int]:
    """The table that `locate` reads in generated code."""
    return [number for loop in loops for number in (loop.extent, *loop.strides)]


def ceil_div(number: int, unit: int) -> int:
    return -(-number // unit)


def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit
