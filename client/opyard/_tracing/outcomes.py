"""What a call leaves behind: its result, and its stores to anything outside the function.

Each is a template, which makes the value from one call's outputs.
"""

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import Layout, layout_of, of_copy
from opyard._array.lenses import ONE_WAY
from opyard._array.symbol import Symbol, View, is_number, lineage, numpy_layout
from opyard._core.dlpack import imported
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidCall
from opyard._core.lengths import is_supposed, plain
from opyard._tracing.frontend.calls.libraries import GLOBAL_GENERATORS, set_state, state_of
from opyard._tracing.frontend.calls.texts import Message, unprintable
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control.steps import Range
from opyard._tracing.frontend.state.places import (
    UNSET,
    Attribute,
    Entry,
    Items,
    Place,
    attributes_of,
    instance_of,
)
from opyard._tracing.frontend.state.runs import Run
from opyard._tracing.frontend.state.undo_log import GIVEN, IMMUTABLE, changed_by
from opyard._tracing.frontend.state.values import Either, Refusal
from opyard._tracing.instances import reference
from opyard._tracing.lengths import formula
from opyard._tracing.trees import container_of, factory_of, flatten, unflatten


@dataclass
class Call:
    """What the templates take."""

    outputs: Sequence[Any]
    formulas: Sequence[Any]
    """The values of those that depend only on the call's lengths."""
    leaves: Sequence[Any]
    containers: Sequence[Any]
    """The lists and dicts of the arguments, if the function changes or stores one."""
    made: dict[int, Any] = field(default_factory=dict)
    """What two places shared in the trace, they share again."""


Template: TypeAlias = Callable[[Call], Any]

_ARRAYS = (Symbol, np.ndarray, np.generic)


class Outcome:
    def __init__(self, keeps: bool) -> None:
        self.result: Template = _constant(None)
        self.effects: list[Callable[[Call], None]] = []
        self.formulas: list[Any] = []
        self.keeps = keeps
        """Whether the graph's outputs stay on the server, since some of them must."""
        self.needs_containers = False
        self.changed_containers: list[Template] = []

    @property
    def changes_containers(self) -> bool:
        return self.needs_containers or bool(self.changed_containers)


class OutcomeBuilder:
    def __init__(
        self,
        context: Context,
        leaves: Sequence[Any],
        stand_ins: Sequence[Any],
        containers: Sequence[Any],
        *,
        keeps: bool,
    ) -> None:
        """`containers` are those that stand for the call's lists and dicts."""
        self._real_leaves = leaves
        self._context, self._keeps = context, keeps
        self.outcome = Outcome(keeps)
        self._leaves = {id(x): at for at, x in enumerate(stand_ins) if isinstance(x, Symbol)}
        self._containers = {id(each): at for at, each in enumerate(containers)}
        self._outputs = 0
        self._shared: dict[tuple[int, bool], tuple[Any, Template]] = {}

    def add_result(self, value: Any) -> None:
        self.outcome.result = self._template(value, self._keeps, None)

    def add_copy_back(self, at: int, stand_in: Array) -> None:
        """The function has written to this leaf, a NumPy array."""
        new = self._output(stand_in, False)
        self.outcome.effects.append(lambda call: np.copyto(call.leaves[at], new(call)))

    def add_stores(self) -> None:
        undo_log = self._context.undo_log
        for place in changed_by(undo_log.outermost):
            old = undo_log.outermost.before[place]
            store = self._extension if self._is_extension(place, old) else self._replacement
            self.outcome.effects.append(store(place, old, self._holder(place)))
        for generator, seed in self._context.generators.values():
            if seed is None and any(generator is each for each in GLOBAL_GENERATORS):
                self.outcome.effects.append(_leaving(generator, state_of(generator)))

    def _holder(self, place: Place) -> Template:
        if not isinstance(place, Entry | Items):
            return _constant(None)
        holder = place.holder
        found = self._given(holder) or _constant(holder)
        self.outcome.changed_containers.append(found)
        return found

    def _is_extension(self, place: Place, old: Any) -> bool:
        """The function has only appended to a list, and so does not depend on what it held."""
        outside = self._context.outside
        return (
            type(place) is Items
            and outside.has(place.holder)
            and not outside.has_read(place.holder)
        )

    def _extension(self, place: Place, old: Any, holder: Template) -> Callable[[Call], None]:
        added = self._template(list(place.get()[len(old) :]), self._keeps, place, is_new=True)
        return lambda call: holder(call).extend(added(call))

    def _replacement(self, place: Place, old: Any, holder: Template) -> Callable[[Call], None]:
        was: list[Any] = []
        flatten(old, was)
        is_resident = self._keeps or any(map(self._was_resident, was))
        if type(place) is Items:
            items = self._context.outside.items_and_runs(place.holder)
            new = self._template(items, is_resident, place, is_new=True)
            return lambda call: Items(holder(call)).set(new(call))
        new = self._template(place.get(), is_resident, place)
        if type(place) is Entry:
            key = place.name
            return lambda call: Entry(holder(call), key).set(new(call))
        return lambda call: place.set(new(call))

    def _was_resident(self, old: Any) -> bool:
        at = self._leaves.get(id(old))
        return isinstance(old if at is None else self._real_leaves[at], Array)

    def _given(self, value: Any) -> Template | None:
        if (at := self._leaves.get(id(value))) is not None:
            return lambda call: call.leaves[at]
        if self._context.undo_log.birth(value) != GIVEN or id(value) not in self._containers:
            return None
        self.outcome.needs_containers, index = True, self._containers[id(value)]
        return lambda call: call.containers[index]

    def _template(
        self, value: Any, is_resident: bool, place: Place | None, *, is_new: bool = False
    ) -> Template:
        """With a `place`, the value is stored there, and anything of the caller's stays itself."""
        context = self._context
        part = functools.partial(self._template, is_resident=is_resident, place=place)
        value = imported(context.resolved(value))
        if type(value) is Either:
            flag, (if_true, if_false) = self._output(value.flag, False), map(part, value.sides)
            return lambda call: if_true(call) if flag(call) else if_false(call)
        if type(value) is Message:
            raise unprintable()
        if context.trace.lengths.holds(value):
            if is_supposed(value):
                return self._output(value, is_resident and not place)
            return self._formula(value)
        value = value.plain() if type(value) is Range else plain(value)
        if not is_new and (found := self._unchanged(value, place)):
            return found
        is_array = isinstance(value, _ARRAYS)
        if is_array and not place:
            return self._output(value, is_resident)
        if is_array and place and (view := self._stored_view(value, place)):
            return view
        if (key := (id(value), is_resident)) not in self._shared:
            if is_array:
                made = self._output(value, is_resident and not is_number(value))
            else:
                made = self._rebuilt(value, part, place, is_new=is_new)
            self._shared[key] = value, _once(len(self._shared), made)
        return self._shared[key][1]

    def _unchanged(self, value: Any, place: Place | None) -> Template | None:
        """For a constant, or an object of the caller's. A result copies the caller's arrays, lists
        and dicts."""
        if type(value) in IMMUTABLE or value is UNSET or isinstance(value, np.dtype | type):
            return _constant(value)
        if place and (given := self._given(value)):
            return given
        if isinstance(value, tuple) or not self._context.undo_log.is_old(value):
            return None
        if isinstance(value, (*_ARRAYS, list, dict)):
            return _constant(value) if place else None
        return _weakly(value)

    def _stored_view(self, array: Any, place: Place) -> Template | None:
        """One of the caller's arrays stays a view of it."""
        context = self._context
        if isinstance(array, np.ndarray):
            return _constant(array) if context.outside.has(context.promotion.root(array)) else None
        if not isinstance(array, Symbol) or is_number(array):
            return None
        context.aliases.note_stored(array)
        root, views = lineage(array)
        is_callers = id(root) in self._leaves or context.undo_log.is_old(root)
        if not (views and is_callers) or any(view.lens is ONE_WAY for view in views):
            return None
        base = self._template(context.promotion.original(root), False, place)
        attributes = [self._attribute(view.args) for view in views]

        def taken(call: Call) -> Any:
            now = [replace(x, args=args(call)) for x, args in zip(views, attributes, strict=True)]
            return _numpy_view(now, base(call))

        return taken

    def _attribute(self, given: Any) -> Template:
        """Of a view. It may hold traced or symbolic integers."""
        if type(given) is slice:
            bounds = self._attribute((given.start, given.stop, given.step))
            return lambda call: slice(*bounds(call))
        if type(given) in (tuple, list):
            items = list(map(self._attribute, given))
            return lambda call: tuple(each(call) for each in items)
        number = self._template(given, False, None)
        return (lambda call: int(number(call))) if isinstance(given, Symbol) else number

    def _rebuilt(
        self, value: Any, part: Callable[[Any], Template], place: Place | None, *, is_new: bool
    ) -> Template:
        context, kind = self._context, type(value)
        if isinstance(value, tuple | list | dict):
            is_own = is_new or isinstance(value, tuple)
            items = value if is_own else context.outside.items_and_runs(value)
            if Run in map(type, items):
                groups = [self._run(x) if type(x) is Run else part((x,)) for x in items]
                return lambda call: [item for group in groups for item in group(call)]
            parts, factory = list(map(part, items)), factory_of(value)
            keys = list(value) if isinstance(value, dict) else None
            return lambda call: container_of(kind, keys, [each(call) for each in parts], factory)
        if context.is_users_class(kind) or kind is types.SimpleNamespace:
            named = {name: part(Attribute(value, name).get()) for name in attributes_of(value)}
            return lambda call: instance_of(kind, ((x, each(call)) for x, each in named.items()))
        action = f"store a {kind.__name__} in {place}" if place else f"return a {kind.__name__}"
        raise Refusal(
            f"A jit function cannot {action}. It can give arrays and numbers, in tuples, lists, "
            "dicts and objects of your own classes."
        )

    def _run(self, run: Run) -> Template:
        """Its items. Numbers come in one download, and never stay on the server one by one."""
        kind = run.kind
        pairs = zip(run.compacted().columns, kind.specs, strict=True)
        columns = [self._output(x, self._keeps and bool(spec.shape)) for x, spec in pairs]

        def items(call: Call) -> list[Any]:
            made = zip((column(call) for column in columns), kind.specs, strict=True)
            rows = zip(*(x.tolist() if spec.weak else x for x, spec in made), strict=True)
            return [unflatten(kind.structure, iter(row)) for row in rows]

        return items

    def _formula(self, number: Any) -> Template:
        at = len(self.outcome.formulas)
        self.outcome.formulas.append(formula(number))
        return lambda call: call.formulas[at]

    def _output(self, value: Any, is_resident: bool) -> Template:
        if isinstance(value, np.ndarray):
            value = self._context.promotion.current(value)
        self._context.trace.result(value)
        at, self._outputs = self._outputs, self._outputs + 1
        if is_resident:
            self.outcome.keeps = True
            return functools.partial(_resident, at, *_traits(value))
        if is_number(value):
            return lambda call: _downloaded(call.outputs[at]).item()
        if isinstance(value, np.ndarray) or getattr(value, "_is_variable", False):
            return lambda call: _downloaded(call.outputs[at])
        return lambda call: _as_result(_downloaded(call.outputs[at]))


def _leaving(generator: Any, state: Any) -> Callable[[Call], None]:
    return lambda _: set_state(generator, state)


def _constant(value: Any) -> Template:
    return lambda _: value


def _weakly(value: Any) -> Template:
    """A guard has it, or it is a method's own object."""
    get = reference(value)
    return lambda _: get()


def _once(key: int, template: Template) -> Template:
    return lambda call: (
        call.made[key] if key in call.made else call.made.setdefault(key, template(call))
    )


def _downloaded(output: Any) -> Any:
    return output if type(output) is np.ndarray else Array.numpy(output)


def _numpy_view(views: Sequence[View], array: Any) -> Any:
    """A resident array takes NumPy's functions too."""
    for view in views:
        array = view.of(np.reshape if view.lens.may_copy else view.lens.numpy_view, array)
    return array


def _as_result(array: NDArray) -> Any:
    """NumPy gives a scalar for a result of no axes. Asking for its rank would cost a round trip."""
    return array if array.ndim else array[()]


def _resident(at: int, layout: Layout | None, is_variable: bool, call: Call) -> Array:
    output: Array = call.outputs[at]
    output._layout, output._is_variable = layout, is_variable
    return output


def layout_of_leaf(leaf: Any) -> Layout | None:
    if isinstance(leaf, np.ndarray):
        return layout_of(leaf)
    return numpy_layout(leaf) if isinstance(leaf, Symbol) else None


def _traits(result: Any) -> tuple[Layout | None, bool]:
    """Its layout, and whether it is an array even if it has no axes."""
    is_variable = result._is_variable if isinstance(result, Symbol) else type(result) is np.ndarray
    try:
        return of_copy(layout_of_leaf(result)), is_variable
    except InvalidCall:  # some shapes that depend on data can be run, but not inferred
        return None, is_variable
