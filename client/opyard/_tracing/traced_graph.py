"""One trace of a function, as a graph that the server holds."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.number import Number
from opyard._array.symbol import Symbol, lineage, retaken
from opyard._array.writes import writable_root
from opyard._client.calls import Resident, host_array, resident_of
from opyard._core.errors import Error, InvalidValue
from opyard._core.lengths import Binding, Length, are_equal, hint
from opyard._core.sbp import CLUSTER
from opyard._core.spec import Spec
from opyard._core.wire.graphs import encode_graph
from opyard._tracing.captures import Capture
from opyard._tracing.frontend.context import Context, NeedsInput
from opyard._tracing.frontend.state.places import Place, Whole
from opyard._tracing.frontend.state.undo_log import GIVEN
from opyard._tracing.keys import RUN_TIME_NUMBERS, Fixed
from opyard._tracing.outcomes import Call, OutcomeBuilder, layout_of_leaf
from opyard._tracing.overlaps import as_parts, overlapping
from opyard._tracing.trace import Fresh
from opyard._tracing.trees import Structure, mutable_parts, unflatten

_SHARED = "The function changes a {} that it also reaches by another argument or name. {}"
_RECOVERIES = 2  # a restart can cost both the graph and the captured arrays


class Outdated(Exception):
    """The server's ops may not be those that were traced. Nothing has run."""

    def __init__(self, refusal: Error) -> None:
        self.refusal = refusal


class Arguments(NamedTuple):
    """Of one call. The tree is `(args, kwargs, values)`, with the value of each of `places`."""

    structure: Structure
    leaves: list[Any]
    places: Sequence[Place]
    """Those outside the function that are inputs."""
    keeps: bool
    """Whether its results are resident."""


class Route(NamedTuple):
    """How a leaf is taken from the array whose memory it has."""

    root: Any
    take: Callable[[Any], Any]
    key: str


Bases: TypeAlias = Mapping[int, tuple[int | None, Route]]
"""Each of these leaves is no input, and is traced as a view of a later leaf. With None for that, it
reaches the function as it is."""


class TracedGraph:
    def __init__(
        self,
        context: Context,
        function: Callable[..., Any],
        arguments: Arguments,
        bases: Bases,
        sizes: Sequence[Any],
    ) -> None:
        """`sizes` has each leaf's shape or its int, which may be symbolic."""
        trace = self._trace = context.trace
        leaves, self.places = arguments.leaves, arguments.places
        self._homes = [leaf.device for leaf in leaves if isinstance(leaf, Array)]
        given = [x if at in bases else self._stand_in(x, sizes[at]) for at, x in enumerate(leaves)]
        trace.stand_ins = given
        self.input_leaves = [
            at for at, x in enumerate(given) if isinstance(x, Symbol) and at not in bases
        ]
        first = {at: given[at]._value for at in self.input_leaves}
        for at in self.input_leaves:
            context.aliases.memory(given[at]).is_callers = True
        for at, (base, route) in sorted(bases.items(), reverse=True):
            if base is not None:
                given[at] = route.take(given[base])
        arrays = {at: given[at] for at, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)}
        context.outside.identities.note_inputs(arrays, leaves)
        builder = _called(context, function, arguments, given)
        written = [at for at, ref in first.items() if given[at]._value != ref]
        self._copied_back = {
            at: context.first_writes[id(given[at])]
            for at in written
            if isinstance(leaves[at], np.ndarray)
        }
        """The NumPy arrays that it writes to, each with the line that first does."""
        for at in self._copied_back:
            builder.add_copy_back(at, given[at])
        builder.add_stores()
        self.outcome = builder.outcome
        self._written = [at for at in written if at not in self._copied_back]
        for at in self._written:
            trace.write_back(first[at], given[at]._value)
        # An array that the function itself has put starts afresh on each call.
        captured = [(x, *y) for x, y in trace.written.items() if context.undo_log.is_old(y[0])]
        for resident, _, value in captured:
            trace.write_back(trace.captured[resident], value)
        self._captured_targets = [root for _, root, _ in captured]
        self.writes = bool(self._written or captured)
        self.captures_residents = Resident in map(type, trace.captured)
        self.changes_arrays = bool(written or captured)
        self.unrollable = list(context.rolled)
        """The loops that it has rolled, and that Python could run."""
        self.is_outdated = False
        self.guards, self.used_places = context.guards(), context.outside.used
        self._identities = context.outside.identities.answers
        self.conditions = trace.lengths.conditions()
        self._open_axes = [_open_axes(trace.infer(ref).shape) for ref in trace.inputs]
        self._sent: tuple[str, frozenset[str]] | None = None

    def _stand_in(self, leaf: Any, size: Any) -> Any:
        trace = self._trace
        if type(leaf) in RUN_TIME_NUMBERS:
            spec = Spec((), type(leaf), weak=True)
            return Number(trace, trace.argument(spec), python_type=type(leaf))
        if isinstance(leaf, Array | Spec):
            spec = Spec(size, leaf.dtype, weak=isinstance(leaf, Spec) and leaf.weak)
            sharding = resident_of(leaf).sharding if isinstance(leaf, Array) else None
            array = Array(trace, trace.argument(spec, sharding), is_variable=True)
        elif isinstance(leaf, np.ndarray | np.generic):
            spec = Spec(size, host_array(leaf).dtype)
            array = Array(trace, trace.argument(spec), is_variable=isinstance(leaf, np.ndarray))
        elif type(leaf) is Fixed:
            return leaf.value
        else:
            return size if type(size) is Length else leaf
        array._layout = layout_of_leaf(leaf)
        return array

    def bound(self, binding: Binding) -> "BoundGraph":
        """For the calls whose symbols have these values."""
        extra = [each(binding) for each in self._trace.length_nodes.extra_inputs]
        return BoundGraph(self, extra, [binding[each] for each in self.outcome.formulas])

    def serves(self, places: Sequence[Place], leaves: Sequence[Any]) -> bool:
        """Whether all that it read from outside is as it was."""
        for first, second, were_same in self._identities if self.places is places else ():
            if (first(leaves) is second(leaves)) != were_same:
                return False
        return not self.is_outdated and self.places is places and self.guards.hold()

    def require_separate(self, call: Call) -> None:
        """What the trace changed must be no other thing that it read, by another name."""
        for at, line in self._copied_back.items():
            if not call.leaves[at].flags.writeable:
                raise InvalidValue(f"{line}: This writes to a NumPy array that is read-only.")
        given = collections.Counter(map(id, call.containers))
        for holder in self.outcome.changed_containers:
            count = given[key := id(holder(call))]
            if count > 1 or (count and key in self.guards.holders):
                raise InvalidValue(_SHARED.format("list or a dict", "Pass it only once."))

    def targets(self, leaves: Sequence[Any]) -> list[Symbol]:
        """The arrays that a call's writes end in."""
        given = [leaves[at] for at in self._written if isinstance(leaves[at], Array)]
        return [*map(writable_root, given), *self._captured_targets]

    def captures(self, root: Symbol) -> bool:
        return isinstance(root, Symbol) and resident_of(root) in self._trace.captured

    def entangled(self, leaves: Sequence[Any]) -> dict[int, Route]:
        """The inputs that share memory with a write in a way that this trace did not see."""
        if self._copied_back and (routes := self._overlapping(leaves)):
            return routes
        if not (arrays := [at for at in self.input_leaves if isinstance(leaves[at], Array)]):
            return {}
        roots = {at: lineage(leaves[at])[0] for at in arrays}
        uses = collections.Counter([*map(resident_of, roots.values()), *self._trace.captured])
        written = set(map(resident_of, self.targets(leaves)))
        return {
            at: _route_of(leaves[at])
            for at, root in roots.items()
            if (held := resident_of(root)) in written and (uses[held] > 1 or root is not leaves[at])
        }

    def _overlapping(self, leaves: Sequence[Any]) -> dict[int, Route]:
        """One group of NumPy arrays, if any."""
        arrays = {at: leaves[at] for at in self.input_leaves if isinstance(leaves[at], np.ndarray)}
        for written, line in self._copied_back.items():
            for each in self.guards.snapshots:
                if np.shares_memory(each.array, arrays[written]):
                    raise NeedsInput(each.array)
            if len(group := overlapping(arrays, written)) == 1:
                continue
            if (found := as_parts([arrays[at] for at in group])) is None:
                advice = "Pass a copy, or put the array."
                raise InvalidValue(f"{line}: {_SHARED.format('NumPy array', advice)}")
            whole, parts = found
            pairs = zip(group, parts, strict=True)
            return {at: Route(whole, part.of, repr(part)) for at, part in pairs}
        return {}

    def use(self, call: Callable[[str], Any]) -> Any:
        """Give `call` the graph's path. Whatever the server has lost of it is sent again."""
        recoveries, was_sent = _RECOVERIES, self._sent is not None
        handles = self._trace.caller.connection.recovery.handles
        while True:
            path, snapshots = self._sent = self._sent or self._send()
            try:
                return call(path)
            except Error as error:
                # A server that restarted on another store may give the same versions to other ops.
                may_differ = was_sent and "graph" in error.context and self._trace.assumes
                if may_differ or "op" in error.context:
                    raise Outdated(error) from None
                lost = error.context.get("array", "")
                can_recover = lost in snapshots or lost in handles
                if not recoveries or not (can_recover or "graph" in error.context):
                    raise self._trace.locate(error, error.context.get("node")) from None
            if can_recover:
                for held in self._trace.captured:
                    if isinstance(held, Capture):
                        held.lost(snapshots)
                    else:
                        held.recover()
            self._sent, recoveries = None, recoveries - 1

    def _device(self) -> str | None:
        """Where the call will run, and so where its snapshots belong."""
        captured = (held.device for held in self._trace.captured if isinstance(held, Resident))
        # An array on the CPU may be a host-memory input of a call that runs elsewhere.
        homes = sorted([*self._homes, *captured], key=lambda name: name == "cpu")
        asked: str | None = self._trace.caller.options.get("device")
        if CLUSTER in (asked, *homes):
            return "cpu"  # from where the server gives each worker what it needs
        return next((home for home in homes if home.startswith(asked or "")), asked)

    def _send(self) -> tuple[str, frozenset[str]]:
        captured, device = self._trace.captured, self._device()
        ids = {
            ref.node: held.id_on(device) if isinstance(held, Capture) else held.id
            for held, ref in captured.items()
        }
        upload = encode_graph(self._trace.graph(ids))
        if assumes := self._trace.assumes:
            upload["assumes"] = assumes
        if any(self._open_axes):
            upload["open_axes"] = self._open_axes
        reply = self._trace.caller.request("POST /v1/graphs", upload)
        snapshots = (ids[ref.node] for held, ref in captured.items() if isinstance(held, Capture))
        return f"/v1/graphs/{reply['id']}", frozenset(snapshots)


class BoundGraph(NamedTuple):
    """A trace, with what follows from one call's lengths."""

    graph: TracedGraph
    extra_inputs: list[Any]
    formulas: list[Any]

    def inputs(self, leaves: Sequence[Any], *, is_run: bool) -> list[Any]:
        given = [leaves[at] for at in self.graph.input_leaves]
        for each in self.extra_inputs:
            if type(each) is Fresh:
                each = _supplied(each) if is_run else each.spec
            given.append(each)
        return given


def _route_of(array: Symbol) -> Route:
    root, views = lineage(array)
    key = repr([(v.take, v.lens, v.args, v.kwargs, v.output) for v in views])
    return Route(root, functools.partial(retaken, views), key)


def _supplied(fresh: Fresh) -> Any:
    if Spec((value := fresh.supply()).shape, value.dtype) != fresh.spec:
        raise Outdated(InvalidValue("A stored array keeps changing its shape or its dtype."))
    return value


def _called(
    context: Context, function: Callable[..., Any], arguments: Arguments, given: list[Any]
) -> OutcomeBuilder:
    """Call the function on these stand-ins."""
    args, kwargs, values = tree = unflatten(arguments.structure, iter(given))
    containers = list(mutable_parts(tree))
    for leaf in given:
        context.outside.adopted(leaf)
    for each in containers:
        context.undo_log.note_birth(each, GIVEN)
    for place, value in zip(arguments.places, values, strict=True):
        if isinstance(place, Whole):
            context.promotion.adopt(context.outside.adopted(place.holder), value)
        else:
            context.outside.stand_ins[place] = value
    builder = OutcomeBuilder(context, arguments.leaves, given, containers, keeps=arguments.keeps)
    builder.add_result(context.call(function, *args, **kwargs))
    return builder


def _open_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if not are_equal(length, hint(length))]
