"""What runs inside a Dask worker: an engine of its own, and the functions that tasks call."""

import copy
import dataclasses
import os
import pickle
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import distributed

from opyard._core.cache import Cache
from opyard._core.errors import Error, KernelFailed, LimitExceeded
from opyard_service.cluster.payloads import Payload, fingerprint
from opyard_service.cluster.publications import Publications
from opyard_service.cluster.shards import Bundle, Shard
from opyard_service.cluster.spilling import spill_idle
from opyard_service.compiler.pipeline import compile_task
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.health import CompilerFailed
from opyard_service.devices.device import Executable
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.ir.binding import Binder
from opyard_service.native.sandbox import Sandbox
from opyard_service.registry.registry import Registry
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.plugins import load_plugins
from opyard_service.runtime.work import argument_of
from opyard_service.store.session import Record

Build: TypeAlias = Callable[[int, int, int | None], tuple[Hardware, Registry, Sandbox, Bounds]]
"""Takes the worker's id, its threads, and its memory limit if it has one."""

_TIDY_SECONDS = 1
_PLAN_OVERHEAD = 8


class Hello(NamedTuple):
    kind: str
    fingerprint: str
    description: dict[str, Any]
    host_limit: int
    """Of its tensors in the CPU's memory, through which a shard travels to or from a GPU."""


class Crashed(KernelFailed):
    """A published kernel did, and the server should disable it."""

    def __init__(self, detail: str, crashes: Sequence[tuple[Record, str]] = ()) -> None:
        super().__init__(detail)
        self.crashes = crashes


class _Engine:
    def __init__(self, build: Build, number: int) -> None:
        worker = distributed.get_worker()
        threads, memory = worker.state.nthreads, worker.memory_manager
        # A worker that paused would never go on, since it holds nothing that ends by itself.
        memory.memory_pause_fraction = False
        self._hardware, registry, sandbox, bounds = build(number, threads, memory.memory_limit)
        load_plugins(registry, self._hardware)
        self.device = self._hardware.default
        self.device.quota.evict = lambda: spill_idle(worker)
        self._hardware.cuda.on_loss = lambda: os._exit(os.EX_TEMPFAIL)  # its nanny starts another
        self._published = Publications(registry, self._hardware, sandbox, bounds)
        self._plans: Cache[Hashable, tuple[Plan, Executable]] = Cache(bounds.cached_steps)
        if toolchain := self._hardware.cpu.toolchain:
            toolchain.health.on_recovery = self._plans.clear
        description = {"pid": os.getpid(), "device": self.device.name, "threads": threads}
        description["memory_limit"] = self.device.pool.limit
        host_limit = self._hardware.cpu.pool.limit
        self.hello = Hello(
            self.device.kind, fingerprint(registry.snapshot), description, host_limit
        )
        threading.Thread(target=self._tidy, name="opyard-tidy", daemon=True).start()

    def run(self, payload: bytes, shards: Sequence[Shard], profile: bool) -> Bundle:
        inputs = [shard.on(self.device) for shard in shards]
        plan, executable = self._loaded(payload, inputs)
        seconds = [0.0] * len(plan.steps) if profile else None
        try:
            outputs = executable.run(inputs, _task_context(), seconds)
        except KernelFailed as error:
            raise Crashed(error.detail, self._published.crashes()) from None
        given = {tensor.storage for tensor in inputs}
        names = (step.node.outputs[0].name for step in plan.steps)
        return Bundle(
            [Shard.of(each, self.device, is_view=each.storage in given) for each in outputs],
            dict(zip(names, seconds or (), strict=False)),
            self._published.news(),
        )

    def upload(self, shard: Shard) -> Bundle:
        return Bundle([Shard.of(shard.on(self.device), self.device, is_view=False)])

    def _loaded(self, pickled: bytes, inputs: Sequence[Tensor]) -> tuple[Plan, Executable]:
        key = (pickled, tuple(tensor.key for tensor in inputs))
        if found := self._plans.get(key):
            return found
        payload: Payload = pickle.loads(pickled)
        lowered = payload.lowered(self._published.snapshot(payload.entries), self.device.kind)
        arguments = [argument_of(tensor.key) for tensor in inputs]
        try:
            prepared = self.device.load(plan := compile_task(lowered, arguments), CallContext())
        except CompilerFailed as error:
            selector = dataclasses.replace(lowered.selector, compiler_failure=error.detail)
            plan = compile_task(lowered._replace(selector=selector), arguments)
            prepared = self.device.load(plan, CallContext())
        executable = prepared.bind(Binder(), CallContext())
        return self._plans.put(key, (plan, executable), weight=len(plan.steps) + _PLAN_OVERHEAD)

    def _tidy(self) -> None:
        for gpu in self._hardware.cuda.gpus:
            with gpu.current():  # or else CUDA would open the first card too, for this thread
                pass
        while True:
            time.sleep(_TIDY_SECONDS)
            self._hardware.trim()


def _task_context() -> CallContext:
    """Dask cancels a task whose call has timed out or been left, which must end its loops."""
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    return CallContext(has_left=lambda: task.state == "cancelled", owner="the server")


_engines: dict[bytes, _Engine] = {}
"""By their pickled `Build`, which each task carries. Servers with the same settings share one."""
_starting = threading.Lock()


def _engine(build: bytes, number: int) -> _Engine:
    with _starting:
        if build not in _engines:
            _engines[build] = _Engine(pickle.loads(build), number)
        return _engines[build]


def greet(build: bytes, number: int) -> Hello:
    return _engine(build, number).hello


def run_task(
    build: bytes, number: int, payload: bytes, places: bytes, profile: bool, *given: Any
) -> Bundle:
    """`places` has each input's position in `given`, and its position among those shards."""
    shards = [given[at].shards[position] for at, position in pickle.loads(places)]
    return _reporting(number, lambda: _engine(build, number).run(payload, shards, profile))


def upload(build: bytes, number: int, bundle: Bundle) -> Bundle:
    """A copy of a bundle of one shard that is on the worker's device only."""
    return _reporting(number, lambda: _engine(build, number).upload(bundle.shards[0]))


def _reporting(number: int, work: Callable[[], Bundle]) -> Bundle:
    try:
        return work()
    except (LimitExceeded, MemoryError) as error:
        failure: Error = LimitExceeded(f"Worker {number} is out of memory. {error}")
    except Error as error:
        failure = copy.copy(error)
    raise failure  # with no cause or context, which Dask would try to pickle as well


def pick(bundle: Bundle, *positions: int) -> Bundle:
    """Dask moves and frees a task's whole result, so each reader takes just its own part of it."""
    return Bundle([bundle.shards[at] for at in positions], bundle.seconds, bundle.news)
