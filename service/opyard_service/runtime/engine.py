"""The one path that every call takes: graph, plan, device."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from opyard._cache import Cache
from opyard._dtypes import NDArray
from opyard._errors import Error, InvalidValue, NoKernel, NotFound
from opyard._graph import Graph
from opyard_service.compiler.pipeline import Target, compile_graph
from opyard_service.compiler.plan import Plan
from opyard_service.compiler.specialise import specialise
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cpu.executable import Executable
from opyard_service.devices.queue import Waiter
from opyard_service.devices.storage import Storage, Tensor
from opyard_service.registry.program import Program, Value
from opyard_service.registry.registry import Registry
from opyard_service.registry.selection import Selector
from opyard_service.runtime.replays import Replays
from opyard_service.runtime.residents import Residents
from opyard_service.runtime.work import NO_DATA, Inputs, Work

MAX_CACHED_STEPS = 20_000
MAX_STORED_NODES = 200_000
_PLAN_OVERHEAD = 8  # what a plan or a graph weighs beyond its steps or nodes
_LITERAL_BYTES = 256  # of literals, which weigh as much as a step or a node
_TIDY_SECONDS = 0.25


class Result(NamedTuple):
    outputs: Sequence[Any]
    """Arrays, or resident tensors if the target keeps them."""
    plan: Plan
    seconds: list[float] | None


class Engine:
    def __init__(self, registry: Registry, device: CpuDevice, *, lease_seconds: float) -> None:
        self.registry = registry
        self.device = device
        self.residents = Residents(lease_seconds)
        self.replays = Replays()
        self.plans: Cache[Hashable, Executable] = Cache(MAX_CACHED_STEPS)
        self._graphs: Cache[str, Graph] = Cache(MAX_STORED_NODES)
        self._closed = threading.Event()
        threading.Thread(target=self._tidy, name="opyard-tidy", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def inputs(self) -> Inputs:
        return Inputs(self.residents, self.device.pool.empty)

    def add_graph(self, graph: Graph) -> str:
        self._graphs.put(graph.digest, graph, weight=_weight(len(graph.nodes), graph))
        return graph.digest

    def graph(self, id: str) -> Graph:
        graph = self._graphs.get(id)
        if graph is None:
            raise NotFound(f"There is no graph {id[:64]!r}. POST it to /v1/graphs.", graph=id[:64])
        return graph

    def infer(self, work: Work) -> tuple[Program, dict[str, dict[str, Value]]]:
        specs = [argument.spec for argument in work.inputs.arguments()]
        return specialise(work.graph(), specs, Selector(self.registry.snapshot, self.device.kind))

    def explain(self, work: Work, target: Target) -> Plan:
        try:
            plan = compile_graph(
                work.graph(), work.inputs.arguments(), self.registry.snapshot, target
            )
        except NoKernel as error:
            self.require_device(target.device, because=error)
            raise
        self.require_device(target.device)
        return plan

    def require_device(self, name: str, because: Error | None = None) -> None:
        if name != self.device.name:
            detail = f"This server has no device {name!r}, only {self.device.name}. {because or ''}"
            raise NoKernel(detail.strip())

    def run(self, work: Work, target: Target, waiter: Waiter, *, profile: bool = False) -> Result:
        device = self.device
        key = (work.key, target, self.registry.snapshot.generation, *work.inputs.keys)
        executable = self.plans.get(key) or self._load(key, work, target)
        plan, tensors = executable.plan, work.inputs.tensors
        if target.keep:
            device.quota.make_room(plan.result_bytes)
        if waiter.deadline is not None:
            waiter.check()
        seconds = [0.0] * len(plan.steps) if profile else None
        slots = device.queue.run(
            lambda: executable.run(tensors, seconds), waiter, parallel=executable.parallel
        )
        outputs = (
            executable.residents(slots, device.quota) if target.keep else executable.arrays(slots)
        )
        return Result(outputs, plan, seconds)

    def resident(self, array: NDArray) -> Tensor:
        return Tensor(array, Storage(array, self.device.quota))

    def _load(self, key: Hashable, work: Work, target: Target) -> Executable:
        plan = self.explain(work, target)
        for slot, tensor in enumerate(work.inputs.tensors):
            if tensor is NO_DATA and plan.reads(slot):
                spec = plan.arguments[slot].spec
                raise InvalidValue(f"The tensor {spec} lacks the key 'data', which a run needs.")
        weight = _weight(len(plan.steps), work.graph())
        return self.plans.put(key, self.device.load(plan), weight=weight)

    def _tidy(self) -> None:
        while not self._closed.wait(_TIDY_SECONDS):
            self.residents.expire()
            self.device.pool.trim()


def _weight(parts: int, graph: Graph) -> int:
    """Of a graph or its plan, in a cache."""
    return parts + graph.nbytes // _LITERAL_BYTES + _PLAN_OVERHEAD
