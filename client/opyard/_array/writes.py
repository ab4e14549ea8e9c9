"""Writing to an `Array`.

A write gives an array a new value, and passes it up through the views that the array was made by.
Other views of the same base are taken again when they are next read. So a resident base first lets
go of them, and the server finds nothing that needs the old value.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from opyard._array.symbol import (
    RECORDING,
    Family,
    Stored,
    Symbol,
    View,
    aliasing_views,
    lineage,
    xp,
)
from opyard._array.updates import Update, made, through
from opyard._core.errors import InvalidValue, Timeout
from opyard._core.lengths import fixed
from opyard._core.locks import Lock


def writable_root(symbol: Symbol) -> Symbol:
    """Raises if it is read-only."""
    views = aliasing_views(symbol)
    root = views[0][1].base if views else symbol
    for each in (root, *(each for each, _ in views)):
        if each._read_only is not None:
            raise InvalidValue(each._read_only)
    return root


def writing(symbol: Symbol) -> Lock:
    """A lock to hold throughout a write, which reads the whole base before it replaces it."""
    return writable_root(symbol)._family.turns.own


@contextlib.contextmanager
def writing_all(roots: Sequence[Symbol], timeout: float | None) -> Iterator[None]:
    """For a call that writes on the server. It may have done so even if it timed out."""
    held: list[Family] = []
    try:
        for family in sorted([root._family for root in roots], key=id):
            if not family.turns.own.acquire(True, timeout or -1):
                raise Timeout(f"Another call was writing to the array for {timeout:g} s.")
            held.append(family)
        for root in roots:
            _release_views(root)
        yield
    finally:
        for family in held:
            family.writes += 1
            family.turns.own.release()


def writes_to(symbol: Symbol) -> int:
    """How many there have been, to it or to any view of its base."""
    return symbol._family.writes


def write(symbol: Symbol, new: Symbol | Update) -> None:
    """Give `symbol` the value of `new`, which has its spec, and let its bases see the change."""
    with writing(symbol):
        root, views = lineage(symbol)
        fixed(root._family.guessed)
        stored = root._value if RECORDING.get() is None else None
        is_resident = isinstance(stored, Stored) and not stored.sharding
        for at, view in reversed(list(enumerate(views))):
            if is_resident and isinstance(new, Update) and _keep_order(views[: at + 1]):
                break
            new = through(view, new)
        try:
            if is_resident and isinstance(new, Update):
                args = [xp.copy(each) if _is_part_of(root, each) else each for each in new.args]
                _release_views(root)
                root._value.update(new.op, new.x.shape, args)
            else:
                (RECORDING.get() or root._backend).assign(root, made(new))
        finally:  # a call that timed out may have written too
            root._family.writes += 1


def _keep_order(views: Sequence[View]) -> bool:
    return all(view.lens.keeps_order for view in views)


def _is_part_of(root: Symbol, given: Any) -> bool:
    return isinstance(given, Symbol) and lineage(given)[0] is root


def _release_views(root: Symbol) -> None:
    """The server frees each one once no request in flight names it."""
    if (views := root._family.resident_views) is None:
        return
    for key in list(views):
        if (view := views.get(key)) is None:
            continue
        if (base := lineage(view)[0]) is view:  # it has turned out to be a copy
            views.pop(key, None)
        elif base is root:
            views.pop(key, None)
            view._value = view._value.released()
