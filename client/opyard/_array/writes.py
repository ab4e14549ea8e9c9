"""Writing to an `Array`.

Values never change. A write gives an array a new value, and passes it up through the views that
the array was made by. Other views of the same base are taken again when they are next read.
"""

import contextlib
from collections.abc import Iterator, Sequence

from opyard._array.symbol import RECORDING, Family, Symbol, aliasing_views, lineage, xp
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
        yield
    finally:
        for family in held:
            family.writes += 1
            family.turns.own.release()


def writes_to(symbol: Symbol) -> int:
    """How many there have been, to it or to any view of its base."""
    return symbol._family.writes


def write(symbol: Symbol, new: Symbol) -> None:
    """Give `symbol` the value of `new`, which has its spec, and let its bases see the change."""
    with writing(symbol):
        root, views = lineage(symbol)
        fixed(root._family.guessed)
        for view in reversed(views):
            new = view.lens.put(xp, view.base, new, view.output, *view.args, **view.kwargs)
        try:
            (RECORDING.get() or root._backend).assign(root, new)
        finally:  # a call that timed out may have written too
            root._family.writes += 1
