"""From work to a plan that is loaded on a device, by way of the caches."""

import dataclasses
import functools
import traceback
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from opyard._core.cache import Cache
from opyard._core.errors import (
    Error,
    InvalidValue,
    NoKernel,
    NotFound,
)
from opyard._core.graph import Graph
from opyard._core.lengths import Binding, Guards, LengthSymbol
from opyard._core.sbp import CLUSTER
from opyard._core.spec import Spec
from opyard._core.wire.graphs import KnownNodes
from opyard_service.compiler.passes.infer import Inferred, infer
from opyard_service.compiler.passes.place import device_inputs
from opyard_service.compiler.pipeline import Target, compile_graph
from opyard_service.compiler.plan import Plan
from opyard_service.compiler.variants import best_of
from opyard_service.devices.cpu.health import CompilerFailed
from opyard_service.devices.meters import CallMeter, Series
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.fairness import Admission
from opyard_service.ir.binding import Binder
from opyard_service.ir.measures import Measures
from opyard_service.ir.polling import Poll, go_on
from opyard_service.ir.verify import report_fault
from opyard_service.registry.launch import Grid, Late, Native
from opyard_service.registry.registry import Registry
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.fair_cache import FairCache
from opyard_service.runtime.families import Families, Family, Kin, Shapes
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.loaded import Loaded, Placed, Variant
from opyard_service.runtime.plan_cache import PlanCache
from opyard_service.runtime.weights import Weights
from opyard_service.runtime.work import NO_DATA, Work, argument_of

_KNOWN_NODE_BYTES = 2**19
_PLAN_OVERHEAD = 8  # what a plan or a graph weighs beyond its steps or nodes
_LITERAL_BYTES = 256  # of literals, which weigh as much as a step or a node


class _NeedsInts(Exception):
    """Planning failed with symbolic lengths. With plain ints it gives the error that names the
    call's own, which matters to the calls of other lengths that waited for it."""


class _Request(NamedTuple):
    """What to plan."""

    work: Work
    target: Target
    shapes: Shapes
    symbols: Sequence[LengthSymbol | None]
    """For each of `shapes.lengths`."""
    measured: Mapping[str, int]
    fixes: bool = False
    """The measured lengths are plain ints too."""

    def with_ints(self) -> "_Request":
        return self._replace(symbols=[None] * len(self.shapes.lengths), fixes=True)


class Planner:
    def __init__(
        self, registry: Registry, hardware: Hardware, weights: Weights, bounds: Bounds
    ) -> None:
        self._registry, self._hardware, self._weights = registry, hardware, weights
        threads = ThreadPoolExecutor(bounds.compiling_calls, thread_name_prefix="opyard-plan")
        self.plans = PlanCache(registry, bounds.cached_steps, threads)
        self._families = Families()
        self._recent = weakref.WeakValueDictionary[Hashable, Loaded]()
        """The bindings of symbolic plans, by the key of a plan for just those lengths."""
        self.graphs: FairCache[tuple[str, Hashable], Graph] = FairCache(bounds.cached_nodes)
        """By id and owner, since each owner's nodes have names of their own."""
        self._uploads = weakref.WeakValueDictionary[str, Graph]()
        self.nodes: KnownNodes = Cache(_KNOWN_NODE_BYTES)
        self.admission = Admission(bounds.compiling_calls, "the compiler", "--max-compiling-calls")
        self.meters = Series(CallMeter)
        """By op and device."""
        if toolchain := hardware.cpu.toolchain:
            toolchain.health.on_recovery = self._forget_uncompiled

    def add_graph(self, graph: Graph, owner: Hashable) -> str:
        self._uploads[graph.digest] = graph
        self.graphs.put(
            (graph.digest, owner), graph, owner, weight=_weight(len(graph.nodes), graph)
        )
        return graph.digest

    def graph(self, id: str, owner: Hashable) -> Graph:
        """One that another owner uploaded comes without their names."""
        if graph := self.graphs.get((id, owner), owner):
            return graph
        if (theirs := self._uploads.get(id)) is None:
            raise NotFound(f"There is no graph {id[:64]!r}. POST it to /v1/graphs.", graph=id[:64])
        self.add_graph(graph := theirs.numbered(), owner)
        return graph

    def infer(
        self,
        work: Work,
        symbolic: Mapping[int, Spec | int] = {},
        guards: Guards | None = None,
        *,
        poll: Poll = go_on,
        snapshot: Snapshot | None = None,
    ) -> Inferred:
        """`symbolic` takes the place of some inputs, by position, and `guards` has its hints."""
        given = [symbolic.get(at, each.spec) for at, each in enumerate(work.inputs.arguments())]
        kind = self._hardware.default.kind
        selector = Selector(snapshot or self._registry.snapshot, kind, poll=poll)
        return infer(work.graph(), given, selector, guards)

    def explain(
        self, work: Work, target: Target, *, suppose: bool = False, poll: Poll = go_on
    ) -> Placed:
        """`suppose` allows a GPU on a server that has none, whose plan can be read but not run."""
        graph, absent, snapshot = work.graph(), self._hardware.cuda.absent, self._registry.snapshot
        if suppose and absent and target.device in ("cuda", "cuda:0"):
            arguments = [each._replace(device=None) for each in work.inputs.arguments()]
            plan = compile_graph(
                graph, arguments, snapshot, target, "cuda", supposing=True, poll=poll
            )
            notes = [*plan.notes, f"This server cannot run this plan. {absent}"]
            return Placed(dataclasses.replace(plan, notes=notes), "cuda:0", runnable=False)
        shapes = Shapes.of(work, target, is_call=False)
        pattern = self._families.of(shapes, work).pattern(shapes.lengths, is_call=False)
        symbols = shapes.symbols(pattern)
        request = _Request(work, target, shapes, symbols, {})
        try:
            placed = self._placed(graph, request, snapshot, poll)
        except _NeedsInts:
            placed = self._placed(graph, request.with_ints(), snapshot, poll)
        return self._noting_compiler(placed)

    def _noting_compiler(self, placed: Placed) -> Placed:
        """Explaining compiles nothing, so it cannot tell whether a run would get these kernels."""
        toolchain = self._hardware.cpu.toolchain
        if not (failure := toolchain and toolchain.health.failure):
            return placed
        note = f"If its C kernels are not compiled yet, NumPy will run this call. {failure}"
        plan = dataclasses.replace(placed.plan, notes=[*placed.plan.notes, note])
        return placed._replace(plan=plan)

    def load(
        self, work: Work, target: Target, context: CallContext, measured: Mapping[str, int] = {}
    ) -> Loaded:
        """`measured` has the lengths that the call is known to have in its data."""
        # A frozenset remembers its hash, over what may be hundreds of weights.
        key = frozenset([(work.key, target, *work.inputs.keys)])
        if (variant := self.plans.get(key, context)) and variant.only:
            return variant.only
        if loaded := self._recent.get(key):
            variant = self.plans.get(loaded.key, context)
            if variant and variant.placed is loaded.placed:
                return loaded
        shapes = Shapes.of(work, target, is_call=True)
        family = self._families.of(shapes, work)
        pattern = family.pattern(shapes.lengths, is_call=True)
        request = _Request(work, target, shapes, (), measured)
        try:
            loaded = self._among(family, pattern, request, key, context)
        except _NeedsInts:
            loaded = self._among(family, shapes.lengths, request.with_ints(), key, context)
        if not (loaded.placed.plan.data_symbols or loaded.placed.plan.measures):
            self._recent[key] = loaded
        return loaded

    def load_apart(
        self,
        work: Work,
        target: Target,
        snapshot: Snapshot,
        context: CallContext,
        measured: Mapping[str, int],
    ) -> Loaded:
        """A plan for just these lengths, on any snapshot. No cache holds it."""
        shapes = Shapes.of(work, target, is_call=True)
        request = _Request(work, target, shapes, (), measured).with_ints()
        variant, _ = self._made(request, None, Kin(Family(shapes, ())), snapshot, context)
        return variant.only or variant.bound(Binder(), context)

    def recent_plans(self) -> Iterator[tuple[Plan, Binder]]:
        """Each that callers have left in the cache, with the lengths of its latest calls."""
        for variant, _ in self.plans.kept.callers_values():
            for loaded in [variant.only] if variant.only else variant.recent.values():
                yield variant.plan, loaded.binder

    def _among(
        self,
        family: Family,
        pattern: tuple[int | None, ...],
        request: "_Request",
        exact: Hashable,
        context: CallContext,
    ) -> Loaded:
        """By one of the plans whose symbolic lengths are those of `pattern`, or by a new one."""
        shapes, measured, kin = request.shapes, request.measured, family.kin(pattern)
        bindings: dict[Variant, Binding] = {}

        def admits(variant: Variant) -> bool:
            if (values := shapes.values(variant.symbols)) is None:
                return False
            return variant.plan.admits(bindings.setdefault(variant, Binding(values)), measured)

        serial = kin.made  # read first, so that a plan which is just being added is not made again
        variant = best_of(self.plans.peek(kin.keys), admits)
        while variant is None or not self.plans.get(variant.key, context):
            # Calls of other lengths wait for this planning too, since its plan is likely to do.
            key: Hashable = (shapes.family, pattern, serial, request.fixes, *measured.items())
            if None not in pattern and not measured:
                key = exact
            asked = request._replace(symbols=shapes.symbols(pattern))
            with self.admission.of(context):
                made = self.plans.plan(key, functools.partial(self._made, asked, key, kin), context)
            if _is_uncompiled(made) and self._hardware.cpu.compiler().available:
                self._forget_uncompiled()  # the compiler has recovered meanwhile
            kin.use(key)
            if admits(variant := made):
                break
            variant = None
            kin.made = serial = kin.made + 1
        kin.use(variant.key)
        if loaded := variant.only or variant.recent.get(shapes.lengths):
            return loaded
        # Calls that bind at the same time must get the same one, or they would not merge.
        loaded = variant.bound(Binder(bindings[variant]), context)
        return variant.recent.setdefault(shapes.lengths, loaded)

    def _made(
        self, request: "_Request", key: Hashable, kin: Kin, snapshot: Snapshot, context: CallContext
    ) -> tuple[Variant, int]:
        graph = request.work.graph()
        try:
            variant = self._variant(graph, request, key, kin, snapshot, context)
        except CompilerFailed as error:
            uncompiled = request._replace(
                target=request.target._replace(compiler_failure=error.detail)
            )
            variant = self._variant(graph, uncompiled, key, kin, snapshot, context)
        plan = variant.plan
        kin.family.note_fixed(request.symbols, plan)
        if not (any(request.symbols) or plan.data_symbols or plan.measures):
            variant.only = variant.bound(Binder(), context)
        self._unload_kernels()
        return variant, _weight(_parts(plan), graph)

    def _variant(
        self,
        graph: Graph,
        request: "_Request",
        key: Hashable,
        kin: Kin,
        snapshot: Snapshot,
        context: CallContext,
    ) -> Variant:
        placed, work = self._placed(graph, request, snapshot, context.poll), request.work
        plan, (device,) = placed.plan, self._hardware.matching(placed.device)
        home = self._hardware.cpu if device.name == CLUSTER else device
        for slot, tensor in enumerate(work.inputs.tensors):
            if tensor is NO_DATA and slot in plan.read_slots:
                spec = argument_of(work.inputs.keys[slot]).spec
                raise InvalidValue(f"The tensor {spec} lacks the key 'data', which a run needs.")
        weights = []
        for weight in plan.weights[plan.takes_seed :]:
            context.poll()
            weights.append(self._weights.on(home, weight))
        meter = self.meters.of((work.label,), device.name, is_built_in="." not in work.label)
        prepared = device.load(plan, context)
        return Variant(placed, prepared, device, weights, meter, key, request.symbols, kin)

    def _unload_kernels(self) -> None:
        """A plan keeps its kernels loaded, so past the bound it goes with the least recent ones."""
        compiles = self._hardware.compiles()
        if all(len(each.loaded) <= each.most_loaded for each in compiles.values()):
            return

        def is_stale(variant: Variant) -> bool:
            plans = (variant.plan, *variant.mergings.plans)
            placed = (variant.placed._replace(plan=plan) for plan in plans)
            used = (each for one in placed for each in _sources(one) if each[0] in compiles)
            return any(source not in compiles[device].recent for device, source in used)

        self.plans.discard_if(is_stale)

    def _forget_uncompiled(self) -> None:
        self.plans.discard_if(_is_uncompiled)

    def follow_registry(self) -> None:
        """Let go of outdated plans and their weights now. Otherwise the next call would."""
        self.plans.follow_registry()

    def forget_plans(self) -> None:
        self.plans.clear()

    def drop_weights(self) -> None:
        """Calls in flight and handles keep theirs. The others are read again when needed."""
        self.plans.discard_if(lambda variant: bool(variant.weights))
        self._weights.expire(idle_seconds=0)

    def _placed(self, graph: Graph, request: "_Request", snapshot: Snapshot, poll: Poll) -> Placed:
        work, target, shapes, symbols, measured, fixes = request
        arguments, asked = work.inputs.arguments(), target.device
        if self._hardware.cluster and not asked and _steers_sharding(graph, snapshot):
            asked = CLUSTER
        try:
            device = self._hardware.choose(asked, self._homes(work, target, snapshot, poll))
        except NoKernel as missing:
            if asked == CLUSTER:
                raise
            # The compiler's own refusal lists each kernel, and why it cannot run.
            kind = str(target.device).partition(":")[0]
            try:
                compile_graph(graph, arguments, snapshot, target, kind, poll=poll)
            except NoKernel as error:
                raise NoKernel(f"{missing} {error}") from None
            raise
        workers = self._hardware.require_cluster().kinds if device.name == CLUSTER else None
        guards, fixes = Guards(shapes.values(symbols)), fixes or workers is not None
        try:
            with guards.recording():
                arguments[: work.varying] = shapes.with_symbols(symbols)
            plan = compile_graph(
                graph,
                arguments,
                snapshot,
                target,
                device.kind,
                guards=guards,
                measures=Measures(measured, fixes=fixes),
                supposing=workers is not None
                and device.kind != self._hardware.default.kind == "cpu",
                workers=workers,
                poll=poll,
            )
        except Exception as error:
            poll()
            if any(symbols) or (measured and not fixes):
                _report_unless_the_callers(error)
                raise _NeedsInts from None
            raise
        return Placed(plan, device.name)

    def _homes(self, work: Work, target: Target, snapshot: Snapshot, poll: Poll) -> set[str]:
        """Where the resident inputs are, but for those on the CPU that only the CPU will read."""
        devices = [argument.device for argument in work.inputs.arguments()]
        if "cpu" in devices and self._hardware.cuda.gpus and target.device != "cpu":
            program = self.infer(work, poll=poll, snapshot=snapshot).program
            deciding = device_inputs(program)
            pairs = zip(devices, program.inputs, strict=True)
            devices = [device for device, value in pairs if device != "cpu" or value in deciding]
        return set(filter(None, devices))


def _report_unless_the_callers(error: Exception) -> None:
    if not isinstance(error, Error):
        report_fault(f"A rule does not take symbolic lengths: {traceback.format_exc()}")


def _steers_sharding(graph: Graph, snapshot: Snapshot) -> bool:
    ops = (snapshot.ops.get(node.op) for node in graph.calls)
    return any(op and op.steers_sharding for op in ops)


def _is_uncompiled(variant: Variant) -> bool:
    return variant.plan.lowered.selector.compiler_failure is not None


def _sources(placed: Placed) -> Iterator[tuple[str, str]]:
    """Of its generated kernels, each after its device."""
    for step in placed.plan.steps:
        launch = step.launch.run.example if isinstance(step.launch.run, Late) else step.launch
        for run in (launch.run, launch.constant and launch.constant.build):
            if isinstance(run, Native | Grid):
                sources = (run.source, run.epilogue if isinstance(run, Native) else None)
                yield from ((placed.device_of(step), each) for each in sources if each)


def _parts(plan: Plan) -> int:
    """It keeps the nodes that it has fused too, and two of those take as much memory as a step."""
    return len(plan.steps) + len(plan.weights) + len(plan.lowered.program.nodes) // 2


def _weight(parts: int, graph: Graph) -> int:
    """Of a graph or its plan, in a cache."""
    return parts + graph.nbytes // _LITERAL_BYTES + _PLAN_OVERHEAD
