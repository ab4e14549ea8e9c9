"""One trace of a function, as a graph that the server holds."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import Layout, layout_of, of_copy
from opyard._array.number import Number
from opyard._array.symbol import Symbol, lineage, numpy_layout, retaken
from opyard._array.writes import writable_root
from opyard._client.calls import Resident, host_array, resident_of
from opyard._core.dlpack import imported
from opyard._core.errors import Error, InvalidCall, InvalidType
from opyard._core.lengths import Binding, Length, are_equal, hint, is_supposed, plain
from opyard._core.sbp import CLUSTER
from opyard._core.spec import Spec
from opyard._core.wire.graphs import encode_graph
from opyard._tracing.captures import Capture
from opyard._tracing.lengths import formula
from opyard._tracing.trace import Trace
from opyard._tracing.trees import Structure, flatten, unflatten

STATIC = (bool, int, str, type(None), np.dtype, type)
RUN_TIME_NUMBERS = (float, complex)

_ARGUMENT_IS_READ_ONLY = (
    "A jit function cannot write to a NumPy argument, because the caller's array would not "
    "change. Write to a copy (x = x.copy()), and return it."
)
_RECOVERIES = 2  # a restart can cost both the graph and the captured arrays
_COMPUTED = object()


class Outdated(Exception):
    """The server's ops may not be those that were traced. Nothing has run."""

    def __init__(self, refusal: Error) -> None:
        self.refusal = refusal


class _Formula(NamedTuple):
    """A result that the client computes from the call's lengths."""

    key: Any


class TracedGraph:
    def __init__(
        self,
        trace: Trace,
        function: Callable[..., Any],
        structure: Structure,
        leaves: list[Any],
        bases: Mapping[int, int | None],
        sizes: Sequence[Any],
        *,
        keeps: bool,
    ) -> None:
        """The leaves that `bases` lists are no inputs. Each is traced as a view of a later leaf,
        or with None reaches the function as it is. `sizes` has each leaf's shape or its int, which
        may be symbolic. With `keeps`, its results are resident."""
        self._trace = trace
        self._homes = [leaf.device for leaf in leaves if isinstance(leaf, Array)]
        given = [x if at in bases else self._stand_in(x, sizes[at]) for at, x in enumerate(leaves)]
        self.input_leaves = [
            at for at, x in enumerate(given) if isinstance(x, Symbol) and at not in bases
        ]
        arrays = (at for at in self.input_leaves if isinstance(leaves[at], Array | Spec))
        variables = {at: given[at]._value for at in arrays}
        with trace.recording():
            for at in sorted(bases, reverse=True):
                if (base := bases[at]) is not None:
                    given[at] = retaken(lineage(leaves[at])[1], given[base])
            args, kwargs = unflatten(structure, iter(given))
            results: list[Any] = []
            self._structure = flatten(function(*args, **kwargs), results)
            self._results = [self._result(imported(each)) for each in results]
            kept = (x for x, role in zip(results, self._results, strict=True) if role is _COMPUTED)
            self._traits = list(map(_traits, kept)) if keeps else []
        self._written = [at for at, ref in variables.items() if given[at]._value != ref]
        for at in self._written:
            trace.write_back(variables[at], given[at]._value)
        for resident, (_, value) in trace.written.items():
            trace.write_back(trace.captured[resident], value)
        self._captured_targets = [root for root, _ in trace.written.values()]
        self.writes = bool(self._written or trace.written)
        self.is_outdated = False
        self.conditions = trace.lengths.conditions()
        self._open_axes = [_open_axes(trace.infer(ref).shape) for ref in trace.inputs]
        self._sent: tuple[str, frozenset[str]] | None = None

    def _stand_in(self, leaf: Any, size: Any) -> Any:
        trace = self._trace
        if isinstance(leaf, STATIC):
            return size if type(size) is Length else leaf
        if type(leaf) in RUN_TIME_NUMBERS:
            return Number(trace, trace.argument(Spec((), type(leaf), weak=True)))
        if isinstance(leaf, Array | Spec):
            spec = Spec(size, leaf.dtype, weak=isinstance(leaf, Spec) and leaf.weak)
            sharding = resident_of(leaf).sharding if isinstance(leaf, Array) else None
            array = Array(trace, trace.argument(spec, sharding), is_variable=True)
        else:
            read_only = None if isinstance(leaf, np.generic) else _ARGUMENT_IS_READ_ONLY
            spec = Spec(size, host_array(leaf).dtype)
            array = Array(trace, trace.argument(spec), read_only=read_only)
        array._layout = _layout_of_leaf(leaf)
        return array

    def _result(self, leaf: Any) -> Any:
        if self._trace.lengths.holds(leaf):
            if not is_supposed(leaf):
                return _Formula(formula(leaf))
        elif isinstance(leaf := plain(leaf), STATIC) or type(leaf) in RUN_TIME_NUMBERS:
            return leaf
        elif not isinstance(leaf, Symbol | np.ndarray | np.generic):
            raise InvalidType(
                f"A jit function cannot return a {type(leaf).__name__}. "
                "Return arrays and numbers, in tuples, lists and dicts."
            )
        self._trace.result(leaf)
        return _COMPUTED

    def bound(self, binding: Binding) -> "BoundGraph":
        """For the calls whose symbols have these values."""
        extra = [each(binding) for each in self._trace.length_nodes.extra_inputs]
        results = [binding[x.key] if type(x) is _Formula else x for x in self._results]
        return BoundGraph(self, extra, results)

    def targets(self, leaves: Sequence[Any]) -> list[Symbol]:
        """The arrays that a call's writes end in."""
        given = [leaves[at] for at in self._written if isinstance(leaves[at], Array)]
        return [*map(writable_root, given), *self._captured_targets]

    def captures(self, root: Symbol) -> bool:
        return resident_of(root) in self._trace.captured

    def entangled(self, leaves: Sequence[Any]) -> list[int]:
        """The inputs that share memory with a write in a way that this trace did not see."""
        if not (arrays := [at for at in self.input_leaves if isinstance(leaves[at], Array)]):
            return []
        roots = {at: lineage(leaves[at])[0] for at in arrays}
        uses = collections.Counter([*map(resident_of, roots.values()), *self._trace.captured])
        written = set(map(resident_of, self.targets(leaves)))
        return [
            at
            for at, root in roots.items()
            if (held := resident_of(root)) in written and (uses[held] > 1 or root is not leaves[at])
        ]

    def assemble(self, results: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """The function's result, given those of a `BoundGraph` and the graph's outputs."""
        for output, traits in zip(outputs, self._traits, strict=False):
            output._layout, output._is_variable = traits
        computed = iter(outputs)
        leaves = (next(computed) if each is _COMPUTED else each for each in results)
        return unflatten(self._structure, leaves)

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
    results: list[Any]

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[at] for at in self.graph.input_leaves] + self.extra_inputs


def _open_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if not are_equal(length, hint(length))]


def _layout_of_leaf(leaf: Any) -> Layout | None:
    if isinstance(leaf, np.ndarray):
        return layout_of(leaf)
    return numpy_layout(leaf) if isinstance(leaf, Symbol) else None


def _traits(result: Any) -> tuple[Layout | None, bool]:
    """Its layout, and whether it is an array even if it has no axes."""
    is_variable = result._is_variable if isinstance(result, Symbol) else type(result) is np.ndarray
    try:
        return of_copy(_layout_of_leaf(result)), is_variable
    except InvalidCall:  # some shapes that depend on data can be run, but not inferred
        return None, is_variable
