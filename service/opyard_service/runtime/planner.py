"""From work to a plan that is loaded on a device, by way of the caches."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

from opyard._core.cache import Cache
from opyard._core.errors import (
    InvalidValue,
    NoKernel,
    NotFound,
)
from opyard._core.graph import Graph
from opyard._core.sbp import CLUSTER
from opyard._core.wire.graphs import KnownNodes
from opyard_service.compiler.passes.infer import Inferred, infer
from opyard_service.compiler.passes.place import device_inputs
from opyard_service.compiler.pipeline import Target, compile_graph
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.health import CompilerFailed
from opyard_service.devices.meters import CallMeter, PlanMeter, Series
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.fairness import Admission
from opyard_service.ir.polling import Poll, go_on
from opyard_service.registry.launch import Grid, Native
from opyard_service.registry.registry import Registry
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.fair_cache import FairCache
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.loaded import Loaded, Placed
from opyard_service.runtime.plan_cache import PlanCache
from opyard_service.runtime.weights import Weights
from opyard_service.runtime.work import NO_DATA, Work

_LATER_SHARE = 5
"""Segments that are planned for one measured length, which may never come again, get a fifth."""
_KNOWN_NODE_BYTES = 2**19
_PLAN_OVERHEAD = 8  # what a plan or a graph weighs beyond its steps or nodes
_LITERAL_BYTES = 256  # of literals, which weigh as much as a step or a node


class Planner:
    def __init__(
        self, registry: Registry, hardware: Hardware, weights: Weights, bounds: Bounds
    ) -> None:
        self._registry, self._hardware, self._weights = registry, hardware, weights
        threads = ThreadPoolExecutor(bounds.compiling_calls, thread_name_prefix="opyard-plan")
        self.plans = PlanCache(registry, bounds.cached_steps, threads)
        self._later_plans = PlanCache(registry, bounds.cached_steps // _LATER_SHARE, threads)
        self.plan_caches = (self.plans, self._later_plans)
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

    def infer(self, work: Work, *, poll: Poll = go_on) -> Inferred:
        return self._inferred(work.graph(), work, self._registry.snapshot, poll)

    def _inferred(self, graph: Graph, work: Work, snapshot: Snapshot, poll: Poll) -> Inferred:
        specs = [argument.spec for argument in work.inputs.arguments()]
        return infer(graph, specs, Selector(snapshot, self._hardware.default.kind, poll=poll))

    def explain(
        self, work: Work, target: Target, *, suppose: bool = False, poll: Poll = go_on
    ) -> Placed:
        """`suppose` allows a GPU on a server that has none, whose plan can be read but not run."""
        graph, absent, snapshot = work.graph(), self._hardware.cuda.absent, self._registry.snapshot
        if not (suppose and absent and target.device in ("cuda", "cuda:0")):
            return self._noting_compiler(self._placed(graph, work, target, snapshot, poll))
        arguments = [each._replace(device=None) for each in work.inputs.arguments()]
        plan = compile_graph(graph, arguments, snapshot, target, "cuda", supposing=True, poll=poll)
        notes = [*plan.notes, f"This server cannot run this plan. {absent}"]
        return Placed(dataclasses.replace(plan, notes=notes), "cuda:0", runnable=False)

    def _noting_compiler(self, placed: Placed) -> Placed:
        """Explaining compiles nothing, so it cannot tell whether a run would get these kernels."""
        toolchain = self._hardware.cpu.toolchain
        if not (failure := toolchain and toolchain.health.failure):
            return placed
        note = f"If its C kernels are not compiled yet, NumPy will run this call. {failure}"
        plan = dataclasses.replace(placed.plan, notes=[*placed.plan.notes, note])
        return placed._replace(plan=plan)

    def load(self, work: Work, target: Target, context: CallContext) -> Loaded:
        # A frozenset remembers its hash, over what may be hundreds of weights.
        key = frozenset([(work.key, target, *work.inputs.keys)])
        plans = self._later_plans if work.lengths else self.plans
        if loaded := plans.get(key, context):
            return loaded
        make = functools.partial(self._made, work, target)
        with self.admission.of(context):
            loaded = plans.plan(key, make, context)
        if _is_uncompiled(loaded) and self._hardware.cpu.compiler().available:
            self._forget_uncompiled()  # the compiler has recovered meanwhile
        return loaded

    def _made(
        self, work: Work, target: Target, snapshot: Snapshot, context: CallContext
    ) -> tuple[Loaded, int]:
        graph = work.graph()
        try:
            loaded = self._loaded(graph, work, target, snapshot, context)
        except CompilerFailed as error:
            uncompiled = target._replace(compiler_failure=error.detail)
            loaded = self._loaded(graph, work, uncompiled, snapshot, context)
        self._unload_kernels()
        return loaded, _weight(_parts(loaded.placed.plan), graph)

    def _loaded(
        self, graph: Graph, work: Work, target: Target, snapshot: Snapshot, context: CallContext
    ) -> Loaded:
        placed = self._placed(graph, work, target, snapshot, context.poll)
        plan, (device,) = placed.plan, self._hardware.matching(placed.device)
        for slot, tensor in enumerate(work.inputs.tensors):
            if tensor is NO_DATA and slot in plan.read_slots:
                spec = plan.arguments[slot].spec
                raise InvalidValue(f"The tensor {spec} lacks the key 'data', which a run needs.")
        home = self._hardware.cpu if device.name == CLUSTER else device
        weights = []
        for weight in plan.weights:
            context.poll()
            weights.append(self._weights.on(home, weight))
        total = self.meters.of((work.label,), device.name, is_built_in="." not in work.label)
        meter = PlanMeter(total, plan.bytes_in, plan.bytes_out)
        return Loaded(placed, device.load(plan, context), device, weights, meter)

    def _unload_kernels(self) -> None:
        """A plan keeps its kernels loaded, so past the bound it goes with the least recent ones."""
        compiles = self._hardware.compiles()
        if all(len(each.loaded) <= each.most_loaded for each in compiles.values()):
            return

        def is_stale(loaded: Loaded) -> bool:
            placed = (each.placed for each in (loaded, *list(loaded.merged.values())) if each)
            used = (each for one in placed for each in _sources(one) if each[0] in compiles)
            return any(source not in compiles[device].recent for device, source in used)

        for plans in self.plan_caches:
            plans.discard_if(is_stale)

    def _forget_uncompiled(self) -> None:
        for plans in self.plan_caches:
            plans.discard_if(_is_uncompiled)

    def follow_registry(self) -> None:
        """Let go of outdated plans and their weights now. Otherwise the next call would."""
        for plans in self.plan_caches:
            plans.follow_registry()

    def forget_plans(self) -> None:
        for plans in self.plan_caches:
            plans.clear()

    def drop_weights(self) -> None:
        """Calls in flight and handles keep theirs. The others are read again when needed."""
        for plans in self.plan_caches:
            plans.discard_if(lambda loaded: bool(loaded.weights))
        self._weights.expire(idle_seconds=0)

    def _placed(
        self, graph: Graph, work: Work, target: Target, snapshot: Snapshot, poll: Poll
    ) -> Placed:
        arguments = work.inputs.arguments()
        asked = work.device or target.device
        if self._hardware.cluster and not asked and _steers_sharding(graph, snapshot):
            asked = CLUSTER
        try:
            device = self._hardware.choose(asked, self._homes(graph, work, target, snapshot, poll))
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
        plan = compile_graph(
            graph,
            arguments,
            snapshot,
            target,
            device.kind,
            lengths=work.lengths,
            supposing=workers is not None and device.kind != self._hardware.default.kind == "cpu",
            workers=workers,
            poll=poll,
        )
        return Placed(plan, device.name)

    def _homes(
        self, graph: Graph, work: Work, target: Target, snapshot: Snapshot, poll: Poll
    ) -> set[str]:
        """Where the resident inputs are, but for those on the CPU that only the CPU will read."""
        if work.device:
            return set()
        devices = [argument.device for argument in work.inputs.arguments()]
        if "cpu" in devices and self._hardware.cuda.gpus and target.device != "cpu":
            program = self._inferred(graph, work, snapshot, poll).program
            deciding = device_inputs(program)
            pairs = zip(devices, program.inputs, strict=True)
            devices = [device for device, value in pairs if device != "cpu" or value in deciding]
        return set(filter(None, devices))


def _steers_sharding(graph: Graph, snapshot: Snapshot) -> bool:
    ops = (snapshot.ops.get(node.op) for node in graph.calls)
    return any(op and op.steers_sharding for op in ops)


def _is_uncompiled(loaded: Loaded) -> bool:
    return loaded.placed.plan.lowered.selector.compiler_failure is not None


def _sources(placed: Placed) -> Iterator[tuple[str, str]]:
    """Of its generated kernels, each after its device."""
    for step in placed.plan.steps:
        for run in (step.launch.run, step.launch.constant and step.launch.constant.build):
            if isinstance(run, Native | Grid):
                sources = (run.source, run.epilogue if isinstance(run, Native) else None)
                yield from ((placed.device_of(step), each) for each in sources if each)


def _parts(plan: Plan) -> int:
    """It keeps the nodes that it has fused too, and two of those take as much memory as a step."""
    return len(plan.steps) + len(plan.weights) + len(plan.lowered.program.nodes) // 2


def _weight(parts: int, graph: Graph) -> int:
    """Of a graph or its plan, in a cache."""
    return parts + graph.nbytes // _LITERAL_BYTES + _PLAN_OVERHEAD
