"""A choice that depends on data: both paths are traced, and what they change is joined."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from opyard._array.array import Array
from opyard._core.lengths import is_supposed
from opyard._core.spec import Spec
from opyard._tracing.frontend.context import Contents, Context, new_variable
from opyard._tracing.frontend.control.appends import add_run, appended, copied_into_run
from opyard._tracing.frontend.control.forms import (
    Form,
    Join,
    Leaf,
    conformed,
    selected,
    without_selecting,
)
from opyard._tracing.frontend.state.places import DEAD, UNSET, Items, Place, Variable
from opyard._tracing.frontend.state.runs import ItemKind, Run, blank, unlike
from opyard._tracing.frontend.state.undo_log import Attempt
from opyard._tracing.frontend.state.values import Either, Refusal
from opyard._tracing.regions import Region

Code: TypeAlias = Callable[[], Any]

MOST_NESTED = 16
"""Loops and branches within each other, which is also a server's limit."""


class _Path:
    def __init__(self, context: Context, flag: Any, truth: bool, code: Code) -> None:
        self._context, self._flag, self._truth = context, flag, truth
        self.region, self.attempt = context.trace.new_region("a branch"), Attempt(is_branch=True)
        self.error: Exception | None = None
        """What it always raises."""
        self.leaves: list[Leaf] = []
        with self.entered():
            try:
                self.value = code()
                context.trace.settle()
            except Exception as error:
                if error is not context.raised:
                    raise
                self.error = error.with_traceback(None)

    @contextmanager
    def entered(self) -> Iterator[None]:
        context = self._context
        with (
            context.trace.inside(self.region),
            context.undo_log.trying(self.attempt),
            context.assuming(self._flag, self._truth),
        ):
            yield

    def fail(self, error: Exception) -> None:
        """The call raises if it takes this path. So there is nothing to join."""
        context = self._context
        if self.region.has_effect:  # something may fail before
            empty = context.trace.new_region("a branch")
            regions = (self.region, empty) if self._truth else (empty, self.region)
            _cond(context, self._flag, regions, [])
        context.trace.require(context.negation(self._flag) if self._truth else self._flag, error)


def branch(context: Context, flag: Any, if_true: Code, if_false: Code) -> Any:
    """`if_true() if flag else if_false()`."""
    if (known := context.known(flag)) is not None:
        return if_true() if known else if_false()
    require_room(context)
    site, paths = context.site, list[_Path]()
    for truth, code, other in ((True, if_true, if_false), (False, if_false, if_true)):
        paths.append(path := _Path(context, flag, truth, code))
        if path.error is not None:
            path.fail(path.error)
            with context.assuming(flag, not truth):
                return context.resolved(other())
    runs = _appended_runs(context, site, paths)
    value = _joined(context, site, flag, paths)
    for place, (kind, arrays) in runs.items():
        *columns, valid = arrays.get()
        add_run(context, place, Run(kind, columns, valid))
    return value


def _appended_runs(
    context: Context, site: Hashable, paths: Sequence[_Path]
) -> dict[Items, tuple[ItemKind, Variable]]:
    """Paths that append unlike counts of items to a list store a run's arrays instead."""
    added, runs = [], {}
    for path in paths:
        with path.entered():
            added.append(appended(path.attempt))
    for place in added[0] | added[1]:
        both = [each.get(place, ()) for each in added]
        is_alike = len(both[0]) == len(both[1]) and Run not in map(type, (*both[0], *both[1]))
        is_changed = any(
            place in x.attempt.after and not y for x, y in zip(paths, both, strict=True)
        )
        if is_changed or (is_alike and not context.outside.has(place.holder)):
            continue
        own, rows = dict[_Path, Run](), 0
        for path, items in zip(paths, both, strict=True):
            with path.entered():
                if items:
                    own[path] = copied_into_run(context, site, items)
                    if is_supposed(own[path].rows):
                        raise unlike()
                    place.set(path.attempt.before[place])
                    rows = max(rows, own[path].rows)
        kind = functools.reduce(ItemKind.joined, (run.kind for run in own.values()))
        arrays = new_variable(context, "what is appended", DEAD)
        context.undo_log.backdate(arrays.holder, paths[0].attempt)
        for path in paths:
            with path.entered():
                run = own[path].padded(kind, rows) if path in own else blank(kind, rows)
                context.undo_log.store(arrays, (*run.columns, run.flags()))
        runs[place] = kind, arrays
    return runs


def decided(context: Context, function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)`, for each alternative of any `Either` among them."""
    values = tuple(map(context.resolved, values))
    either = next((each for each in values if type(each) is Either), None)
    if either is None:
        return function(*values)
    code = functools.partial(decided, context, function, *values)
    return branch(context, either.flag, code, code)


def require_room(context: Context) -> None:
    if context.undo_log.depth >= MOST_NESTED:
        raise Refusal(
            f"Loops and branches on data nest more than {MOST_NESTED} deep here, as they do in a "
            "recursion that data ends. Write it as a loop, or choose with np.where."
        )


def _joined(context: Context, site: Hashable, flag: Any, paths: Sequence[_Path]) -> Any:
    trace, join = context.trace, Join(context, site, is_loop=False)
    changed = list(dict.fromkeys(place for path in paths for place in path.attempt.after))
    written = [place for place in changed if isinstance(place, Contents)]
    forms = {place: Form(join) for place in changed if not isinstance(place, Contents)}
    result = Form(join)

    def values(path: _Path) -> list[tuple[Form, Any]]:
        return [(result, path.value), *((form, context.read(x)) for x, form in forms.items())]

    for path in paths:
        with path.entered():
            for form, value in values(path):
                form.add(value)
    specs = [trace.spec(place.holder) for place in written]
    specs += [spec for form in (result, *forms.values()) for spec in form.specs()]
    for path in paths:
        with path.entered():
            path.leaves = [contents_of(context, place) for place in written]
            path.leaves += [leaf for form, value in values(path) for leaf in form.leaves(value)]
            join.end_path()
    outputs = iter(_outputs(context, flag, paths, specs))
    for contents in written:
        context.undo_log.store(contents, next(outputs))
    value = result.built(outputs)
    for place, form in forms.items():
        store_joined(context, place, form.built(outputs))
    join.link()
    return value


def _outputs(context: Context, flag: Any, paths: Sequence[_Path], specs: list[Spec]) -> list[Any]:
    """For each spec, the value that is the leaf of whichever path is taken."""
    trace = context.trace
    pairs = list(zip(specs, *(path.leaves for path in paths), strict=True))
    if not any(path.region.nodes for path in paths) and not any(spec.shape for spec in specs):
        chosen = [(selected(context, flag, *pair), pair[0]) for pair in pairs]
        return [trace.ref(conformed(context, leaf, spec)) for leaf, spec in chosen]
    known = {
        at: without_selecting(context, flag, spec, a, b)
        for at, (spec, a, b) in enumerate(pairs)
        if type(a) is type(b) is bool and spec.weak
    }
    known = {at: leaf for at, leaf in known.items() if leaf is not NotImplemented}
    rest = [at for at in range(len(specs)) if at not in known]
    for path in paths:
        with path.entered():
            trace.result(*(conformed(context, path.leaves[at], specs[at]) for at in rest))
    refs = iter(_cond(context, flag, [path.region for path in paths], [specs[at] for at in rest]))
    return [trace.ref(known[at]) if at in known else next(refs) for at in range(len(specs))]


def _cond(context: Context, flag: Any, regions: Sequence[Region], specs: list[Spec]) -> list[Any]:
    named = dict(zip(("if_true", "if_false"), regions, strict=True))
    return context.trace.control("cond", [flag], named, specs)


def contents_of(context: Context, place: Contents) -> Array:
    context.aliases.note_read(place.holder)
    return Array(context.trace, place.get())


def store_joined(context: Context, place: Place, value: Any) -> None:
    """Only a variable can be unset on some paths, and a container must have one length."""
    if type(value) is Either and not isinstance(place, Variable):
        if isinstance(place, Items):
            raise Refusal(
                f"The length of {place} depends on data here. Write into an array of the greatest "
                "length, and count."
            )
        if value.may_be(UNSET):
            raise Refusal(f"Whether {place} is set depends on data here. Set it beforehand.")
    context.undo_log.store(place, value)
