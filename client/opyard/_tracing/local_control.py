"""Loops and branches on NumPy's own values, which run in this process and need no server."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._array.symbol import Symbol, is_number
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.spec import Spec
from opyard._tracing.lines import users_line

Code: TypeAlias = Callable[[list[Any]], Sequence[Any]]
"""A function from one flat list of arrays to another."""


def while_loop(test: Code, body: Code, state: list[Any]) -> list[Any]:
    state = list(map(copied, state))
    while is_true(*test(list(map(read_only, state)))):
        state = _next_state(state, body(state))
    return state


def scan(body: Code, state: list[Any], xs: list[Any], length: Any, reverse: bool) -> list[Any]:
    """The last state, and then the stacked outputs."""
    count, carried = _steps(xs, length), len(state)
    state, xs = list(map(copied, state)), list(map(read_only, xs))
    if not count:
        with np.errstate(all="ignore"):  # only the specs of its outputs are wanted
            ys = body([*map(copied, state), *(np.zeros(x.shape[1:], x.dtype) for x in xs)])
        return [*state, *(np.empty((0, *np.shape(y)), np.result_type(y)) for y in ys[carried:])]
    rows: list[Any] = [None] * count
    for at in reversed(range(count)) if reverse else range(count):
        results = body([*state, *(x[at] for x in xs)])
        rows[at] = list(map(copied, results[carried:]))
        state = _next_state(state, results[:carried])
    return [*state, *map(_stacked, zip(*rows, strict=True))]


def _stacked(rows: Sequence[Any]) -> Any:
    """A Python number takes the spec of the arrays that other steps gave."""
    like = next((row for row in rows if not is_number(row)), None)
    return np.stack([_as_like(row, like) for row in rows])


def _as_like(value: Any, like: Any) -> Any:
    is_beside_array = is_number(value) and like is not None and not is_number(like)
    return np.full_like(like, value)[()] if is_beside_array else value


def _steps(xs: Sequence[Any], length: Any) -> int:
    lengths = {np.shape(x)[0] if np.ndim(x) else -1 for x in xs}
    lengths |= set() if length is None else {operator.index(length)}
    if len(lengths) != 1 or min(lengths) < 0:
        shapes = [np.shape(x) for x in xs]
        raise InvalidValue(
            f"{users_line()}: A scan needs one length for axis 0 of its xs, which is not negative. "
            f"They have the shapes {shapes}, and length is {length}."
        )
    return int(lengths.pop())


def _next_state(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """A step may write to its state, so no array in that shares memory with any other."""
    state = []
    for at, (before, after) in enumerate(zip(old, new, strict=True)):
        after = _as_like(after, before)
        if not is_number(before) and (was := Spec.of(before)) != (now := Spec.of(after)):
            error = InvalidValue if was.dtype == now.dtype else InvalidType
            raise error(
                f"{users_line()}: The body of a loop must keep each shape and each dtype, but "
                f"value {at} is {was} and then {now}."
            )
        state.append(after if after is before else copied(after))
    return state


def is_true(flag: Any) -> bool:
    if not is_number(flag) and np.size(flag) != 1:
        raise InvalidValue(
            f"{users_line()}: A condition is one value, not {Spec.of(flag)}. Use any or all."
        )
    return bool(flag)


def copied(leaf: Any) -> Any:
    """A bool becomes NumPy's, for which `~` means what it does in a trace."""
    if isinstance(leaf, np.ndarray | Symbol):
        return leaf.copy()  # type: ignore[union-attr]
    return np.bool_(leaf) if type(leaf) is bool else leaf


def read_only(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf
