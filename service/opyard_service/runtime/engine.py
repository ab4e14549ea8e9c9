"""The one path that every call takes: graph, plan, device."""

import collections
import functools
import math
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import KernelFailed, LimitExceeded, NotFound
from opyard._core.lengths import depends_on_data
from opyard_service.compiler.passes.precompute import Weight
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.plan import Plan
from opyard_service.devices.device import Device
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import Series
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.registry.registry import Registry
from opyard_service.registry.selection import KernelPending
from opyard_service.runtime.activity import Activity
from opyard_service.runtime.batcher import Batcher
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.idempotency import IdempotencyCache
from opyard_service.runtime.in_place import InPlace
from opyard_service.runtime.loaded import Loaded, Result
from opyard_service.runtime.measuring import Search
from opyard_service.runtime.planner import Planner
from opyard_service.runtime.plugins import load_plugins
from opyard_service.runtime.residents import Owner, Residents
from opyard_service.runtime.weights import Weights
from opyard_service.runtime.work import Inputs, Work, op_work
from opyard_service.runtime.writes import Writes
from opyard_service.store.session import Store

_TIDY_SECONDS = 0.25


class Keeper(Protocol):
    """Of the kernels that clients published."""

    def await_verdict(self) -> None:
        """Wait a little for the verification of a kernel to end."""

    def disable_crashed(self) -> None:
        """Called once a failed call has left its device, since this may wait for the store."""

    def note_call(self, plan: Plan, token: str) -> None:
        """Called once a plan that has such kernels has run."""


class Engine:
    def __init__(
        self,
        registry: Registry,
        hardware: Hardware,
        store: Store,
        bounds: Bounds,
        *,
        lease_seconds: float,
    ) -> None:
        self.registry = registry
        self.hardware = hardware
        self.bounds = bounds
        self.plugins = load_plugins(registry, hardware)
        self.host_pool = hardware.cpu.pool
        self.residents = Residents(lease_seconds, bounds)
        self.weights = Weights(functools.partial(_read_stored, store), self.host_pool)
        self.keeper: Keeper | None = None
        self.idempotency = IdempotencyCache(bounds.remembered_answers)
        self._writes = Writes(self.residents, self.idempotency)
        self.planner = Planner(registry, hardware, self.weights, bounds)
        self.activity = Activity()
        self.failures = Series(collections.Counter[str])
        """Of calls, by op and device, and then by the error's code."""
        self.transfers = collections.Counter[tuple[str, str]]()
        """The bytes of resident tensors that were put or downloaded, by device and direction."""
        self._batcher = Batcher(self.host_pool.empty, self._disable_crashed)
        for device in hardware:
            device.quota.evict = self.planner.drop_weights
        self._closed = threading.Event()
        threading.Thread(target=self._tidy, name="opyard-tidy", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def inputs(self, owner: Owner, device: str | None = None) -> Inputs:
        find = functools.partial(self.find, owner, device)
        limit, snapshot = owner.reads, self.registry.snapshot
        require_ops = functools.partial(limit.require_ops, snapshot) if limit else None
        return Inputs(find, self.host_pool.empty, self.residents.swaps, owner, require_ops)

    def stored(self, owner: Owner, name: str) -> Weight:
        """A named array, if the owner may read it."""
        if not owner.may_read(name) or (found := self.weights.named.get(name)) is None:
            raise NotFound(f"There is no stored array {name[:300]!r}.")
        return Weight(*found)

    def find(self, owner: Owner, device: str | None, ids: Sequence[str]) -> list[Tensor]:
        """Some of the owner's tensors. An id with a dot names a stored array, taken to `device`."""
        if "." not in "".join(ids):
            return self.residents.get_all(ids, owner)
        if len(ids) > 1:
            return [self.find(owner, device, [id])[0] for id in ids]
        stored = self.stored(owner, ids[0])
        return [self.weights.on(self.hardware.choose(device, set()), stored)]

    def run(
        self,
        work: Work,
        target: Target,
        context: CallContext,
        *,
        profile: bool = False,
        batch: bool = True,
    ) -> Result:
        """With `batch`, a call that must wait for its device may run as one with others."""
        start = time.monotonic()
        self.activity.calls[context] = work, start
        try:
            loaded = self._planned(work, target, context)
            plan = loaded.placed.plan
            if plan.writes or plan.measures or plan.data_symbols or plan.takes_seed:
                result = self._run_in_parts(work, loaded, target, context, profile)
            elif batch and loaded.device.queue.would_wait(context):
                result = self._batcher.run(loaded, work.inputs.tensors, context, profile)
            else:
                result = loaded.run(work.inputs.tensors, context, profile)
        except BaseException as error:
            self.activity.end(context, time.monotonic()).failures += 1
            if isinstance(error, KernelFailed):
                self._disable_crashed()
            raise
        self.activity.end(context, now := time.monotonic())
        if plan.published and self.keeper and isinstance(context.owner, Owner):
            self.keeper.note_call(plan, context.owner.name)
        context.meter.count(now - start)
        return result

    def _run_in_parts(
        self, work: Work, first: Loaded, target: Target, context: CallContext, profile: bool
    ) -> Result:
        search = self._search(work, first, target, context)
        if (loaded := search.whole_plan()).placed.plan.writes:
            return self._write(work, loaded, search, target, context, profile)
        return search.run(profile)

    def _planned(self, work: Work, target: Target, context: CallContext) -> Loaded:
        """The plan, for inputs that have seen all of a call's writes or none."""
        inputs = work.inputs
        while True:
            while (swaps := self.residents.swaps) != inputs.swaps or swaps % 2:
                inputs.swaps = swaps
                inputs.find_again()
            loaded = self._ready(work, target, context, {})
            # One that it has waited for is now newer than the others.
            if swaps == self.residents.swaps or not any(
                isinstance(each.completion, InPlace) for each in inputs.tensors
            ):
                return loaded

    def _ready(
        self, work: Work, target: Target, context: CallContext, measured: Mapping[str, int]
    ) -> Loaded:
        """The plan, once its inputs are computed and there is room for its results."""
        while True:
            try:
                loaded = self.planner.load(work, target, context, measured)
                break
            except KernelPending:
                assert self.keeper is not None
                self.keeper.await_verdict()
                context.check()
        context.meter, work.planned_for = loaded.meter, loaded.device.name
        for tensor in work.inputs.tensors:
            if tensor.completion:
                tensor.completion.wait(context)
        loaded.device.queue.end_brief_run()
        if (plan := loaded.placed.plan).keep:
            loaded.device.quota.make_room(loaded.result_bytes)
            if isinstance(context.owner, Owner) and not plan.writes and context.undo_log is None:
                self.residents.require_room(context.owner, loaded.result_bytes)
        if context.deadline is not None:
            context.check()
        return loaded

    def _search(self, work: Work, first: Loaded, target: Target, context: CallContext) -> Search:
        return Search(work, first, functools.partial(self._ready, work, target, context), context)

    def _write(
        self,
        work: Work,
        loaded: Loaded,
        search: Search,
        target: Target,
        context: CallContext,
        profile: bool,
    ) -> Result:
        written = loaded.placed.plan.writes

        def run(in_place: InPlace) -> Result:
            """Another call may have written to the inputs while this one waited for its turn."""
            now = search
            if work.inputs.swaps != self.residents.swaps:
                before = list(map(weakref.ref, work.inputs.tensors))
                first = self._planned(work, target, context)
                if work.inputs.tensors != [each() for each in before]:
                    now = self._search(work, first, target, context)
            outputs, used, seconds = now.run(profile, in_place.prepare)
            results, values = outputs[: -len(written)], outputs[-len(written) :]
            if not target.keep:
                results = [self.download(each, context) for each in results]
            return [*results, *values], used, seconds

        copy = functools.partial(self.copy, device=None, context=context)
        return self._writes.make(work, written, run, copy, context, loaded.device.queue.admission)

    def evaluate(
        self,
        work: Work,
        target: Target,
        *,
        profile: bool = False,
        most_bytes: float = math.inf,
        deadline: float | None = None,
    ) -> Result:
        """Like `run`, for the server's own use. It waits for no kernel to be verified."""
        context = CallContext(deadline)

        def load(measured: Mapping[str, int]) -> Loaded:
            loaded = self.planner.load(work, target, context, measured)
            peak_bytes = loaded.placed.plan.peak_bytes
            if not depends_on_data(peak_bytes) and loaded.binder(peak_bytes) > most_bytes:
                raise LimitExceeded(f"This needs more than {most_bytes:,} bytes.")
            return loaded

        try:
            return Search(work, load({}), load, context).run(profile)
        except KernelFailed:
            self._disable_crashed()
            raise

    def download(self, tensor: Tensor, context: CallContext) -> NDArray:
        """A resident tensor as a contiguous array, which may be its own memory."""
        tensor.wait(context)
        if not tensor.is_plain:
            array: NDArray = self._copied(tensor, Target(), context)
            return array
        return self._home(tensor).download(tensor)

    def copy(self, tensor: Tensor, device: str | None, context: CallContext) -> Tensor:
        """A resident tensor's copy on `device`, which by default is where the tensor is."""
        if device is None or self._home(tensor) in self.hardware.matching(device):
            copied: Tensor = self._copied(tensor, Target(keep=True), context)
            return copied
        return self.hardware.choose(device, set()).upload(self.download(tensor, context))

    def _disable_crashed(self) -> None:
        if self.keeper:
            self.keeper.disable_crashed()

    def _copied(self, tensor: Tensor, target: Target, context: CallContext) -> Any:
        schema, inputs = (
            self.registry.snapshot.op("copy").schema,
            Inputs(lambda _: [tensor], np.empty),
        )
        own = CallContext(context.deadline, context.has_left, context.owner, context.client)
        own.undo_log = context.undo_log  # a writer's copy takes its original's place
        return self.run(op_work(schema, [{"id": ""}], {}, inputs), target, own)[0][0]

    def _home(self, tensor: Tensor) -> Device:
        assert tensor.storage is not None
        return self.hardware.matching(tensor.storage.device)[0]

    def _tidy(self) -> None:
        while not self._closed.wait(_TIDY_SECONDS):
            self.residents.expire()
            self.weights.expire()
            for device in self.hardware:
                device.queue.end_brief_run()
            self.hardware.trim()


def _read_stored(store: Store, digest: str, array: NDArray) -> None:
    with store.reading() as reader:
        reader.read_into(digest, array)
