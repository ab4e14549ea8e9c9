"""The one path that every call takes: graph, plan, device."""

import dataclasses
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from opyard._cache import Cache
from opyard._dtypes import NDArray
from opyard._errors import InvalidValue, NoKernel, NotFound
from opyard._graph import Graph
from opyard_service.compiler.pipeline import Target, compile_graph
from opyard_service.compiler.place import device_inputs
from opyard_service.compiler.plan import Plan, Step
from opyard_service.compiler.specialise import specialise
from opyard_service.devices.device import Device, Executable
from opyard_service.devices.queue import Waiter
from opyard_service.devices.steps import Seconds
from opyard_service.devices.storage import Quota, Tensor
from opyard_service.registry.program import Program, Value
from opyard_service.registry.registry import Registry
from opyard_service.registry.selection import Selector
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.plugins import load_plugins
from opyard_service.runtime.replays import Replays
from opyard_service.runtime.residents import Residents
from opyard_service.runtime.work import NO_DATA, Inputs, Work, op_work

MAX_CACHED_STEPS = 20_000
MAX_STORED_NODES = 200_000
_PLAN_OVERHEAD = 8  # what a plan or a graph weighs beyond its steps or nodes
_LITERAL_BYTES = 256  # of literals, which weigh as much as a step or a node
_TIDY_SECONDS = 0.25


class Placed(NamedTuple):
    plan: Plan
    device: str
    runnable: bool = True
    """False for a plan that supposes a GPU which this server lacks."""

    def device_of(self, step: Step) -> str:
        return "cpu" if step.node.on_host else self.device


class Loaded(NamedTuple):
    placed: Placed
    executable: Executable
    quota: Quota
    devices: list[str]
    """Where its steps run."""


class Engine:
    def __init__(self, registry: Registry, hardware: Hardware, *, lease_seconds: float) -> None:
        self.registry = registry
        self.hardware = hardware
        self.plugins = load_plugins(registry, hardware)
        self.host_pool = hardware.cpu.pool
        self.residents = Residents(lease_seconds)
        self.replays = Replays()
        self.plans: Cache[Hashable, Loaded] = Cache(MAX_CACHED_STEPS)
        self._graphs: Cache[str, Graph] = Cache(MAX_STORED_NODES)
        self._closed = threading.Event()
        threading.Thread(target=self._tidy, name="opyard-tidy", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def inputs(self) -> Inputs:
        return Inputs(self.residents, self.host_pool.empty)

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
        selector = Selector(self.registry.snapshot, self.hardware.default.kind)
        return specialise(work.graph(), specs, selector)

    def explain(self, work: Work, target: Target) -> Placed:
        """Also for a GPU on a server that has none, whose plan can be read but not run."""
        absent = self.hardware.cuda.absent
        if not (absent and target.device in ("cuda", "cuda:0")):
            return self._placed(work.graph(), work, target)
        arguments = [each._replace(device=None) for each in work.inputs.arguments()]
        snapshot = self.registry.snapshot
        plan = compile_graph(work.graph(), arguments, snapshot, target, "cuda", supposing=True)
        notes = [*plan.notes, f"This server cannot run this plan. {absent}"]
        return Placed(dataclasses.replace(plan, notes=notes), "cuda:0", runnable=False)

    def run(
        self, work: Work, target: Target, waiter: Waiter, *, profile: bool = False
    ) -> tuple[Sequence[Any], Loaded, Seconds]:
        """The results are arrays, or resident tensors if the target keeps them."""
        key = (work.key, target, self.registry.snapshot.generation, *work.inputs.keys)
        loaded = self.plans.get(key) or self._load(key, work, target)
        if target.keep:
            loaded.quota.make_room(loaded.placed.plan.result_bytes)
        if waiter.deadline is not None:
            waiter.check()
        seconds = [0.0] * len(loaded.placed.plan.steps) if profile else None
        return loaded.executable.run(work.inputs.tensors, waiter, seconds), loaded, seconds

    def download(self, id: str, waiter: Waiter) -> NDArray:
        """A resident tensor as a contiguous array, which may be its own memory."""
        tensor = self.residents.get(id)
        if not tensor.array.flags.c_contiguous:
            array: NDArray = self._copied(id, Target(), waiter)
            return array
        return self._home(tensor).download(tensor)

    def copy(self, id: str, device: str | None, waiter: Waiter) -> Tensor:
        """A resident tensor's copy on `device`, which by default is where the tensor is."""
        if self._home(self.residents.get(id)) in self.hardware.matching(device):
            copied: Tensor = self._copied(id, Target(keep=True), waiter)
            return copied
        return self.hardware.choose(device, set()).upload(self.download(id, waiter))

    def _copied(self, id: str, target: Target, waiter: Waiter) -> Any:
        work = op_work(self.registry.snapshot.op("copy").schema, [{"id": id}], {}, self.inputs())
        return self.run(work, target, waiter)[0][0]

    def _home(self, tensor: Tensor) -> Device:
        assert tensor.storage is not None
        return self.hardware.matching(tensor.storage.device)[0]

    def _placed(self, graph: Graph, work: Work, target: Target) -> Placed:
        arguments, snapshot = work.inputs.arguments(), self.registry.snapshot
        try:
            device = self.hardware.choose(target.device, self._homes(work, target))
        except NoKernel as missing:
            # The compiler's own refusal lists each kernel, and why it cannot run.
            kind = str(target.device).partition(":")[0]
            try:
                compile_graph(graph, arguments, snapshot, target, kind)
            except NoKernel as error:
                raise NoKernel(f"{missing} {error}") from None
            raise
        return Placed(compile_graph(graph, arguments, snapshot, target, device.kind), device.name)

    def _homes(self, work: Work, target: Target) -> set[str]:
        """Where the resident inputs are, but for those on the CPU that only the CPU will read."""
        devices = [argument.device for argument in work.inputs.arguments()]
        if "cpu" in devices and self.hardware.cuda.gpus and target.device != "cpu":
            program = self.infer(work)[0]
            deciding = device_inputs(program)
            pairs = zip(devices, program.inputs, strict=True)
            devices = [device for device, value in pairs if device != "cpu" or value in deciding]
        return set(filter(None, devices))

    def _load(self, key: Hashable, work: Work, target: Target) -> Loaded:
        graph = work.graph()
        placed = self._placed(graph, work, target)
        plan, (device,) = placed.plan, self.hardware.matching(placed.device)
        for slot, tensor in enumerate(work.inputs.tensors):
            if tensor is NO_DATA and slot in plan.read_slots:
                spec = plan.arguments[slot].spec
                raise InvalidValue(f"The tensor {spec} lacks the key 'data', which a run needs.")
        devices = sorted(set(map(placed.device_of, plan.steps))) or [device.name]
        loaded = Loaded(placed, device.load(plan), device.quota, devices)
        return self.plans.put(key, loaded, weight=_weight(len(plan.steps), graph))

    def _tidy(self) -> None:
        while not self._closed.wait(_TIDY_SECONDS):
            self.residents.expire()
            for device in self.hardware:
                device.pool.trim()


def _weight(parts: int, graph: Graph) -> int:
    """Of a graph or its plan, in a cache."""
    return parts + graph.nbytes // _LITERAL_BYTES + _PLAN_OVERHEAD
