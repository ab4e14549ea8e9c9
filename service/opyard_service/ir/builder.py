"""Building a program: binding overloads, promoting, inferring, and tracing array code."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.namespace import Namespace
from opyard._array.symbol import RECORDING, Symbol, value_of
from opyard._core.dtypes import DType, NDArray, kind_of
from opyard._core.errors import (
    NUMPY_ERRORS,
    Error,
    InvalidCall,
    InvalidType,
    InvalidValue,
    LimitExceeded,
    Rejected,
    from_numpy,
    within,
)
from opyard._core.graph import Node as GraphNode
from opyard._core.schema import Operand
from opyard._core.spec import Spec
from opyard._core.wire.literals import exact_repr
from opyard._core.wire.tensors import from_numbers
from opyard_service.ir import imports
from opyard_service.ir.bodies import Inlining, StoredGraph, as_number
from opyard_service.ir.evaluation import Evaluator
from opyard_service.ir.polling import Poll, go_on
from opyard_service.ir.program import MAX_DEPTH, Fragment, Node
from opyard_service.ir.replay import replay
from opyard_service.ir.value import Known, Value
from opyard_service.registry.declarations import Function, Import
from opyard_service.registry.facts import facts_of
from opyard_service.registry.op import Call, Op
from opyard_service.registry.snapshot import Snapshot

MAX_FOLDED_ELEMENTS = 64
MAX_VALUES = 500_000
COUNTED_STREAMS = 2**62
"""Where the streams of a function's draws lie after its first, far from those that callers give."""
_LISTS = (list, tuple)


class _CachedTrace(NamedTuple):
    """What some array code made of the values that it was given."""

    given: Iterable[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]


LengthOf: TypeAlias = Callable[[Op, Fragment, Sequence[Value]], int]
"""Gives the value of an op's measure, from the fragment so far and the inputs that it reads."""


class Scope(NamedTuple):
    """What new nodes are given, as `Node` describes, and how they are made."""

    origin: str | None = None
    label: str | None = None
    on_host: bool = False
    tick: int | None = None
    folding: bool = False
    """Whether to compute small nodes of constants now, in place of adding them."""
    length_of: LengthOf | None = None

    @classmethod
    def of(cls, node: Node) -> "Scope":
        """For nodes that take its place."""
        return cls(node.origin, node.label, node.on_host, node.tick)


class Builder:
    """Makes nodes, which `fragment` hands over. It is also the backend of the arrays that an
    expander sees. Equal calls are one `Call` for as long as it lives, and names do not repeat."""

    namespace = Namespace()

    def __init__(self, snapshot: Snapshot, known: Iterable[Node] = (), poll: Poll = go_on) -> None:
        """Array code may look at the `known` nodes as it does at those that are made here."""
        self.snapshot, self._poll = snapshot, poll
        self._nodes: list[Node] = []
        self._scope = Scope()
        self._is_dynamic = False
        self._draws = 0
        """How many random streams it has given out."""
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._traces: dict[Hashable, _CachedTrace] = {}
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._weights: dict[str, Value] = {}
        self._inlining = Inlining()
        self._makers = {value: node for node in known for value in node.outputs}
        self._evaluator = Evaluator(self._makers, functools.partial(_by_expansion, snapshot))
        self._names: dict[str, int] = {}
        self._depth = self._values = 0
        self._looks = 0
        """Goes up whenever a call depends on more than its arguments' specs and constants, or does
        more than add nodes. Such a call is not cached."""

    @property
    def is_dynamic(self) -> bool:
        """Whether it is past a length that depends on data."""
        return self._is_dynamic

    @property
    def weights(self) -> Mapping[str, Value]:
        """The stored arrays that the bodies of ops have brought in, by digest."""
        return self._weights

    def apart(self, snapshot: Snapshot) -> "Builder":
        """One with nodes of its own, which shares what either has learnt of calls."""
        other = Builder(snapshot, poll=self._poll)
        other._calls, other._traces = self._calls, self._traces
        other._constants = self._constants
        return other

    def fragment(self, scope: Scope, make: Callable[..., Sequence[Value]], *args: Any) -> Fragment:
        """The nodes that `make(*args)` has this builder make, and the values that it gives."""
        outer, self._nodes, self._scope = (self._nodes, self._scope), [], scope
        try:
            return Fragment(self._nodes, make(*args))
        finally:
            self._nodes, self._scope = outer

    def maker(self, value: Value) -> Node | None:
        self._looks += 1
        return self._makers.get(value)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Value]:
        """Call a function. Tensors are Values or Python numbers."""
        given: dict[Value, int] = {}
        key = (name, self._scope.folding, *kwargs, _pattern([*args, *kwargs.values()], given))
        return self._once(key, given, self._call_afresh, name, args, kwargs)

    def _once(
        self,
        key: Hashable,
        given: Iterable[Value],
        build: Callable[..., Sequence[Value]],
        *args: Any,
    ) -> Sequence[Value]:
        """A model's layers make the same calls, so each is built once, and then copied."""
        if cached := self._traces.get(key):
            # With a keyword, zip takes twice as long.
            ours: dict[Any, Any] = dict(zip(cached.given, given))  # noqa: B905
            for node in cached.nodes:
                made = self._append(node.call, tuple(map(ours.get, node.inputs, node.inputs)))
                ours.update(zip(node.outputs, made))  # noqa: B905
            return list(map(ours.get, cached.outputs, cached.outputs))
        count, looks = len(self._nodes), self._looks
        outputs = build(*args)
        if self._looks == looks:
            self._traces[key] = _CachedTrace(given, self._nodes[count:], outputs)
        return outputs

    def _call_afresh(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Sequence[Value]:
        if isinstance(foreign := self.snapshot.overloads(name)[0].declaration, Import):
            return self._imported(foreign, args, kwargs)
        function, bound = self._bind(name, args, kwargs)
        declared = function.declaration
        assert not isinstance(declared, Import)
        inputs = (declared if isinstance(declared, Op) else function).signature.inputs
        tensors = [self._tensors(bound.pop(each.name), each.type) for each in inputs]
        if isinstance(declared, Op):
            return self.add(declared, declared.flatten(tensors), bound)
        return self.trace(declared, tensors, bound)

    def _imported(
        self, foreign: Import, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Sequence[Value]:
        bound, count = imports.bind(foreign, args, kwargs, self._evaluated)
        for each in foreign.signature.inputs:
            bound[each.name] = self.as_arrays(self._tensors(bound[each.name], each.type))
        outputs = self.trace(foreign.body, (), bound)
        if len(outputs) < count:
            raise InvalidValue(f"{foreign.op} has {len(outputs)} outputs here, not {count}.")
        return outputs[:count]

    def add(self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Sequence[Value]:
        """Add a node of `op`, after the casts that its promotion rule asks for."""
        if op.measure_rule and attrs["size"] is None:
            attrs = {**attrs, "size": self._measured(op, inputs, attrs)}
        if op.has_stream:
            attrs = {**attrs, "stream": self._stream(attrs["stream"])}
        call = self._call(op, inputs, attrs)
        dtypes = call.promoted_dtypes
        promoted = [v and self._cast(v, dtype) for v, dtype in zip(inputs, dtypes, strict=True)]
        if promoted != inputs:
            call = self._call(op, promoted, attrs)
        if op.draws and (outputs := self._drawing(call, promoted)):
            return outputs
        return (self._scope.folding and self._folded(call, promoted)) or self._append(
            call, promoted
        )

    def _stream(self, given: int | None) -> int:
        if given:
            return given
        self._looks += 1
        if given == 0:
            self._draws = max(self._draws, 1)
            return 0
        count, self._draws = self._draws, self._draws + 1
        return COUNTED_STREAMS + count if count else 0

    def _drawing(self, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
        """Count the draws of a composite op. Its kernels and its expansion have the streams of a
        function's first draws, so where it needs later ones, this gives its inlined outputs."""
        op, earlier, first = call.op, self._draws, len(self._nodes)
        specs, expander = call.outputs, self.snapshot.expanders.get(op.key)
        self._looks += 1
        if expander is None:  # as for a callee, while the specs of a body are inferred
            return None
        outputs = self.trace(expander.body, op.arrange(inputs), call.attrs)
        if earlier in (0, self._draws):
            del self._nodes[first:]
            return None
        if op.no_grad:
            outputs = [self.call("stop_gradient", [each], {})[0] for each in outputs]
        return [self._cast(each, spec.dtype) for each, spec in zip(outputs, specs, strict=True)]

    def _measured(self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> int:
        assert op.measure_rule is not None
        others = {name: value for name, value in attrs.items() if name != "size"}
        (measure,) = self.trace(op.measure_rule, op.arrange(inputs), others)
        if measure.constant is not None:
            return int(measure.constant)
        if (length_of := self._scope.length_of) is None:
            raise InvalidValue(
                f"The shape of {op.name} depends on data, which the shapes inside an op cannot. "
                "Give it a size, or use np.where."
            )
        self._looks += 1
        length = length_of(op, Fragment(self._nodes, [measure]), list(filter(None, inputs)))
        self._is_dynamic = True
        return length

    def _append(self, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value]:
        self._poll()
        name, named = self._name(call.op), call.named_outputs
        self._values += len(named)
        if self._values > MAX_VALUES:
            raise LimitExceeded(f"A graph computes at most {MAX_VALUES:,} values, once expanded.")
        outputs = []
        for output, spec in named:
            # Interned, the plans of one graph for many shapes share their names.
            outputs.append(Value(sys.intern(f"{name}/{output}"), spec))
        origin, label, on_host, tick, _, _ = self._scope
        self._nodes.append(node := Node(origin, call, inputs, outputs, on_host, label, tick))
        for value in outputs:
            self._makers[value] = node
        return outputs

    def trace(
        self, body: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Value]:
        """Run array code on values, and give those that it returns."""
        if self._depth == MAX_DEPTH:
            raise Rejected(f"{body.__name__} calls itself without end.")
        token = RECORDING.set(self)
        self._depth += 1
        try:
            result = body(*map(self.as_arrays, inputs), **attrs)
        except NUMPY_ERRORS as error:
            raise from_numpy(error) from None
        finally:
            self._depth -= 1
            RECORDING.reset(token)
        outputs: list[Value] = self._unwrapped(
            result if isinstance(result, list | tuple) else [result]
        )
        return outputs

    def expansion(self, node: Node) -> Fragment:
        """Of a node whose op has an expander, whatever that one's condition."""
        call, body = node.call, self.snapshot.expanders[node.call.op.key].body
        given: dict[Value, int] = {}
        key, inputs = (call, _pattern(node.inputs, given)), call.op.arrange(node.inputs)
        draws, self._draws = self._draws, 0
        try:
            arguments = (key, given, self.trace, body, inputs, call.attrs)
            return self.fragment(Scope.of(node), self._once, *arguments)
        finally:
            self._draws = draws

    def inline(
        self, stored: StoredGraph, inputs: Sequence[Value], attrs: Mapping[str, Any]
    ) -> list[Value]:
        """Add the calls of a registered op's body, or a model's, and give its results."""
        graph, outer = stored.graph, self._scope
        self._inlining.add(graph.nbytes)
        self._looks += 1
        weights = [self._weight(digest, stored.weights[digest]) for digest in graph.variable_ids]
        results = {node.args[0].node for node in graph.outputs}
        earlier = most = self._draws

        def call(node: GraphNode, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
            nonlocal most
            self._scope = outer._replace(folding=node.name not in results)
            self._draws = most if stored.counts_streams else earlier
            named = {name: as_number(each) for name, each in kwargs.items()}
            outputs = self.call(node.op, as_number(args), named)
            self._draws = most = max(most, self._draws)
            return outputs

        def by_name(node: GraphNode, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
            self._scope = outer._replace(folding=True, label=node.name)
            try:
                return self.call(node.op, args, kwargs)
            except Error as error:
                raise within(f"Its node {node.name!r} ({node.op})", error) from None

        try:
            each = by_name if stored.is_model else call
            return replay(graph, self.snapshot, [*inputs, *weights], each, attrs)[0]
        finally:
            self._scope = outer

    def emit(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = {name: self._unwrapped(value) for name, value in kwargs.items()}
        arrays = [Array(self, value) for value in self.call(op, self._unwrapped(args), named)]
        declared = self.snapshot.ops.get(op.partition("(")[0])
        if declared is None:
            return arrays[0] if len(arrays) == 1 else tuple(arrays)
        return declared.schema.packed(arrays)

    def infer(self, value: Value) -> Spec:
        return value.spec

    def assign(self, root: Symbol, new: Symbol) -> None:
        root._value = value_of(new)

    def constant(self, array: NDArray, *, weak: bool = False) -> Value:
        key = (array.dtype, array.shape, array.tobytes(), weak)
        if key not in self._constants:
            name = str(array) if array.ndim == 0 else "constant"
            self._constants[key] = Value(name, Spec(array.shape, array.dtype, weak=weak), array)
        return self._constants[key]

    def _weight(self, digest: str, spec: Spec) -> Value:
        return self._weights.setdefault(digest, Value(f"weight.{digest[:8]}", spec))

    def _bind(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Function, dict[str, Any]]:
        refused = []
        for function in self.snapshot.overloads(name):
            try:
                return function, function.signature.bind(args, kwargs)
            except InvalidCall as error:
                refused.append((function, error.detail))
        reasons = [f"\n  {each.name}{each.signature.declaration()}: {why}" for each, why in refused]
        raise InvalidType(f"No signature of {name} takes these arguments.{''.join(reasons)}")

    def _tensors(self, bound: Any, kind: str) -> Any:
        if kind == "Tensors":
            return [self._tensors(each, "Tensor") for each in bound]
        if bound is None or isinstance(bound, Value):
            return bound
        is_list = isinstance(bound, list | tuple)
        return self.constant(from_numbers(bound) if is_list else np.array(bound), weak=True)

    def _call(self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Call:
        # Equal constants are one Value.
        known = [value and (value.spec if value.constant is None else value) for value in inputs]
        key = (op, exact_repr(attrs) if attrs else None, *known)
        if key not in self._calls:
            specs = [value.spec if value else None for value in inputs]
            for at in op.static_inputs:
                specs[at] = _known(inputs[at], op.schema.inputs[at])
            self._calls[key] = Call(op, specs, attrs, [v.scalar if v else None for v in inputs])
        return self._calls[key]

    def _cast(self, value: Value, dtype: DType | None) -> Value:
        spec = value.spec
        if dtype is None or (spec.dtype == dtype and not spec.weak):
            return value
        # What came with no dtype must fit its new one. A lone float may overflow, as in NumPy.
        must_fit = (
            spec.weak and spec.dtype != dtype and kind_of(dtype) in ("iufc" if spec.shape else "iu")
        )
        op, attrs = self.snapshot.ops["fit" if must_fit else "astype"], {"dtype": dtype}
        if value.constant is not None:
            return self.constant(self._call(op, [value], attrs).computed([value.constant])[0])
        return self.add(op, [value], attrs)[0]

    def _folded(self, call: Call, inputs: Sequence[Value | None]) -> list[Value] | None:
        if not call.op.reference_kernel or any(v and v.constant is None for v in inputs):
            return None
        if any(spec.size > MAX_FOLDED_ELEMENTS for spec in call.outputs):
            return None
        arrays = call.computed([value and value.constant for value in inputs])
        return [self.constant(a, weak=s.weak) for a, s in zip(arrays, call.outputs, strict=True)]

    def _evaluated(self, value: Value) -> Value:
        if value.constant is not None:
            return value
        self._looks += 1
        return value if (array := self._evaluator.array(value)) is None else self.constant(array)

    def _name(self, op: Op) -> str:
        base = self._scope.label or self._scope.origin or op.name
        count = self._names.get(base, 0)
        self._names[base] = count + 1
        return f"{base}.{count}" if count else base

    def as_arrays(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.as_arrays(each) for each in value]
        return value and Array(self, value, read_only="Array code must not write to its inputs.")

    def _unwrapped(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            return value_of(value)
        if isinstance(value, list | tuple):
            return [self._unwrapped(each) for each in value]
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(np.array(value))
        return value


def _by_expansion(snapshot: Snapshot, call: Call, arrays: Sequence[Any]) -> list[NDArray] | None:
    expander = snapshot.expanders.get(call.op.key)
    if expander is None or expander.condition.first_unmet(facts_of(call)):
        return None
    builder = Builder(snapshot)
    inputs = [None if each is None else builder.constant(each) for each in arrays]
    outputs = builder.trace(expander.body, call.op.arrange(inputs), call.attrs)
    found = [x for each in outputs if (x := builder._evaluated(each).constant) is not None]
    return found if len(found) == len(outputs) else None


def _pattern(arguments: Iterable[Any], tensors: dict[Value, int]) -> tuple[Hashable, ...]:
    """All that binding sees of some arguments. Their tensors are numbered in `tensors`."""
    pattern: list[Hashable] = []
    for each in arguments:
        if type(each) is not Value:
            pattern.append(_pattern(each, tensors) if type(each) in _LISTS else exact_repr(each))
        elif each.constant is None:
            spec, number = each.spec, tensors.setdefault(each, len(tensors))
            pattern.append((number, spec.shape, spec.dtype, spec.weak))
        else:
            pattern.append(each)
    return tuple(pattern)


def _known(value: Value | None, operand: Operand) -> Known:
    if value is None or value.constant is None:
        raise InvalidValue(
            f"{operand.label} decides a shape or a branch, so it must be known when the call is "
            "planned. Inside a jit function, give it as a list of numbers."
        )
    return Known(value.constant, weak=value.spec.weak)
