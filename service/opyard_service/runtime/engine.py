"""The one path that every call takes: graph, plan, device."""

import dataclasses
import functools
import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from opyard._cache import Cache
from opyard._dtypes import NDArray
from opyard._errors import InvalidValue, KernelFailed, LimitExceeded, NoKernel, NotFound
from opyard._graph import Graph
from opyard._wire.literals import as_literal
from opyard_service.compiler.pipeline import Target, compile_graph
from opyard_service.compiler.place import device_inputs
from opyard_service.compiler.precompute import Weight
from opyard_service.compiler.specialise import specialise
from opyard_service.devices.device import Device
from opyard_service.devices.queue import Waiter
from opyard_service.devices.storage import Tensor
from opyard_service.registry.builder import Builder
from opyard_service.registry.call import Call
from opyard_service.registry.program import Program, Value
from opyard_service.registry.registry import Registry
from opyard_service.registry.selection import KernelPending, Selector
from opyard_service.runtime.batcher import Batcher
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.loaded import Loaded, Placed, Result
from opyard_service.runtime.plugins import load_plugins
from opyard_service.runtime.replays import Replays
from opyard_service.runtime.residents import Owner, Residents
from opyard_service.runtime.weights import Weights
from opyard_service.runtime.work import NO_DATA, Inputs, Work, op_work
from opyard_service.store.session import Store

MAX_CACHED_STEPS = 20_000
MAX_STORED_NODES = 200_000
_PLAN_OVERHEAD = 8  # what a plan or a graph weighs beyond its steps or nodes
_LITERAL_BYTES = 256  # of literals, which weigh as much as a step or a node
_TIDY_SECONDS = 0.25
_SERVER = Owner("", "the server")


class Keeper(Protocol):
    """Of the kernels that clients published."""

    def await_verdict(self) -> None:
        """Wait a little for the verification of a kernel to end."""

    def disable_crashed(self) -> None:
        """Called once a failed call has left its device, since this may wait for the store."""


class Engine:
    def __init__(
        self, registry: Registry, hardware: Hardware, store: Store, *, lease_seconds: float
    ) -> None:
        self.registry = registry
        self.hardware = hardware
        self.plugins = load_plugins(registry, hardware)
        self.host_pool = hardware.cpu.pool
        self.residents = Residents(lease_seconds)
        self.weights = Weights(store, self.host_pool)
        self.keeper: Keeper | None = None
        self.replays = Replays()
        self.plans: Cache[Hashable, Loaded] = Cache(MAX_CACHED_STEPS)
        self._batcher = Batcher(self.host_pool.empty, self._disable_crashed)
        self._graphs: Cache[str, Graph] = Cache(MAX_STORED_NODES)
        for device in hardware:
            device.quota.evict = self._drop_weights
        self._closed = threading.Event()
        threading.Thread(target=self._tidy, name="opyard-tidy", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def inputs(self, owner: Owner, device: str | None = None) -> Inputs:
        return Inputs(functools.partial(self.find, owner, device), self.host_pool.empty)

    def find(self, owner: Owner, device: str | None, id: str) -> Tensor:
        """One of the owner's tensors. An id with a dot names a stored array, taken to `device`."""
        if "." in id:
            stored = Weight(*self.weights.look_up(id))
            return self.weights.on(self.hardware.choose(device, set()), stored)
        return self.residents.get(id, owner)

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
        return specialise(work.graph(), specs, selector, Builder(selector.snapshot))

    def explain(self, work: Work, target: Target, *, suppose: bool = False) -> Placed:
        """`suppose` allows a GPU on a server that has none, whose plan can be read but not run."""
        absent = self.hardware.cuda.absent
        if not (suppose and absent and target.device in ("cuda", "cuda:0")):
            return self._placed(work.graph(), work, target)
        arguments = [each._replace(device=None) for each in work.inputs.arguments()]
        snapshot = self.registry.snapshot
        plan = compile_graph(work.graph(), arguments, snapshot, target, "cuda", supposing=True)
        notes = [*plan.notes, f"This server cannot run this plan. {absent}"]
        return Placed(dataclasses.replace(plan, notes=notes), "cuda:0", runnable=False)

    def run(
        self,
        work: Work,
        target: Target,
        waiter: Waiter,
        *,
        profile: bool = False,
        batch: bool = True,
    ) -> Result:
        """With `batch`, a call that must wait for its device may run as one with others."""
        key = (work.key, target, self.registry.snapshot.generation, *work.inputs.keys)
        loaded = self.plans.get(key)
        while loaded is None:
            try:
                loaded = self._load(work, target)
            except KernelPending:
                assert self.keeper is not None
                self.keeper.await_verdict()
                waiter.check()
        if target.keep:
            loaded.device.quota.make_room(loaded.placed.plan.result_bytes)
        if waiter.deadline is not None:
            waiter.check()
        try:
            if batch and loaded.device.queue.is_busy:
                return self._batcher.run(key, loaded, work.inputs.tensors, waiter, profile)
            return loaded.run(work.inputs.tensors, waiter, profile)
        except KernelFailed:
            self._disable_crashed()
            raise

    def evaluate(
        self, work: Work, target: Target, *, profile: bool = False, most_bytes: float = math.inf
    ) -> Result:
        """Like `run`, for the server's own use. It waits for no kernel to be verified."""
        loaded = self._load(work, target)
        if loaded.placed.plan.peak_bytes > most_bytes:
            raise LimitExceeded(f"This needs more than {most_bytes:,} bytes.")
        try:
            return loaded.run(work.inputs.tensors, Waiter(), profile)
        except KernelFailed:
            self._disable_crashed()
            raise

    def work_of(self, call: Call, arrays: Sequence[NDArray | None]) -> Work:
        """An array is None where the input is absent or header-only."""
        written = [
            spec and {"dtype": spec.dtype, "shape": list(spec.shape)} if array is None else array
            for spec, array in zip(call.inputs, arrays, strict=True)
        ]
        attrs = {name: as_literal(value) for name, value in call.attrs.items()}
        return op_work(call.op.schema, call.op.arrange(written), attrs, self.inputs(_SERVER))

    def download(self, tensor: Tensor, waiter: Waiter) -> NDArray:
        """A resident tensor as a contiguous array, which may be its own memory."""
        if not tensor.array.flags.c_contiguous:
            array: NDArray = self._copied(tensor, Target(), waiter)
            return array
        return self._home(tensor).download(tensor)

    def copy(self, tensor: Tensor, device: str | None, waiter: Waiter) -> Tensor:
        """A resident tensor's copy on `device`, which by default is where the tensor is."""
        if self._home(tensor) in self.hardware.matching(device):
            copied: Tensor = self._copied(tensor, Target(keep=True), waiter)
            return copied
        return self.hardware.choose(device, set()).upload(self.download(tensor, waiter))

    def _disable_crashed(self) -> None:
        if self.keeper:
            self.keeper.disable_crashed()

    def _copied(self, tensor: Tensor, target: Target, waiter: Waiter) -> Any:
        schema, inputs = (
            self.registry.snapshot.op("copy").schema,
            Inputs(lambda _: tensor, np.empty),
        )
        return self.run(op_work(schema, [{"id": ""}], {}, inputs), target, waiter)[0][0]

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

    def _load(self, work: Work, target: Target) -> Loaded:
        key = (work.key, target, self.registry.snapshot.generation, *work.inputs.keys)
        if loaded := self.plans.get(key):
            return loaded
        graph = work.graph()
        placed = self._placed(graph, work, target)
        plan, (device,) = placed.plan, self.hardware.matching(placed.device)
        for slot, tensor in enumerate(work.inputs.tensors):
            if tensor is NO_DATA and slot in plan.read_slots:
                spec = plan.arguments[slot].spec
                raise InvalidValue(f"The tensor {spec} lacks the key 'data', which a run needs.")
        weights = [self.weights.on(device, each) for each in plan.weights]
        loaded = Loaded(placed, device.load(plan), device, weights, _weight(len(plan.steps), graph))
        return self.plans.put(key, loaded, weight=loaded.cache_weight)

    def _drop_weights(self) -> None:
        """Calls in flight and handles keep theirs. The others are read again when needed."""
        self.plans.discard_if(lambda loaded: bool(loaded.weights))
        self.weights.expire(idle_seconds=0)

    def _tidy(self) -> None:
        while not self._closed.wait(_TIDY_SECONDS):
            self.residents.expire()
            self.weights.expire()
            for device in self.hardware:
                device.pool.trim()


def _weight(parts: int, graph: Graph) -> int:
    """Of a graph or its plan, in a cache."""
    return parts + graph.nbytes // _LITERAL_BYTES + _PLAN_OVERHEAD
