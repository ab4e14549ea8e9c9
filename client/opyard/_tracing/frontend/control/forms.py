"""Forms: how the values that a place can have after a loop's step or a branch travel as arrays.

A form has one alternative or more. Its leaves are a flag for each alternative but the last, and
then the arrays of each. Where the place has no such array, any array of that spec will do.
"""

import abc
import functools
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import layout_of, of_copy
from opyard._array.lenses import LENSES
from opyard._array.number import TYPES, Number
from opyard._array.symbol import (
    Symbol,
    View,
    is_number,
    is_scalar,
    lineage,
    numpy_layout,
    retaken,
    value_of,
    xp,
)
from opyard._core.dtypes import BOOL, kind_of
from opyard._core.graph import Ref
from opyard._core.lengths import Length, Real, is_supposed, may_equal, same
from opyard._core.spec import Spec
from opyard._tracing.frontend.context import Context, Strategy
from opyard._tracing.frontend.state.aliases import Memory
from opyard._tracing.frontend.state.guards import is_same
from opyard._tracing.frontend.state.places import DEAD, Attribute, attributes_of, instance_of
from opyard._tracing.frontend.state.values import Either, Refusal

Leaf: TypeAlias = Any
"""An array or a number, or None if any will do."""

FLAG = Spec((), BOOL, weak=True)
_MOST_ALTERNATIVES = 6
_TOWER = (int, float, complex)


class Join:
    """What the forms of one loop or branch share."""

    def __init__(self, context: Context, site: Hashable, *, is_loop: bool) -> None:
        self.context, self.site, self.is_loop = context, site, is_loop
        self.merges_arrays = context.strategy(site) is Strategy.MERGE
        self._filled: list[tuple[_Slot, Memory]] = []
        self._built: dict[_Slot, Memory] = {}
        self._containers: set[int] = set()

    def note_filled(self, slot: "_Slot", array: Symbol) -> None:
        self._filled.append((slot, self.context.aliases.memory(array)))

    def note_container(self, container: object) -> None:
        """It is rebuilt from its items, so two places would no longer share it."""
        if id(container) in self._containers:
            raise Refusal(
                f"Two names share a {type(container).__name__} that is made in a loop or a branch "
                "on data. Make it before, or give each a copy."
            )
        self._containers.add(id(container))

    def end_path(self, *, is_entry: bool = False) -> bool:
        """Once every form has given its leaves, which with `is_entry` are a loop's first state.
        Says whether more arrays may now be the same."""
        count = self._links()
        for slot, memory in self._filled:
            # The site that merged two arrays first is the one that can keep them apart.
            nearby = {**memory.peers, memory: self.site}
            old = {x: site for x, site in nearby.items() if self.context.undo_log.is_old(x.root)}
            slot.peers = old | slot.peers
            slot.lasting.update(() if is_entry else old)
            slot.mates |= {other for other, its in self._filled if its in nearby} - {slot}
        is_new = self._links() != count
        self._filled, self._containers = [], set()
        return is_new

    def _links(self) -> int:
        return sum(len(slot.peers) + len(slot.mates) for slot, _ in self._filled)

    def note_built(self, slot: "_Slot", array: Symbol) -> None:
        self._built[slot] = self.context.aliases.memory(array)

    def link(self, *, has_stepped: bool = False) -> None:
        """Once every form has been built. A loop that `has_stepped` has left its first state."""
        for slot, memory in self._built.items():
            mates = {self._built[x]: self.site for x in slot.mates if x in self._built}
            for peer, site in (slot.peers | mates).items():
                if not has_stepped or peer in slot.lasting or peer in mates:
                    self.context.aliases.link(memory, peer, site)
        self._built = {}


class _Alternative(abc.ABC):
    @abc.abstractmethod
    def covers(self, value: Any) -> bool: ...

    def specs(self) -> list[Spec]:
        return []

    def leaves(self, value: Any) -> list[Leaf]:
        return []

    @abc.abstractmethod
    def built(self, refs: Iterator[Ref]) -> Any: ...


class _Constant(_Alternative):
    """A value that is the same object on every path that has it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def covers(self, value: Any) -> bool:
        if type(value) is Length is type(self.value):
            return same(value, self.value)
        return is_same(value, self.value)

    def built(self, refs: Iterator[Ref]) -> Any:
        return self.value


class _Scalar(_Alternative):
    def __init__(self, join: Join, spec: Spec) -> None:
        self._join, self.spec = join, spec
        self._widened_at: Hashable | None = None

    def covers(self, value: Any) -> bool:
        join, spec = self._join, _scalar_spec(self._join, value)
        if spec == self.spec:
            self._widened_at = self._widened_at or join.context.widened.site_of(value)
            return True
        fits = join.is_loop and _fits(value, spec, self.spec)
        fits &= join.merges_arrays or self.spec.weak
        if fits and not self.spec.weak:
            self._widened_at = join.site
        return fits

    def specs(self) -> list[Spec]:
        return [self.spec]

    def leaves(self, value: Any) -> list[Leaf]:
        return [value]

    def built(self, refs: Iterator[Ref]) -> Any:
        value = traced_value(self._join.context, self.spec, next(refs))
        if self._widened_at and self._join.context.trace.has_specs:
            self._join.context.widened.note(value, self._widened_at)
        return value


class _Slot(_Alternative):
    """A new array, with the elements of whichever array a path has."""

    def __init__(self, join: Join, like: Any) -> None:
        self._join, self._spec = join, join.context.trace.spec(like)
        self._layout = self._layout_of(like)
        self.peers: dict[Memory, Hashable] = {}
        """The older arrays that it may be, each with the site that made that so."""
        self.lasting: set[Memory] = set()
        """Those that it may be after a step."""
        self.mates: set[_Slot] = set()

    def _layout_of(self, x: Any) -> Any:
        if not self._join.context.trace.has_specs:
            return None
        return of_copy(numpy_layout(x) if isinstance(x, Symbol) else layout_of(x))

    def covers(self, value: Any) -> bool:
        trace, undo_log = self._join.context.trace, self._join.context.undo_log
        if not trace.has_specs:  # and so the server settles what a number or an array becomes
            return is_number(value) or _is_array(self._join, value)
        if not _is_array(self._join, value):
            return False
        spec = trace.spec(value)
        is_alike = spec.dtype == self._spec.dtype and may_equal(spec.shape, self._spec.shape)
        is_apart = undo_log.is_old(value) or _fixed_view(self._join, value)
        may_merge = self._join.merges_arrays or not is_apart
        return is_alike and may_merge and self._layout_of(value) == self._layout

    def specs(self) -> list[Spec]:
        return [self._spec]

    def leaves(self, value: Any) -> list[Leaf]:
        if isinstance(value, np.ndarray):
            value = self._join.context.promotion.traced(value)
        if not is_number(value):
            self._join.note_filled(self, value)
        return [value]

    def built(self, refs: Iterator[Ref]) -> Any:
        trace = self._join.context.trace
        array = Array(trace, next(refs), is_variable=trace.has_specs)
        array._layout = self._layout
        self._join.note_built(self, array)
        return array


class _View(_Alternative):
    """The same fixed view of an older array, which is taken again after the loop or the branch."""

    def __init__(self, join: Join, root: Symbol, views: list[View]) -> None:
        self._join, self._root, self._views = join, root, views

    def covers(self, value: Any) -> bool:
        found = _fixed_view(self._join, value)
        return bool(found and found[0] is self._root and _route(found[1]) == _route(self._views))

    def built(self, refs: Iterator[Ref]) -> Any:
        return retaken(self._views, self._root)


def _fixed_view(join: Join, value: Any) -> tuple[Symbol, list[View]] | None:
    """Its root and its views, if the join keeps it apart as one."""
    context = join.context
    if join.merges_arrays or not context.trace.has_specs or not _is_array(join, value):
        return None
    if isinstance(value, np.ndarray):
        if not context.undo_log.is_old(context.promotion.root(value)):
            return None
        value = context.promotion.traced(value)
    root, views = lineage(value)
    are_fixed = all(x.lens in LENSES.values() and not x.is_open for x in views)
    return (root, views) if views and are_fixed and context.undo_log.is_old(root) else None


def _route(views: Sequence[View]) -> str:
    return repr([(x.lens, x.args, x.kwargs, x.output) for x in views])


class _Record(_Alternative):
    """A tuple, or else a list, a dict or an object of the user's that the path made."""

    def __init__(self, join: Join, like: Any) -> None:
        self._join, self._type = join, type(like)
        self._keys = list(_parts_of(like))
        self.forms = [Form(join) for _ in self._keys]

    def covers(self, value: Any) -> bool:
        is_alike = type(value) is self._type and _is_record(self._join, value)
        return is_alike and list(_parts_of(value)) == self._keys

    def parts(self, value: Any) -> Iterator[tuple["Form", Any]]:
        return zip(self.forms, _parts_of(value).values(), strict=True)

    def specs(self) -> list[Spec]:
        return [spec for form in self.forms for spec in form.specs()]

    def leaves(self, value: Any) -> list[Leaf]:
        if not isinstance(value, tuple):
            self._join.note_container(value)
        return [leaf for form, part in self.parts(value) for leaf in form.leaves(part)]

    def built(self, refs: Iterator[Ref]) -> Any:
        parts = [form.built(refs) for form in self.forms]
        if issubclass(self._type, tuple | list):
            container = getattr(self._type, "_make", self._type)(parts)
        else:
            make = dict if self._type is dict else functools.partial(instance_of, self._type)
            container = make(zip(self._keys, parts, strict=True))
        self._join.context.undo_log.note_birth(container)
        return container


class Form:
    def __init__(self, join: Join) -> None:
        self._join = join
        self._alternatives: list[_Alternative] = []

    def add(self, value: Any) -> bool:
        """Make it cover `value` too, and say whether that changed it."""
        value = self._join.context.resolved(value)
        if type(value) is Either:
            return self.add(value.if_true) | self.add(value.if_false)
        if value is DEAD:
            return False
        found = self._covering(value)
        if found is None:
            self._widen(value)
        if isinstance(record := found or self._covering(value), _Record):
            return any([form.add(part) for form, part in record.parts(value)]) or not found  # noqa: C419
        return found is None

    def _covering(self, value: Any) -> _Alternative | None:
        return next((each for each in self._alternatives if each.covers(value)), None)

    def _widen(self, value: Any) -> None:
        constants = [each for each in self._alternatives if isinstance(each, _Constant)]
        own = self._general(value)
        for wider in filter(None, (own, *(self._general(each.value) for each in constants))):
            covered = [each for each in constants if wider.covers(each.value)]
            if wider.covers(value) and (covered or (wider is own and not self._is_outer(value))):
                self._alternatives = [*(x for x in self._alternatives if x not in covered), wider]
                break
        else:
            self._alternatives.append(_Constant(value))
        if len(self._alternatives) > _MOST_ALTERNATIVES:
            raise Refusal(
                f"A value here keeps changing its type or its shape (it is now {_kind(value)}). A "
                "loop on data must keep them: make the array whole before it, and write into that."
            )

    def _general(self, value: Any) -> _Alternative | None:
        """One that covers every value of that kind."""
        if spec := _scalar_spec(self._join, value):
            return _Scalar(self._join, spec)
        if view := _fixed_view(self._join, value):
            return _View(self._join, *view)
        if _is_array(self._join, value):
            return _Slot(self._join, value)
        return _Record(self._join, value) if _is_record(self._join, value) else None

    def _is_outer(self, value: Any) -> bool:
        """Whether it can be used as it is, outside the loop or the branch."""
        if isinstance(value, Symbol | np.ndarray | list | dict) or _is_plain_object(
            self._join, value
        ):
            return self._join.context.undo_log.is_old(value)
        return not (isinstance(value, tuple) or is_supposed(value))

    def specs(self) -> list[Spec]:
        flags = [FLAG] * max(len(self._alternatives) - 1, 0)
        return flags + [spec for each in self._alternatives for spec in each.specs()]

    def leaves(self, value: Any) -> list[Leaf]:
        context = self._join.context
        if type(value := context.resolved(value)) is Either:
            both = zip(self.leaves(value.if_true), self.leaves(value.if_false), strict=True)
            pairs = zip(self.specs(), both, strict=True)
            return [selected(context, value.flag, spec, *pair) for spec, pair in pairs]
        if value is DEAD:
            return [None] * len(self.specs())
        found = self._covering(value)
        leaves: list[Leaf] = [each is found for each in self._alternatives[:-1]]
        for each in self._alternatives:
            leaves += each.leaves(value) if each is found else [None] * len(each.specs())
        return leaves

    def built(self, refs: Iterator[Ref]) -> Any:
        context = self._join.context
        flags = [traced_value(context, FLAG, next(refs)) for _ in self._alternatives[:-1]]
        values = [each.built(refs) for each in self._alternatives]
        result = values.pop() if values else DEAD
        for flag, value in zip(flags[::-1], values[::-1], strict=True):
            result = Either(flag, value, result)
        return result


def traced_value(context: Context, spec: Spec, ref: Ref) -> Any:
    if spec.weak:
        known = TYPES[kind_of(spec.dtype)] if context.trace.has_specs else None
        return Number(context.trace, ref, python_type=known)
    return Array(context.trace, ref)


def conformed(context: Context, leaf: Leaf, spec: Spec) -> Any:
    """A traced array or a Python number, of just that spec."""
    if isinstance(leaf, Symbol) or type(leaf) in (Length, Real):
        is_widened = is_number(leaf) and not spec.weak and context.trace.has_specs
        return xp.astype(leaf, spec.dtype) if is_widened else leaf
    if not context.trace.has_specs:
        return False if leaf is None else leaf
    if spec.weak:
        return TYPES[kind_of(spec.dtype)](0 if leaf is None else leaf)
    if is_supposed(spec.shape):
        raise Refusal(
            "An array whose length depends on data is set on one path only. Set it on every path, "
            "and before the loop."
        )
    return xp.full(
        spec.shape, np.asarray(0 if leaf is None else leaf, spec.dtype).item(), spec.dtype
    )


def selected(context: Context, flag: Any, spec: Spec, a: Leaf, b: Leaf) -> Leaf:
    if (known := without_selecting(context, flag, spec, a, b)) is not NotImplemented:
        return known
    chosen = xp.where(flag, conformed(context, a, spec), conformed(context, b, spec))
    return traced_value(context, spec, value_of(xp.as_weak(chosen))) if spec.weak else chosen


def without_selecting(context: Context, flag: Any, spec: Spec, a: Leaf, b: Leaf) -> Leaf:
    """`a if flag else b`, if that needs no look at the flag. Otherwise NotImplemented."""
    if a is None or b is None or is_same(a, b):
        return b if a is None else a
    if spec == FLAG and type(a) is type(b) is bool:
        return flag if a else context.negation(flag)
    return NotImplemented


def _scalar_spec(join: Join, value: Any) -> Spec | None:
    trace = join.context.trace
    if type(value) is int and not -(2**63) <= value < 2**63:
        return None
    if isinstance(value, Symbol):
        is_one = is_number(value) or (trace.has_specs and is_scalar(value))
    else:
        is_one = is_number(value) or isinstance(value, np.number | np.bool)
    return trace.spec(value) if is_one else None


def _fits(value: Any, own: Spec | None, spec: Spec) -> bool:
    """A Python number, such as the 0 that starts a sum, becomes the equal 64-bit number that a loop
    puts in its place."""
    if own is None or not own.weak or spec.dtype not in map(np.dtype, (bool, *_TOWER)):
        return False
    if own.dtype == spec.dtype:
        return not spec.weak
    wider = TYPES[kind_of(spec.dtype)]
    is_narrower = type(value) in _TOWER and wider in _TOWER[_TOWER.index(type(value)) :]
    return is_narrower and wider(value) == value


def _is_array(join: Join, value: Any) -> bool:
    if isinstance(value, Symbol):
        return _scalar_spec(join, value) is None
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _is_record(join: Join, value: Any) -> bool:
    may_be_rebuilt = type(value) in (list, dict) or _is_plain_object(join, value)
    return isinstance(value, tuple) or (may_be_rebuilt and not join.context.undo_log.is_old(value))


def _is_plain_object(join: Join, value: Any) -> bool:
    """Its attributes are all that it has."""
    kind: Any = type(value)
    is_users = kind.__new__ is object.__new__ and join.context.is_users_class(kind)
    return is_users or kind is types.SimpleNamespace


def _parts_of(record: Any) -> dict[Any, Any]:
    if isinstance(record, tuple | list | dict):
        return record if isinstance(record, dict) else dict(enumerate(record))
    return {name: Attribute(record, name).get() for name in attributes_of(record)}


def _kind(value: Any) -> str:
    if isinstance(value, Symbol | np.ndarray):
        return str(Spec(value.shape, value.dtype))  # type: ignore[union-attr]
    return f"a {type(value).__name__}" + (
        f" of {len(value)}" if isinstance(value, Sequence) else ""
    )
