"""A loop as one node. Its body is traced until the forms of all that it changes have settled."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import CLOCK, Symbol, xp
from opyard._core.graph import Ref
from opyard._core.lengths import is_supposed
from opyard._core.spec import Spec
from opyard._tracing.frontend.context import Contents, Context, new_variable
from opyard._tracing.frontend.control.branches import contents_of, require_room, store_joined
from opyard._tracing.frontend.control.forms import FLAG, Form, Join, Leaf, conformed, traced_value
from opyard._tracing.frontend.control.steps import Range
from opyard._tracing.frontend.state.places import Place
from opyard._tracing.frontend.state.undo_log import Attempt, changed_by
from opyard._tracing.frontend.state.values import Refusal
from opyard._tracing.length_nodes import INTEGER
from opyard._tracing.regions import Region

_MOST_TRIALS = 24


class Rolled:
    def __init__(
        self,
        context: Context,
        site: Hashable,
        indices: Range | None,
        going: Any,
        step: Callable[[Any], Any],
    ) -> None:
        """`step(index)` gives whether to go on, and `going` is that before the first step. A loop
        with `indices` also stops at their end. Nothing has changed until `run`."""
        require_room(context)
        self._context, self._site, self._indices, self._step = context, site, indices, step
        self._join = Join(context, site, is_loop=True)
        self._going = new_variable(context, "whether the loop goes on", going)
        self._began = next(CLOCK)
        self._first: dict[Place, Any] = {}
        self._forms: dict[Place, Form] = {}
        remembered = context.written_in.get(site, ()) if context.undo_log.depth else ()
        self._written = [
            x
            for x in remembered
            if x.holder._born < self._began and context.trace.can_read(x.get())
        ]
        self._stale_before = len(context.aliases.stale)
        self._add_places({self._going: Form(self._join)})
        for _ in range(_MOST_TRIALS):
            self._operands = self._first_leaves()
            self._body = context.trace.new_region("a loop")
            if self._tried(self._body):
                context.written_in[site] = self._written
                return
        raise Refusal(
            "This loop stores to a new place on each step, so it cannot run on the server. Keep "
            "its state in arrays that are made before it."
        )

    @property
    def _specs(self) -> list[Spec]:
        """Of the state: the index, the arrays that are written to, and the forms' leaves."""
        specs = [INTEGER] if self._indices else []
        specs += [self._context.trace.spec(place.holder) for place in self._written]
        return specs + [spec for form in self._forms.values() for spec in form.specs()]

    @property
    def takes_python_values(self) -> bool:
        """Whether it makes traced values of some that Python had."""
        promotion, counted = self._context.promotion, self._indices is not None
        originals = [*(place.holder for place in self._written), *self._operands[counted:]]
        return any(not isinstance(promotion.original(x), Symbol) for x in originals)

    @property
    def is_pure_python(self) -> bool:
        """Whether it computes with nothing but Python's constants."""
        is_closed = not self._body.free_refs() and all(spec.weak for spec in self._specs)
        return is_closed and not any(isinstance(each, Symbol) for each in self._operands)

    @property
    def has_open_shapes(self) -> bool:
        """Whether some array's length changes from step to step."""
        return any(is_supposed(x.shape) for x in self._context.trace.specs_in(self._body))

    @contextmanager
    def _at_entry(self) -> Iterator[None]:
        """What a trial has made stale was not yet so."""
        aliases = self._context.aliases
        later = [(memory, memory.stale_by) for memory in aliases.stale[self._stale_before :]]
        for memory, _ in later:
            memory.stale_by = None
        try:
            with self._context.undo_log.trying(Attempt(self._began)):
                yield
        finally:
            for memory, site in later:
                memory.stale_by = site

    def _add_places(self, forms: dict[Place, Form]) -> None:
        with self._at_entry():
            for place, form in forms.items():
                self._first[place] = self._context.read(place)
                form.add(self._first[place])
        self._forms |= forms

    def _first_leaves(self) -> list[Leaf]:
        context = self._context
        with self._at_entry():
            leaves = [self._indices.start] if self._indices else []
            leaves += [contents_of(context, place) for place in self._written]
            leaves += [x for at, form in self._forms.items() for x in form.leaves(self._first[at])]
            self._join.end_path(is_entry=True)
            pairs = zip(leaves, self._specs, strict=True)
            return [self._as_it_is(conformed(context, leaf, spec)) for leaf, spec in pairs]

    def _as_it_is(self, leaf: Any) -> Any:
        trace = self._context.trace
        return Array(trace, trace.ref(leaf)) if isinstance(leaf, Symbol) else leaf

    def _tried(self, body: Region) -> bool:
        """Whether the state was right for this trial, which then is the loop's body."""
        context, trace, attempt = self._context, self._context.trace, Attempt(self._began)
        new: dict[Place, Form] = {}
        with trace.inside(body), context.undo_log.trying(attempt):
            index = self._enter(iter([trace.argument(spec) for spec in self._specs]))
            stale = len(context.aliases.stale)
            context.undo_log.store(self._going, self._step(index))
            trace.settle()
            is_settled = not any(
                context.undo_log.is_old(x.root) for x in context.aliases.stale[stale:]
            )
            for place in dict.fromkeys([*self._forms, *changed_by(attempt)]):
                if not isinstance(place, Contents):
                    form = self._forms.get(place) or new.setdefault(place, Form(self._join))
                    is_settled &= not (form.add(place.get()) and form.specs())
                elif place not in self._written:
                    self._written.append(place)
                    is_settled = False
            if is_settled:
                is_settled = self._leave(index)
        self._add_places(new)
        return is_settled and not any(form.specs() for form in new.values())

    def _enter(self, refs: Iterator[Ref], *, has_stepped: bool = False) -> Any:
        """Give each place its part of a state, and give the index."""
        context = self._context
        index = traced_value(context, INTEGER, next(refs)) if self._indices else None
        for contents in self._written:
            context.undo_log.store(contents, next(refs))
        for place, form in self._forms.items():
            store_joined(context, place, form.built(refs))
        self._join.link(has_stepped=has_stepped)
        return index

    def _leave(self, index: Any) -> bool:
        context = self._context
        leaves = [xp.as_weak(xp.add(index, self._indices.step))] if self._indices else []
        leaves += [contents_of(context, place) for place in self._written]
        leaves += [x for place, form in self._forms.items() for x in form.leaves(place.get())]
        pairs = zip(leaves, self._specs, strict=True)
        context.trace.result(*(conformed(context, leaf, spec) for leaf, spec in pairs))
        return not self._join.end_path()

    @property
    def may_stop_early(self) -> bool:
        return bool(self._forms[self._going].specs())

    def run(self) -> None:
        trace, specs, indices = self._context.trace, self._specs, self._indices
        regions, given = {"body": self._body}, {"carried": len(specs)}
        if indices and not (indices.is_traced or self.may_stop_early or indices.is_endless):
            refs = trace.control(
                "scan", self._operands, regions, specs, **given, length=indices.count
            )
        else:
            regions["condition"] = self._condition()
            refs = trace.control("while_loop", self._operands, regions, specs, **given)
        count = 0 if indices is None or indices.is_traced else indices.count
        self._enter(iter(refs), has_stepped=count > 0)

    def _condition(self) -> Region:
        context, trace, indices = self._context, self._context.trace, self._indices
        with trace.region("the condition of a loop") as region:
            state = [trace.argument(spec) for spec in self._specs]
            flags = []
            if indices:
                compare = xp.less if indices.step > 0 else xp.greater
                flags.append(compare(traced_value(context, INTEGER, state[0]), indices.stop))
            if self.may_stop_early:
                at = (indices is not None) + len(self._written)
                flags.append(traced_value(context, FLAG, state[at]))
            trace.result(xp.logical_and(*flags) if len(flags) > 1 else (flags or [True])[0])
        return region
