"""A run: the items that a loop or a branch on the server appends to a list, stacked in arrays.

It stands in the list as one item, so that the graph does not grow with their count.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opyard._array.number import converted
from opyard._array.symbol import Symbol, is_number, xp
from opyard._core.dtypes import BOOL, result_type
from opyard._core.lengths import is_supposed
from opyard._core.spec import Spec
from opyard._tracing.frontend.state.values import Refusal
from opyard._tracing.trace import Trace
from opyard._tracing.trees import Structure, flatten, unflatten

_READ_ONLY = "A list that a loop on the server has made holds copies. Write to np.stack of it."


class ItemKind(NamedTuple):
    """What all the items of a run have in common."""

    structure: Structure
    specs: tuple[Spec, ...]

    def joined(self, other: "ItemKind") -> "ItemKind":
        pairs = list(zip(self.specs, other.specs, strict=False))
        if self.structure != other.structure or any(a.shape != b.shape for a, b in pairs):
            raise unlike()
        if any(a.dtype != b.dtype and not (a.weak or b.weak) for a, b in pairs):
            raise unlike()
        specs = (
            Spec(a.shape, result_type(a.dtype, b.dtype), weak=a.weak and b.weak) for a, b in pairs
        )
        return ItemKind(self.structure, tuple(specs))


def unlike() -> Refusal:
    return Refusal(
        "What a loop or a branch on data appends to a list must be numbers, or arrays of one fixed "
        "shape, or tuples of those. Write into an array of the greatest size instead."
    )


@dataclass(frozen=True, eq=False)
class Run:
    kind: ItemKind
    columns: Sequence[Any]
    """For each leaf of an item, an array with a row for each item."""
    valid: Any = None
    """Which rows hold items. None, if all do."""

    @property
    def rows(self) -> Any:
        return self.columns[0].shape[0]

    @property
    def count(self) -> Any:
        return self.rows if self.valid is None else converted("item", xp.sum(self.valid))

    def compacted(self) -> "Run":
        if self.valid is None:
            return self
        (places,) = xp.nonzero(self.valid)
        return Run(self.kind, [xp.take(each, places, axis=0) for each in self.columns])

    def item(self, at: Any) -> Any:
        """Of a compacted run."""
        leaves = []
        for column, spec in zip(self.columns, self.kind.specs, strict=True):
            leaves.append(converted("item", column[at]) if spec.weak else column[at])
            if spec.shape:
                leaves[-1]._read_only = _READ_ONLY
        return unflatten(self.kind.structure, iter(leaves))

    def flags(self) -> Any:
        return xp.full((self.rows,), True, BOOL) if self.valid is None else self.valid

    def padded(self, kind: ItemKind, rows: int) -> "Run":
        """With that kind, and so many rows."""
        columns = [xp.astype(x, s.dtype) for x, s in zip(self.columns, kind.specs, strict=True)]
        run = Run(kind, columns, self.valid)
        return run if self.rows == rows else _concatenated([run, blank(kind, rows - self.rows)])

    def as_array(self) -> Any:
        """What `np.array` makes of the items of a compacted run."""

        def joined(tree: Any) -> Any:
            if isinstance(tree, dict):
                raise unlike()
            return tree if isinstance(tree, Symbol) else xp.stack(list(map(joined, tree)), axis=1)

        return xp.copy(joined(unflatten(self.kind.structure, iter(self.columns))))


@dataclass(frozen=True, eq=False)
class Earlier:
    """In a loop's body, it stands for all that the earlier steps have appended."""

    count: Any
    recall: Callable[[int], Any]
    """Gives the item that is so far from the end of the list, up to here."""


def blank(kind: ItemKind, rows: Any) -> Run:
    columns = [xp.zeros((rows, *spec.shape), spec.dtype) for spec in kind.specs]
    return Run(kind, columns, xp.zeros((rows,), BOOL))


def run_of(trace: Trace, items: Sequence[Any]) -> Run:
    """One for some items, among which there may be runs."""
    runs = [each if type(each) is Run else _of_one(trace, each) for each in items]
    kind = functools.reduce(ItemKind.joined, (run.kind for run in runs))
    return _concatenated([run.padded(kind, run.rows) if run.kind != kind else run for run in runs])


def _of_one(trace: Trace, item: Any) -> Run:
    if type(item) is Earlier:
        raise unreadable()
    leaves: list[Any] = []
    structure = flatten(item, leaves)
    are_numeric = all(
        is_number(x) or isinstance(x, Symbol | np.ndarray | np.generic) for x in leaves
    )
    if not (leaves and are_numeric and trace.has_specs):
        raise unlike()
    kind = ItemKind(structure, tuple(map(trace.spec, leaves)))
    if is_supposed([spec.shape for spec in kind.specs]):
        raise unlike()
    return Run(kind, [xp.expand_dims(xp.copy(each), 0) for each in leaves])


def _concatenated(runs: Sequence[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    columns = [xp.concat(list(each)) for each in zip(*(run.columns for run in runs), strict=True)]
    is_whole = all(run.valid is None for run in runs)
    return Run(runs[0].kind, columns, None if is_whole else xp.concat([x.flags() for x in runs]))


def count_of(items: Iterable[Any]) -> Any:
    counts = [each.count if type(each) in (Run, Earlier) else 1 for each in items]
    plain = sum(each for each in counts if type(each) is int)
    return sum((each for each in counts if type(each) is not int), plain)


def item_of(trace: Trace, items: Sequence[Any], at: Any) -> Any:
    """Of a list that has runs."""
    is_from_the_end = type(at) is int and at < 0
    if type(at) is int:
        for passed, each in enumerate(reversed(items) if is_from_the_end else items):
            if type(each) is Earlier and is_from_the_end:
                return each.recall(-at - passed)
            if type(each) in (Run, Earlier):
                break
            if passed == (-at - 1 if is_from_the_end else at):
                return each
    return run_of(trace, items).compacted().item(at)


def expanded(items: Iterable[Any]) -> list[Any]:
    """With each run's items in its place."""
    found: list[Any] = []
    for each in items:
        if type(each) is Earlier or (
            type(each) is Run and (each.valid is not None or is_supposed(each.rows))
        ):
            raise unreadable()
        found += map(each.item, range(each.rows)) if type(each) is Run else [each]
    return found


def unreadable() -> Refusal:
    return Refusal(
        "A loop or a branch on data appends to this list. In that loop, only its length and its "
        "last items can be read, and none removed. For a stack or a queue, use an array and a "
        "count."
    )
