"""Building a program: binding overloads, promoting, inferring, and tracing array code."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.namespace import Namespace
from opyard._array.symbol import RECORDING, Symbol, recording, value_of
from opyard._core.dtypes import DType, NDArray, kind_of
from opyard._core.errors import (
    NUMPY_ERRORS,
    InvalidCall,
    InvalidValue,
    LimitExceeded,
    Rejected,
    from_numpy,
    within,
)
from opyard._core.lengths import GUARDS, SUPPOSED, Guards, fixed, supposed_length
from opyard._core.spec import Spec
from opyard._core.wire.literals import exact_repr
from opyard_service.ir import imports
from opyard_service.ir.binding import symbols_of
from opyard_service.ir.bodies import Inlining, StoredGraph
from opyard_service.ir.constants import MAX_FOLDED_ELEMENTS, Constants
from opyard_service.ir.measures import DependsOnData, Measures, Unmeasured
from opyard_service.ir.overloads import bind_overload
from opyard_service.ir.polling import Poll, go_on
from opyard_service.ir.program import MAX_DEPTH, Fragment, Node, Program, needed_for
from opyard_service.ir.recipes import Recipe
from opyard_service.ir.resolving import Level, Resolver
from opyard_service.ir.streams import SEED, SEED_SPEC, Streams
from opyard_service.ir.value import Known, Value
from opyard_service.registry.declarations import Import
from opyard_service.registry.facts import facts_of
from opyard_service.registry.op import Call, Op
from opyard_service.registry.snapshot import Snapshot

MAX_VALUES = 500_000
_LISTS = (list, tuple)
_DEEPEST_COMPARED = 6


class _CachedTrace(NamedTuple):
    """What some array code made of the values that it was given."""

    given: Iterable[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]


class Scope(NamedTuple):
    """What new nodes are given, as `Node` describes, and how they are made."""

    origin: str | None = None
    label: str | None = None
    on_host: bool = False
    tick: int | None = None
    folding: bool = False
    """Whether to compute small nodes of constants now, in place of adding them."""
    measures: bool = False
    """Whether a shape may depend on data."""

    @classmethod
    def of(cls, node: Node) -> "Scope":
        """For nodes that take its place."""
        return cls(node.origin, node.label, node.on_host, node.tick)


class Builder:
    """Makes nodes, which `fragment` hands over. It is also the backend of the arrays that an
    expander sees. Equal calls are one `Call` for as long as it lives, and names do not repeat."""

    namespace = Namespace()

    def __init__(
        self,
        snapshot: Snapshot,
        poll: Poll = go_on,
        measures: Measures | None = None,
        constants: Constants | None = None,
    ) -> None:
        self.snapshot, self._poll, self._measures = snapshot, poll, measures or Measures()
        self.streams = Streams()
        self.settled: dict[Any, Any] = {}
        """For `Regions`."""
        self._nodes: list[Node] = []
        self._scope = Scope()
        self._follows = False
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._traces: dict[Hashable, _CachedTrace] = {}
        self._constants = constants or Constants()
        self._weights: dict[str, Value] = {}
        self._inlining = Inlining()
        self._makers: dict[Value, Node] = {}
        self._inner: set[Node] = set()
        """Those of them that are in regions."""
        expanded = functools.partial(_by_expansion, snapshot)
        self._resolver = Resolver(self._makers, self._constants, expanded, self._measure)
        self._levels = self._resolver.levels
        self._names: dict[str, int] = {}
        self._depth = self._values = 0
        self._looks = 0
        """Goes up whenever a call depends on more than its arguments' specs and constants, or does
        more than add nodes. Such a call is not cached."""

    @property
    def scope(self) -> Scope:
        return self._scope

    @property
    def is_in_region(self) -> bool:
        return len(self._levels) > 1 or self._follows

    @property
    def weights(self) -> Mapping[str, Value]:
        """The stored arrays that the bodies of ops have brought in, by digest."""
        return self._weights

    def apart(self, snapshot: Snapshot) -> "Builder":
        """One with nodes of its own, which shares what either has learnt of calls."""
        other = Builder(snapshot, poll=self._poll, constants=self._constants)
        other._calls, other._traces = self._calls, self._traces
        return other

    def fragment(self, scope: Scope, make: Callable[..., Sequence[Value]], *args: Any) -> Fragment:
        """The nodes that `make(*args)` has this builder make, and the values that it gives."""
        outer, self._nodes, self._scope = (self._nodes, self._scope), [], scope
        try:
            return Fragment(self._nodes, make(*args))
        finally:
            self._nodes, self._scope = outer

    def extend(self, made: Fragment) -> Sequence[Value]:
        """Add the nodes of a fragment, and give its values."""
        self._nodes += made.nodes
        for node in made.nodes:
            for value in node.outputs:
                self._makers.pop(value, None)  # they stay in the order of the nodes
                self._define(value, node)
        return made.outputs

    def maker(self, value: Value) -> Node | None:
        self._looks += 1
        return self._makers.get(value)

    def derivation(self, value: Value | None, depth: int = _DEEPEST_COMPARED) -> Hashable:
        """Equal for values that the same calls have made, as are the masks of `x[x > 0] = 1 /
        x[x > 0]`."""
        if (
            not (node := value and depth and self.maker(value))
            or node.regions
            or len(node.outputs) > 1
            or len(node.inputs) > 3
        ):
            return value
        return node.call, *(self.derivation(each, depth - 1) for each in node.inputs)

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
        overloads = self.snapshot.overloads(name)
        if isinstance(foreign := overloads[0].declaration, Import):
            return self._imported(foreign, args, kwargs)
        function, bound = bind_overload(name, overloads, args, kwargs, self.resolved)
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
        def evaluated(value: Value) -> Value:
            return self.resolved(value, foreign.op)

        bound, count = imports.bind(foreign, args, kwargs, evaluated)
        for each in foreign.signature.inputs:
            bound[each.name] = self.as_arrays(self._tensors(bound[each.name], each.type))
        outputs = self.trace(foreign.body, (), bound)
        if len(outputs) < count:
            raise InvalidValue(f"{foreign.op} has {len(outputs)} outputs here, not {count}.")
        return outputs[:count]

    def add(self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Sequence[Value]:
        """Add a node of `op`, after the casts that its promotion rule asks for."""
        if op.region_rule and not any(isinstance(each, Program) for each in attrs.values()):
            return self.trace(op.region_rule, op.arrange(inputs), attrs)
        if op.measure_rule and attrs["size"] is None:
            attrs = {**attrs, "size": self._size(op, inputs, attrs)}
        stream = self._stream(attrs["stream"]) if op.has_stream else None
        if op.has_stream:
            attrs = {**attrs, "stream": stream if isinstance(stream, int) else 0}
        call = self._call(op, inputs, attrs)
        dtypes = call.promoted_dtypes
        promoted = [v and self._cast(v, dtype) for v, dtype in zip(inputs, dtypes, strict=True)]
        if promoted != inputs:
            call = self._call(op, promoted, attrs)
        try:
            _ = call.outputs
        except DependsOnData:
            if op.key not in self.snapshot.expanders:
                raise
            return self._inlined(op, promoted, attrs)
        if isinstance(stream, Array):
            return self._inlined(op, promoted, attrs | {"stream": stream})
        if op.draws and (outputs := self._drawing(call, promoted)):
            return outputs
        folded = self._scope.folding and not op.has_effect and self._folded(call, promoted)
        return folded or self._append(call, promoted)

    def _folded(
        self, call: Call, inputs: Sequence[Value | None], most: float = MAX_FOLDED_ELEMENTS
    ) -> Sequence[Value] | None:
        """In a region, which may never run, an error is left for the node to raise."""
        try:
            return self._constants.folded(call, inputs, most)
        except InvalidCall:
            if not self.is_in_region:
                raise
            self._looks += 1
            return None

    def _inlined(
        self, op: Op, inputs: Sequence[Value | None], attrs: Mapping[str, Any]
    ) -> Sequence[Value]:
        """Its expansion, where no node of its own could stand for that."""
        self._looks += 1
        outputs = self.trace(self.snapshot.expanders[op.key].body, op.arrange(inputs), attrs)
        if op.no_grad:
            outputs = [self.call("stop_gradient", [each], {})[0] for each in outputs]
        return [self._cast(each, each.spec.dtype) for each in outputs]

    def _stream(self, given: int | None) -> Any:
        self._looks += not given
        with recording(self):
            return self.streams.take(given)

    def _drawing(self, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
        """Count the draws of a composite op. Its kernels and its expansion have the streams of a
        function's first draws, so where it needs later ones, this gives its inlined outputs."""
        streams, first = self.streams, len(self._nodes)
        earlier, changes = streams.count, streams.changes
        self._looks += 1
        if call.op.key not in self.snapshot.expanders:  # as for a callee, while a body is inferred
            return None
        outputs = self._inlined(call.op, inputs, call.attrs)
        are_known = type(earlier) is int and type(streams.count) is int
        if streams.changes == changes or (are_known and earlier in (0, streams.count)):
            del self._nodes[first:]
            return None
        return [self._cast(x, spec.dtype) for x, spec in zip(outputs, call.outputs, strict=True)]

    def _size(self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Any:
        assert op.measure_rule is not None
        others = {name: value for name, value in attrs.items() if name != "size"}
        key, level = (op, exact_repr(others), *map(self.derivation, inputs)), self._levels[-1]
        self._looks += 1
        if key not in level.resolved:
            (size,) = self.trace(op.measure_rule, op.arrange(inputs), others)
            level.resolved[key] = self.resolved(size, op.name)
        return level.resolved[key].scalar

    def resolved(self, value: Value, reader: str) -> Value:
        """A constant in place of a value that decides a shape of `reader`'s. If the value depends
        on data, the constant's elements are symbols."""
        self._looks += value.constant is None
        return self._resolver.resolved(value, reader)

    def _measure(self, value: Value, reader: str) -> list[int]:
        """Its node goes outside any region, since the value is not a region's own."""
        measures, (origin, label, *_) = self._measures, self._scope
        if not (self._scope.measures or self._follows):
            raise DependsOnData(f"The shape of {reader} depends on data, which here it cannot.")
        if measures.supposes:
            return [supposed_length() for _ in range(value.spec.size)]
        names = measures.names(label or origin or reader, value.spec.size)
        if (integers := measures.integers(names)) is None:
            made = list(dict.fromkeys(self._makers.values()))
            nodes = needed_for([value], made, lambda x: x.has_effect and x not in self._inner)
            raise Unmeasured(Fragment(nodes, [value]), names, reader)
        if measures.has_nodes:
            symbols = tuple(map(measures.symbols.__getitem__, names))
            call = Call(self.snapshot.ops["measure"], [value.spec], {"symbols": symbols})
            node = Node(origin, call, [value], [Value(f"{names[0]}/out", call.out)], label=label)
            (self._levels[1].outer_nodes if len(self._levels) > 1 else self._nodes).append(node)
            self._makers[node.outputs[0]] = node
        return integers

    def region(
        self, code: Callable[..., Any], specs: Sequence[Spec], shared: Sequence[Value]
    ) -> Program:
        """Trace `code` on new values of these specs, and then on `shared`. The program's inputs are
        the new values, and then those from outside that it reads."""
        if len(self._levels) > MAX_DEPTH:
            raise LimitExceeded(f"Loops and branches nest at most {MAX_DEPTH} deep, once expanded.")
        level = Level(self._nodes)
        try:
            return self._region(level, code, specs, shared)
        except InvalidCall as error:
            if level.is_dynamic and str(SUPPOSED) in error.detail:
                why = "The data of a loop or a branch cannot decide an axis or a rank"
                raise within(f"{why}, and stands here as {SUPPOSED}", error) from None
            if not level.borrowed:
                raise
            # It may not run for the lengths that were measured, as in `if k: x[:k].max()`.
            with contextlib.suppress(InvalidCall):
                return self._region(Level(self._nodes, is_lazy=True), code, specs, shared)
            raise

    def _region(
        self, level: Level, code: Callable[..., Any], specs: Sequence[Spec], shared: Sequence[Value]
    ) -> Program:
        own = [Value(f"{self._name('argument')}/out", spec) for spec in specs]
        level.own.update(own)
        guards, depth = GUARDS.get(), self._depth
        earlier, doubts = set(guards.supposed), guards.doubts
        self._poll()
        self._count(len(own))
        self._looks += 1
        self._levels.append(level)
        self._depth = 0
        try:
            nodes, outputs = self.fragment(self._scope, self.trace, code, [*own, *shared], {})
        except Exception:
            guards.doubts = doubts  # for a caller that tries another way
            raise
        finally:
            self._levels.pop()
            self._depth = depth
        if not level.is_dynamic:
            nodes = needed_for(outputs, nodes)
        read = [*(value for node in nodes for value in node.reads), *outputs]
        # Traced for other lengths, it may read what this trace did not.
        read += [*shared, *level.weights, *level.borrowed] * level.is_dynamic
        outside = dict.fromkeys(v for v in read if v.constant is None and v not in level.own)
        self._levels[-1].weights += level.weights
        if not level.is_dynamic:
            return Program([*own, *outside], nodes, outputs)
        inputs, scope, guards.doubts = [*own, *outside], self._scope, doubts
        own_lengths = guards.supposed.keys() - earlier
        if unknown := [v for v in outputs if symbols_of(v.spec) & own_lengths]:
            raise InvalidValue(
                f"A loop or a branch cannot give {unknown[0].spec}, a shape that its data decides."
            )

        def again() -> Sequence[Array]:
            builder = recording_builder()
            outputs = builder.within(scope, builder.trace, code, [*own, *shared], {})
            return [Array(builder, each) for each in outputs]

        known = dict(self._levels[0].resolved), dict(self._weights)
        specs, has_effect = [x.spec for x in outputs], any(x.has_effect for x in nodes)
        return self._replanned(Recipe(inputs, again, specs, *known, has_effect))

    def _replanned(self, recipe: Recipe) -> Program:
        call = Call(
            self.snapshot.ops["replanned"], [x.spec for x in recipe.inputs], {"recipe": recipe}
        )
        return Program(
            recipe.inputs, *self.fragment(self._scope, self._append, call, recipe.inputs)
        )

    def follow(self, recipe: Recipe) -> Program:
        """Trace a recipe again, as the whole of this builder's program."""
        self._follows = True
        self._levels[0].resolved.update(recipe.resolved)
        self._weights.update(recipe.weights)
        scope = Scope(measures=True)
        return Program(recipe.inputs, *self.fragment(scope, self.trace, recipe.code, (), {}))

    def within(
        self, scope: Scope, make: Callable[..., Sequence[Value]], *args: Any
    ) -> Sequence[Value]:
        """`make(*args)`, whose nodes have another scope."""
        outer, self._scope = self._scope, scope
        try:
            return make(*args)
        finally:
            self._scope = outer

    def _append(self, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value]:
        self._poll()
        name, named = self._name(call.op.name), call.named_outputs
        self._count(len(named))
        outputs = []
        for output, spec in named:
            # Interned, the plans of one graph for many shapes share their names.
            outputs.append(Value(sys.intern(f"{name}/{output}"), spec))
        origin, label, on_host, tick, _, _ = self._scope
        self._nodes.append(node := Node(origin, call, inputs, outputs, on_host, label, tick))
        for value in outputs:
            self._define(value, node)
        return outputs

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise LimitExceeded(f"A graph computes at most {MAX_VALUES:,} values, once expanded.")

    def _define(self, value: Value, node: Node) -> None:
        self._makers[value] = node
        if len(self._levels) > 1:
            self._levels[-1].own.add(value)
            self._inner.add(node)

    def copy(self, region: Program, inputs: Sequence[Value]) -> Sequence[Value]:
        """Add a region's nodes, on these values, and give its outputs."""
        self._looks += 1
        self._count(sum(1 for _ in region.all_nodes()))
        return self.extend(region.on(inputs))

    def trace(
        self, body: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Value]:
        """Run array code on values, and give those that it returns."""
        if self._depth == MAX_DEPTH:
            raise Rejected(f"{body.__name__} calls itself without end.")
        if GUARDS.get(None) is None:  # as for an op's samples, whose loops may suppose lengths
            with Guards().recording():
                return self.trace(body, inputs, attrs)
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
        streams, self.streams = self.streams, Streams()
        try:
            arguments = (key, given, self.trace, body, inputs, call.attrs)
            return self.fragment(Scope.of(node), self._once, *arguments)
        finally:
            self.streams = streams

    def admit(self, stored: StoredGraph) -> list[Value]:
        """Count one more copy of a body, and give the values of its variables."""
        self._inlining.add(stored.graph.nbytes)
        self._looks += 1
        weights = [
            self._weights.setdefault(id, Value(f"weight.{id[:8]}", stored.weights[id]))
            for id in stored.graph.variable_ids
        ]
        self._levels[-1].weights += weights
        return weights

    def fresh_seed(self) -> Array:
        """One that differs from call to call. The plan takes it as it does a weight."""
        if not self._scope.measures:  # an inlined op takes its streams from its caller's count
            raise DependsOnData("It draws fresh random numbers, which here it cannot.")
        self._looks += 1
        seed = self._weights.setdefault(SEED, Value(SEED, SEED_SPEC))
        self._levels[-1].weights.append(seed)
        return Array(self, seed)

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
        return self._constants.of(array, weak=weak)

    def array(self, given: Any) -> Array:
        """Of an array, a NumPy array or a Python number."""
        return Array(self, self._tensors(self._unwrapped(given), "Tensor"))

    def cast(self, x: Array, dtype: DType) -> Array:
        """As promotion does, so a number that does not fit is an error."""
        return Array(self, self._cast(value_of(x), dtype))

    def _tensors(self, bound: Any, kind: str) -> Any:
        if kind == "Tensors":
            return [self._tensors(each, "Tensor") for each in bound]
        if bound is None or isinstance(bound, Value):
            return bound
        return self._constants.of_numbers(bound)

    def _call(self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Call:
        # Equal constants are one Value.
        known = [value and (value.spec if value.constant is None else value) for value in inputs]
        key = (op, exact_repr(attrs) if attrs else None, *known)
        if key not in self._calls:
            specs = [value.spec if value else None for value in inputs]
            for at in op.static_inputs:
                specs[at] = _known(inputs[at]) or specs[at]
            scalars = [value.scalar if value else None for value in inputs]
            if not op.takes_lengths:
                specs = [x and Spec(fixed(x.shape), x.dtype, weak=x.weak) for x in specs]
                attrs, scalars = fixed((attrs, scalars))
            self._calls[key] = Call(op, specs, attrs, scalars)
        return self._calls[key]

    def _cast(self, value: Value, dtype: DType | None) -> Value:
        spec = value.spec
        if dtype is None or (spec.dtype == dtype and not spec.weak):
            return value
        # What came with no dtype must fit its new one. A lone float may overflow, as in NumPy.
        must_fit = (
            spec.weak and spec.dtype != dtype and kind_of(dtype) in ("iufc" if spec.shape else "iu")
        )
        op = self.snapshot.ops["fit" if must_fit else "astype"]
        attrs = {"dtype": dtype, "in_region": self.is_in_region} if must_fit else {"dtype": dtype}
        if folded := self._folded(self._call(op, [value], attrs), [value], math.inf):
            return folded[0]
        self._looks += must_fit
        return self.add(op, [value], attrs)[0]

    def _name(self, default: str) -> str:
        base = self._scope.label or self._scope.origin or default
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
        if isinstance(value, slice):
            return slice(*self._unwrapped([value.start, value.stop, value.step]))
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(np.array(value))
        return value


def recording_builder() -> Builder:
    """The one on which array code is running."""
    builder = RECORDING.get()
    assert isinstance(builder, Builder)
    return builder


def internal_call(op: Op, *inputs: Array, **attrs: Any) -> list[Array]:
    """For array code of the compiler's own. No name reaches such an op."""
    builder = recording_builder()
    return [Array(builder, each) for each in builder.add(op, list(map(value_of, inputs)), attrs)]


def _by_expansion(snapshot: Snapshot, call: Call, arrays: Sequence[Any]) -> list[NDArray] | None:
    expander = snapshot.expanders.get(call.op.key)
    if expander is None or expander.condition.first_unmet(facts_of(call)):
        return None
    builder = Builder(snapshot)
    inputs = [None if each is None else builder.constant(each) for each in arrays]
    outputs = builder.trace(expander.body, call.op.arrange(inputs), call.attrs)
    evaluated = builder._resolver.evaluator.array
    known = (evaluated(x) if x.constant is None else x.constant for x in outputs)
    found = [each for each in known if each is not None]
    return found if len(found) == len(outputs) else None


def _pattern(arguments: Iterable[Any], tensors: dict[Value, int]) -> tuple[Hashable, ...]:
    """All that binding sees of some arguments. Their tensors are numbered in `tensors`."""
    pattern: list[Hashable] = []
    for each in arguments:
        if type(each) is slice:
            pattern.append((slice, _pattern((each.start, each.stop, each.step), tensors)))
        elif type(each) is not Value:
            pattern.append(_pattern(each, tensors) if type(each) in _LISTS else exact_repr(each))
        elif each.constant is None:
            pattern.append((tensors.setdefault(each, len(tensors)), each.spec))
        else:
            pattern.append(each)
    return tuple(pattern)


def _known(value: Value | None) -> Known | None:
    if value is None or value.constant is None or value.constant.dtype == object:
        return None
    return Known(value.constant, weak=value.spec.weak)
