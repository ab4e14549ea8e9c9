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
from opyard._array.symbol import RECORDING
from opyard._array.writes import writing_all
from opyard._client.calls import Caller, Reference, resident_of
from opyard._core.dlpack import imported
from opyard._core.errors import ArrayLost, InvalidType, InvalidValue
from opyard._core.lengths import Binding, plain
from opyard._core.reports import Plan, decode_plan
from opyard._tracing.families import Sizes
from opyard._tracing.frontend.calls.native import Evaluated, Inlined
from opyard._tracing.frontend.context import NeedsInput
from opyard._tracing.frontend.control.loops import FROM_THE_SERVER
from opyard._tracing.frontend.evaluation import evaluate
from opyard._tracing.inputs import InputsChanged
from opyard._tracing.instances import PerInstance
from opyard._tracing.keys import Fixed, key_of
from opyard._tracing.lengths import Lengths
from opyard._tracing.micro_batches import MicroBatches
from opyard._tracing.outcomes import Call
from opyard._tracing.trace import Trace
from opyard._tracing.trace_cache import TraceCache
from opyard._tracing.traced_graph import Arguments, Bases, BoundGraph, Outdated, Route, TracedGraph
from opyard._tracing.trees import Structure, flatten, mutable_parts, paths, unflatten

Out: TypeAlias = Literal["numpy", "resident"] | None
Action: TypeAlias = Callable[[Caller, BoundGraph, Sequence[Any], Any], Any]

_IDS = frozenset({dict, Reference})
_TAKEN_AS_THEY_ARE = frozenset({np.ndarray, Array, int, float})
_RETRACES_IN_A_CALL = 2  # an op may be replaced again while the function is traced


class Jitted(Inlined):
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
            return Evaluated(self._function)(*args, **kwargs)
        if self._owner and args and isinstance(args[0], self._owner):  # as in Base.apply(self, x)
            return self.__get__(args[0])(*args[1:], **kwargs)
        return self._use(self._run, args, kwargs)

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
            vars(bound).update(vars(self), __wrapped__=method, _traces=traces, _owner=None)
            bound._function = method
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
        return decode_plan(self._use(self._explain, args, kwargs))

    def _run(self, caller: Caller, bound: BoundGraph, leaves: Sequence[Any], tree: Any) -> Any:
        graph, outcome = bound.graph, bound.graph.outcome
        containers = list(mutable_parts(tree)) if outcome.changes_containers else ()
        call = Call((), bound.formulas, leaves, containers)
        if outcome.effects:
            graph.require_separate(call)
        tensors = list(map(caller.encode, inputs := bound.inputs(leaves, is_run=True)))
        reads = graph.captures_residents or not _IDS.isdisjoint(map(type, tensors))

        def run(path: str) -> tuple[str, list[Any]]:
            body = {"args": tensors}
            return caller.run(path, body, keep=outcome.keeps, writes=graph.writes, reads=reads)

        if graph.writes:
            with writing_all(graph.targets(leaves), caller.timeout):
                call.outputs = graph.use(run)[1]
        else:
            call.outputs = graph.use(run)[1]
        del inputs  # which kept the stored arrays among them
        result = outcome.result(call)
        for effect in outcome.effects:
            effect(call)
        return result

    def _explain(self, caller: Caller, bound: BoundGraph, leaves: Sequence[Any], _: Any) -> Any:
        body = {
            "args": list(map(caller.encode_header, bound.inputs(leaves, is_run=False))),
            "options": {**caller.question_options, "keep": bound.graph.outcome.keeps},
        }
        return bound.graph.use(lambda at: self._caller.request(f"POST {at}/explain", dict(body)))

    def _use(self, action: Action, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What `action` gives, with the trace for these arguments."""
        retraces = _RETRACES_IN_A_CALL
        while True:
            bound, leaves, tree = self._prepared(args, kwargs)
            try:
                return action(self._caller_for(bound.graph, args, kwargs), bound, leaves, tree)
            except ArrayLost:
                # It may be a captured array, and a new trace finds the one that is in its place.
                bound.graph.is_outdated = True
                raise
            except OverflowError:
                if not bound.graph.unrollable:
                    raise
                # Python's own ints have no limit, and a call that fails has done nothing.
                self._traces.unrolled += bound.graph.unrollable
                bound.graph.is_outdated = True
                continue
            except Outdated as outdated:
                bound.graph.is_outdated = True
                self._traces.answers.clear()
                if not retraces:
                    raise outdated.refusal from None
            retraces -= 1

    def _prepared(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[BoundGraph, list[Any], Any]:
        """The trace for these arguments, its leaves, and the tree that they come from."""
        places, leaves = self._traces.inputs.places, list[Any]()
        tree = args, kwargs, tuple([place.get() for place in places]) if places else ()
        structure = flatten(tree, leaves)
        if self._traces.fixes_floats:
            leaves = [Fixed(each) if isinstance(each, Fixed.KINDS) else each for each in leaves]
        key = (structure, *map(key_of, leaves))
        known = self._traces.recent.get(key)
        if (
            known is not None
            and not known.graph.changes_arrays
            and known.graph.serves(places, leaves)
        ):
            return known, leaves, tree
        if known is None and not _TAKEN_AS_THEY_ARE.issuperset(map(type, leaves)):
            # No key of a leaf that must be converted is ever kept.
            leaves = [imported(plain(each)) for each in leaves]
            if None in (key := (structure, *map(key_of, leaves))):
                self._named(args, kwargs)  # which says what is wrong, if it is an argument
                self._traces.inputs.drop_unfit()
                return self._prepared(args, kwargs)
        # Tracing tries other ways when one raises, and so would hide a queued call's failure.
        self._caller.connection.queue.flush(self._caller.timeout)
        keeps = self._keeps(_leaves_of((args, kwargs)) if places else leaves)
        arguments = Arguments(structure, leaves, places, keeps)
        try:
            if known is None or not known.graph.serves(places, leaves):
                known = self._found(key, arguments)
            return *self._untangled(known, key, arguments), tree
        except NeedsInput as needed:
            self._traces.inputs.add_written(needed.array)
        except InputsChanged:
            pass
        except Exception as error:
            # The function may need the values of some inputs.
            if not isinstance(error, FROM_THE_SERVER) and self._traces.inputs.has_optional:
                with self._traces.inputs.without_optional():
                    return self._prepared(args, kwargs)
            may_fix = any(isinstance(each, Fixed.KINDS) for each in leaves)
            if not (may_fix and isinstance(error, TypeError)):
                raise
            with self._traces.fixing_floats():
                return self._prepared(args, kwargs)
        return self._prepared(args, kwargs)

    def _keeps(self, given: Sequence[Any]) -> bool:
        if self._out is not None:
            return self._out == "resident"
        return any(isinstance(each, Array) for each in given)

    def _caller_for(
        self, graph: TracedGraph, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Caller:
        caller = self._caller
        if self._micro_batches is None:
            return caller
        options = self._micro_batches.options(self._function, args, kwargs, graph.input_leaves)
        return caller.using(**options)

    def _found(self, key: tuple[Any, ...], arguments: Arguments) -> BoundGraph:
        """An older trace whose guards this call passes, or else a new trace."""
        sizes = Sizes.of(arguments.structure, key[1:])
        if (bound := self._traces.serving(sizes, arguments)) is None:
            trace = functools.partial(self._traced, arguments, {})
            bound, fixed_at = self._traces.made(sizes, trace)
            name = getattr(self._function, "__name__", "A jit function")
            named = self._named(*unflatten(arguments.structure, iter(arguments.leaves))[:2])
            self._traces.count_retrace(name, named, fixed_at, bound.graph.guards)
        return self._traces.recent.put(key, bound)

    def _untangled(
        self, bound: BoundGraph, key: tuple[Any, ...], arguments: Arguments
    ) -> tuple[BoundGraph, list[Any]]:
        """The trace and its leaves. Arguments that share memory with a write are traced as views of
        their bases, which become further leaves unless the function captures them."""
        bases: dict[int, tuple[int | None, Route]] = {}
        leaves = arguments.leaves
        while bound.graph.changes_arrays and (entangled := bound.graph.entangled(leaves)):
            leaves, added = list(leaves), dict[int, int]()
            for at, route in entangled.items():
                if bound.graph.captures(root := route.root):
                    bases[at], base = (None, route), resident_of(root)
                else:
                    if id(root) not in added:
                        added[id(root)] = len(leaves)
                        leaves.append(root)
                    bases[at], base = (added[id(root)], route), key_of(root)
                key = (*key, (at, bases[at][0], base, route.key))
            known = self._traces.recent.get(key)
            if known is None or not known.graph.serves(arguments.places, leaves):
                shapes = [getattr(leaf, "shape", None) for leaf in leaves]
                graph = self._traced(arguments._replace(leaves=leaves), bases, Lengths(), shapes)
                known = self._traces.recent.put(key, graph.bound(Binding()))
            bound = known
        return bound, leaves

    def _traced(
        self,
        arguments: Arguments,
        bases: Bases,
        lengths: Lengths,
        sizes: Sequence[Any],
    ) -> TracedGraph:
        return evaluate(
            self._function,
            lambda: Trace(self._caller, self._traces.answers, lengths),
            lambda context: TracedGraph(context, self._function, arguments, bases, sizes),
            self._traces.unrolled,
        )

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
                named[path] = key_of(imported(plain(leaf)))
                if named[path] is None:
                    raise InvalidType(
                        f"The argument {path} is a {type(leaf).__name__}. A jit function takes "
                        "arrays, numbers, strings, None, functions and objects of your own "
                        "classes, in tuples, lists and dicts. Capture anything else."
                    )
        return named


def caller_among(arguments: Any) -> Caller | None:
    """That of the first resident array."""
    backends = (leaf._backend for leaf in _leaves_of(arguments) if isinstance(leaf, Array))
    return next((each for each in backends if isinstance(each, Caller)), None)


def _leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves
