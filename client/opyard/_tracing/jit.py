"""`yard.jit`: a function that is traced once for each kind of arguments, and runs on the server."""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import layout_of
from opyard._array.symbol import RECORDING, lineage, numpy_layout, spec_of
from opyard._array.writes import writing_all
from opyard._client.calls import Caller, encode_header, encode_tensor, resident_of
from opyard._core.dlpack import imported, is_foreign
from opyard._core.errors import ArrayLost, InvalidType, InvalidValue
from opyard._core.lengths import Binding, plain
from opyard._core.reports import Plan, decode_plan
from opyard._core.spec import Spec
from opyard._tracing.families import Sizes
from opyard._tracing.instances import PerInstance
from opyard._tracing.lengths import Lengths
from opyard._tracing.micro_batches import MicroBatches
from opyard._tracing.trace import Trace
from opyard._tracing.trace_cache import TraceCache
from opyard._tracing.traced_graph import RUN_TIME_NUMBERS, STATIC, BoundGraph, Outdated, TracedGraph
from opyard._tracing.trees import Structure, flatten, paths, unflatten

Out: TypeAlias = Literal["numpy", "resident"] | None

_RETRACES_IN_A_CALL = 2  # an op may be replaced again while the function is traced


class Jitted:
    def __init__(
        self,
        caller: Caller,
        function: Callable[..., Any],
        out: Out,
        micro_batches: MicroBatches | None = None,
    ) -> None:
        if out not in (None, "numpy", "resident"):
            raise InvalidValue(f"out is 'numpy', 'resident' or None, not {out!r}.")
        functools.update_wrapper(self, function, updated=())
        self._caller = caller
        self._function = function
        self._out = out
        self._micro_batches = micro_batches
        self._traces = TraceCache()
        self._instances = PerInstance(TraceCache)
        self._owner: type | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if RECORDING.get() is not None:
            return self._function(*args, **kwargs)
        if self._owner and args and isinstance(args[0], self._owner):  # as in Base.apply(self, x)
            return self.__get__(args[0])(*args[1:], **kwargs)
        bound, (_, outputs) = self._use(self._run, args, kwargs)
        return bound.graph.assemble(bound.results, outputs)

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted":
        """As a method, it captures its object, and each object has its own traces."""
        function = self._function
        if isinstance(function, classmethod):
            function, instance = function.__func__, owner or type(instance)
        if instance is None or isinstance(function, staticmethod | types.MethodType):
            return self
        traces = self._instances[instance]
        bound: Jitted | None = traces.method()
        if bound is None:
            method, bound = types.MethodType(function, instance), object.__new__(type(self))
            vars(bound).update(
                vars(self), _function=method, __wrapped__=method, _traces=traces, _owner=None
            )
            traces.method = weakref.ref(bound)
        return bound

    def __set_name__(self, owner: type, _: str) -> None:
        if isinstance(self._function, types.FunctionType):
            self._owner = owner

    def __copy__(self) -> "Jitted":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jitted":
        """As in Python, a function is its own copy, and a method is bound to its object's."""
        if (function := copy.deepcopy(self._function, memo)) is self._function:
            return self
        return type(self)(self._caller, function, self._out, self._micro_batches)

    def explain(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments, which may be arrays or Specs. Nothing runs."""
        return decode_plan(self._use(self._explain, args, kwargs)[1])

    def _run(self, caller: Caller, bound: BoundGraph, leaves: Sequence[Any]) -> Any:
        graph = bound.graph

        def call() -> Any:
            tensors = list(map(encode_tensor, bound.inputs(leaves)))
            run = functools.partial(caller.run, keep=self._keeps(leaves), writes=graph.writes)
            return graph.use(lambda path: run(path, {"args": tensors}))

        if not graph.writes:
            return call()
        with writing_all(graph.targets(leaves), caller.timeout):
            return call()

    def _explain(self, caller: Caller, bound: BoundGraph, leaves: Sequence[Any]) -> Any:
        body = {
            "args": list(map(encode_header, bound.inputs(leaves))),
            "options": {**caller.question_options, "keep": self._keeps(leaves)},
        }
        return bound.graph.use(lambda at: self._caller.request(f"POST {at}/explain", dict(body)))

    def _keeps(self, leaves: Sequence[Any]) -> bool:
        if self._out is None:
            return any(isinstance(each, Array) for each in leaves)
        return self._out == "resident"

    def _use(
        self,
        action: Callable[[Caller, BoundGraph, Sequence[Any]], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[BoundGraph, Any]:
        """The trace for these arguments, and what `action` gives for it and their leaves."""
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        key = (structure, *map(_key, leaves))
        if (known := self._traces.recent.get(key)) is None:
            # No key of such a leaf is ever kept, so NumPy's callers never come here for one.
            if any(is_foreign(each) or plain(each) is not each for each in leaves):
                return self._use(action, *unflatten(structure, map(imported, map(plain, leaves))))
            if None in key:
                self._named(args, kwargs)  # which says what is wrong
        retraces = _RETRACES_IN_A_CALL
        while True:
            if known is None or known.graph.is_outdated:
                known = self._found(key, structure, leaves)
            bound, given = self._untangled(known, key, structure, leaves)
            try:
                return bound, action(self._caller_for(bound.graph, args, kwargs), bound, given)
            except ArrayLost:
                # It may be a captured array, and a new trace finds the one that is in its place.
                bound.graph.is_outdated = True
                raise
            except Outdated as outdated:
                bound.graph.is_outdated = True
                self._traces.answers.clear()
                if not retraces:
                    raise outdated.refusal from None
            retraces -= 1

    def _caller_for(
        self, graph: TracedGraph, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Caller:
        caller = self._caller
        if self._micro_batches is None:
            return caller
        options = self._micro_batches.options(self._function, args, kwargs, graph.input_leaves)
        return caller.using(**options)

    def _found(self, key: tuple[Any, ...], structure: Structure, leaves: list[Any]) -> BoundGraph:
        """A symbolic trace whose guards these arguments pass, or else a new trace."""
        sizes = Sizes.of(structure, key[1:])
        if (bound := self._traces.serving(sizes)) is None:
            trace = functools.partial(self._traced, structure, leaves, {})
            bound, fixed_at = self._traces.made(sizes, trace)
            name = getattr(self._function, "__name__", "A jit function")
            named = self._named(*unflatten(structure, iter(leaves)))
            self._traces.count_retrace(name, named, fixed_at)
        return self._traces.recent.put(key, bound)

    def _untangled(
        self, bound: BoundGraph, key: tuple[Any, ...], structure: Structure, leaves: list[Any]
    ) -> tuple[BoundGraph, list[Any]]:
        """The trace and its leaves. Arguments that share memory with a write are traced as views of
        their bases, which become further leaves unless the function captures them."""
        bases: dict[int, int | None] = {}
        while bound.graph.writes and (entangled := bound.graph.entangled(leaves)):
            leaves, added = list(leaves), dict[int, int]()
            for at in entangled:
                root, views = lineage(leaves[at])
                if bound.graph.captures(root):
                    bases[at], base = None, resident_of(root)
                else:
                    if id(root) not in added:
                        added[id(root)] = len(leaves)
                        leaves.append(root)
                    bases[at], base = added[id(root)], _key(root)
                route = repr([(v.take, v.lens, v.args, v.kwargs, v.output) for v in views])
                key = (*key, (at, bases[at], base, route))
            if (known := self._traces.recent.get(key)) is None or known.graph.is_outdated:
                shapes = [getattr(leaf, "shape", None) for leaf in leaves]
                graph = self._traced(structure, leaves, bases, Lengths(), shapes)
                known = self._traces.recent.put(key, graph.bound(Binding()))
            bound = known
        return bound, leaves

    def _traced(
        self,
        structure: Structure,
        leaves: list[Any],
        bases: Mapping[int, int | None],
        lengths: Lengths,
        sizes: Sequence[Any],
    ) -> TracedGraph:
        trace, keeps = Trace(self._caller, self._traces.answers, lengths), self._keeps(leaves)
        return TracedGraph(trace, self._function, structure, leaves, bases, sizes, keeps=keeps)

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Hashable]:
        """Each leaf's key, under the name that the function's author knows it by."""
        try:
            arguments = inspect.signature(self._function).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            arguments = {"args": args, **kwargs}
        named: dict[str, Hashable] = {}
        for name, argument in arguments.items():
            leaves: list[Any] = []
            structure: Structure = flatten(argument, leaves)
            for path, leaf in zip(paths(structure, name), leaves, strict=True):
                named[path] = _key(leaf)
                if named[path] is None:
                    raise InvalidType(
                        f"The argument {path} is a {type(leaf).__name__}. A jit function takes "
                        "arrays, numbers, strings and None, in tuples, lists and dicts. "
                        "Capture anything else."
                    )
        return named


def caller_among(arguments: Any) -> Caller | None:
    """That of the first resident array."""
    leaves: list[Any] = []
    flatten(arguments, leaves)
    backends = (leaf._backend for leaf in leaves if isinstance(leaf, Array))
    return next((each for each in backends if isinstance(each, Caller)), None)


def _key(leaf: Any) -> Any:
    """What a trace depends on. None, for a leaf that cannot be an argument."""
    # The type decides whether the function may write to the argument.
    if isinstance(leaf, np.ndarray):
        return type(leaf), leaf.shape, leaf.dtype, layout_of(leaf)
    if isinstance(leaf, Array):
        held, spec = resident_of(leaf), spec_of(leaf)
        return type(leaf), spec.shape, spec.dtype, held.sharding or held.device, numpy_layout(leaf)
    if isinstance(leaf, np.generic | Spec):
        return type(leaf), leaf.shape, leaf.dtype
    if type(leaf) in RUN_TIME_NUMBERS:
        return type(leaf)
    return (type(leaf), leaf) if isinstance(leaf, STATIC) else None
