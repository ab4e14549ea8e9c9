"""A sharded plan as Dask tasks: one for each of its own, and one for each part that leaves."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import distributed
import numpy as np

from opyard._core.dtypes import NDArray
from opyard_service.cluster.futures import Futures, Held
from opyard_service.cluster.membership import Worker
from opyard_service.cluster.payloads import write_payload
from opyard_service.cluster.worker import Crashed, pick, run_task
from opyard_service.compiler.transforms.shard.plan import Output, Sharded, ShardedPlan
from opyard_service.compiler.transforms.shard.tasks import Feed
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.memory.storage import Quota, Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.devices.steps import Seconds
from opyard_service.ir.binding import Binder
from opyard_service.publishing.catalog import Catalog
from opyard_service.runtime.cluster import ShardedTensor

_LONGEST_LINEAGE = 8


class Workers(Protocol):
    """What a plan needs of the `DaskCluster`."""

    catalog: Catalog
    build: bytes
    host: CpuDevice
    queue: DeviceQueue
    quota: Quota
    futures: Futures

    def download(self, tensor: Tensor, context: CallContext) -> NDArray: ...


class ClusterExecutable:
    def __init__(self, plan: ShardedPlan, cluster: Workers) -> None:
        self._plan, self._cluster, self._futures = plan, cluster, cluster.futures
        self._payloads = [
            write_payload(t.program, plan.lowered, cluster.catalog) for t in plan.tasks
        ]
        self._checking = [at for at, task in enumerate(plan.tasks) if task.has_effect]

    def bind(self, binder: Binder, context: CallContext) -> "ClusterExecutable":
        """A sharded plan has no symbolic lengths."""
        return self

    def run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        cluster, read = self._cluster, [inputs[at] for at in self._plan.read_slots]
        try:
            with cluster.queue.admission.of(context), self._futures.reading(read):
                return self._run(inputs, read, context, seconds)
        except Crashed as crashed:
            for record, reason in crashed.crashes:
                cluster.catalog.kernel_loader.note_crash(record, reason)
            raise

    def _run(
        self,
        inputs: Sequence[Tensor],
        read: Sequence[Tensor],
        context: CallContext,
        seconds: Seconds,
    ) -> Sequence[Any]:
        plan, futures = self._plan, self._futures
        workers = {task.worker: futures.worker(task.worker) for task in plan.tasks}
        involved = list(workers.values())
        for task in plan.tasks:
            workers[task.worker].require(task.input_bytes)
        # Dask remembers how a result was made, back to the first data that it can't make again. So
        # that a training loop is not remembered without end, some calls read such data.
        lineage = 1 + max((x.lineage for x in read if isinstance(x, ShardedTensor)), default=0)
        cut = []
        if lineage > _LONGEST_LINEAGE and involved:
            cut, lineage = [futures.scatter(np.empty(0), involved[0], context).future], 0

        job = _Job(self, workers, cut, profile=seconds is not None)
        for at in range(len(plan.tasks)):
            job.submit(at, inputs, context)
        shards = [[job.held(output) for output in result.shards] for result in plan.results]
        times = {each.task: job.part(each.task, ()) for each in plan.shown if seconds is not None}
        checks = [job.part(at, ()) for at in self._checking]
        news = [job.part(at, ()) for at in range(len(plan.tasks)) if plan.published]
        del job  # so that Dask frees each task's result as soon as it has been read
        futures.wait([*checks, *(held.future for own in shards for held in own)], involved, context)
        if seconds is not None:
            found = dict(
                zip(times, futures.gather(list(times.values()), involved, context), strict=True)
            )
            for at, (step, shown) in enumerate(zip(plan.steps, plan.shown, strict=True)):
                seconds[at] = (found[shown.task].seconds or {}).get(step.node.outputs[0].name, 0.0)
        for bundle in futures.gather(news, involved, context) if news else ():
            for each in bundle.news:
                self._cluster.catalog.kernel_loader.take_news(*each)
        pairs = zip(plan.results, shards, strict=True)
        return [self._result(result, own, lineage, context) for result, own in pairs]

    def _result(
        self, result: Sharded, shards: list[Held], lineage: int, context: CallContext
    ) -> Any:
        cluster = self._cluster
        tensor = ShardedTensor(result.spec, result.sharding, shards, cluster.quota, lineage)
        if self._plan.keep and not result.is_gathered:
            return tensor
        array = cluster.download(tensor, context)
        return cluster.host.upload(array) if self._plan.keep else array


class _Job:
    """One call's tasks, while they are being handed to Dask."""

    def __init__(
        self, of: ClusterExecutable, workers: dict[int, Worker], cut: list[Any], *, profile: bool
    ) -> None:
        self._of, self._workers, self._cut, self._profile = of, workers, cut, profile
        self._tasks, self._futures = of._plan.tasks, of._futures
        self._submitted: list[distributed.Future] = []
        self._parts: dict[tuple[int, tuple[int, ...]], distributed.Future] = {}
        self._fed: dict[tuple[Feed, int], Any] = {}

    def submit(self, at: int, inputs: Sequence[Tensor], context: CallContext) -> None:
        task, given = self._tasks[at], list[Any]()
        worker = self._workers[task.worker]
        wanted: defaultdict[int, list[int]] = defaultdict(list)
        for source in sorted({each for each in task.inputs if isinstance(each, Output)}):
            wanted[source.task].append(source.position)
        places: dict[Feed | Output, tuple[int, int]] = {}
        for maker, positions in wanted.items():
            places |= {Output(maker, p): (len(given), i) for i, p in enumerate(positions)}
            given.append(self.part(maker, tuple(positions)))
        for feed in (each for each in task.inputs if isinstance(each, Feed)):
            if (key := (feed, worker.id)) not in self._fed:
                self._fed[key] = self._futures.fed(inputs[feed.argument], feed, worker, context)
            places[feed] = (len(given), 0)
            given.append(self._fed[key])
        given += [*(self.part(earlier, ()) for earlier in task.after), *self._cut]
        payload = (self._of._cluster.build, worker.id, self._of._payloads[at])
        arguments = (*payload, pickle.dumps([places[each] for each in task.inputs]), self._profile)
        self._submitted.append(self._futures.submit(worker, run_task, *arguments, *given))

    def part(self, task: int, positions: tuple[int, ...]) -> distributed.Future:
        """Some of a task's outputs, taken where they were made."""
        if len(positions) == len(self._tasks[task].program.outputs):
            return self._submitted[task]
        if (key := (task, positions)) not in self._parts:
            worker = self._workers[self._tasks[task].worker]
            self._parts[key] = self._futures.submit(worker, pick, self._submitted[task], *positions)
        return self._parts[key]

    def held(self, output: Output) -> Held:
        worker = self._workers[self._tasks[output.task].worker]
        return Held(worker, self.part(output.task, (output.position,)))
