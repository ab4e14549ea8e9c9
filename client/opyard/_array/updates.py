"""Updates that are not yet made. That of a view becomes one of its base, and so costs no more than
its own size, however large the view."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._array.keys import EVERYTHING, has_spec, is_whole
from opyard._array.lenses import LENSES
from opyard._array.symbol import View, shape_of, spec_of, xp
from opyard._core.lengths import Length
from opyard._core.spec import Shape


class Update(NamedTuple):
    """The value of `op(x, *args)`."""

    op: str
    x: Any
    args: Sequence[Any]


class _Deferring:
    """The ops, of which those that update part of an array give an `Update`."""

    def update_slice(self, x: Any, values: Any, key: Sequence[Any]) -> Any:
        update = Update("update_slice", x, (values, key))
        return made(update) if all(item is ... or _is_all(item) for item in key) else update

    def update_at(self, x: Any, indices: Any, values: Any) -> Update:
        return Update("update_at", x, (indices, values))

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return xp[op]


deferring = _Deferring()


def made(value: Any) -> Any:
    return xp[value.op](value.x, *value.args) if isinstance(value, Update) else value


def through(view: View, new: Any) -> Any:
    """The value of the view's base, once the view has the value `new`."""
    if isinstance(new, Update) and has_spec(view.base) and (update := _of_base(view, new)):
        return update
    return view.lens.put(deferring, view.base, made(new), view.output, *view.args, **view.kwargs)


def _of_base(view: View, update: Update) -> Update | None:
    if update.op == "update_at":
        return update._replace(x=view.base) if view.lens.keeps_order else None
    base, (values, key) = view.base, update.args
    if view.kwargs or (key := _spelled_out(key, update.x.shape)) is None:
        return None
    if view.lens is LENSES["slice"]:
        key = _composed(view.args[0], key, spec_of(base).shape)
    elif axes := _permutation(view):
        values = _permuted(values, [a for a, x in zip(axes, key, strict=True) if type(x) is slice])
        key = [key[axes.index(axis)] for axis in range(len(axes))]
    else:
        return None
    return None if key is None or values is None else Update(update.op, base, (values, tuple(key)))


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and is_whole(item)


def _spelled_out(key: Sequence[Any], shape: Shape) -> list[Any] | None:
    """With an int or a slice for each axis. None if it has anything else, or is wrong."""
    items = list(key)
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [EVERYTHING] * (len(shape) - len(items) + (at < len(items)))
    if len(items) != len(shape) or any(type(x) not in (int, Length, slice) for x in items):
        return None
    pairs = zip(items, shape, strict=True)
    return None if any(type(i) is type(n) is int and not -n <= i < n for i, n in pairs) else items


def _composed(outer: Sequence[Any], inner: Sequence[Any], shape: Shape) -> list[Any] | None:
    """The key of `x[outer][inner]`."""
    if (key := _spelled_out(outer, shape)) is None:
        return None
    axes = (axis for axis, item in enumerate(key) if type(item) is slice)
    for axis, item in zip(list(axes), inner, strict=True):
        if _is_all(key[axis]):
            key[axis] = item
        elif not _is_all(item):
            if not all(map(_is_plain, (shape[axis], key[axis], item))):
                return None
            key[axis] = _as_item(range(shape[axis])[key[axis]][item])
    return key


def _is_plain(item: Any) -> bool:
    if type(item) is not slice:
        return type(item) is int
    parts = (item.start, item.stop, item.step)
    return all(each is None or type(each) is int for each in parts) and item.step != 0


def _as_item(taken: int | range) -> int | slice:
    if isinstance(taken, int):
        return taken
    if len(taken) < 2:
        return slice(taken.start, taken.start + 1) if taken else slice(0, 0)
    return slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)


def _permutation(view: View) -> list[int] | None:
    """For each axis of a transpose, that of its base."""
    axes = list(range(spec_of(view.base).ndim))
    if view.lens is LENSES["matrix_transpose"]:
        return [*axes[:-2], *axes[:-3:-1]]
    if view.lens is not LENSES["permute_dims"]:
        return None
    given = view.args[0] if view.args else None
    return axes[::-1] if given is None else [axes[axis] for axis in np.ravel(given)]


def _permuted(values: Any, axes: Sequence[int]) -> Any:
    """They broadcast along these axes of the base, and the result along the same in order."""
    order, missing = np.argsort(axes).tolist(), len(axes) - len(shape_of(values))
    if order == sorted(order) or missing == len(axes):
        return values
    return None if missing < 0 else values[(None,) * missing].transpose(order)
