"""The cluster as a device."""

import contextlib
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue, Unavailable
from opyard._core.sbp import BROADCAST, CLUSTER, Sbp, Sharding, checked_placement, parse_sbp
from opyard._core.spec import Spec
from opyard_service.cluster.executable import ClusterExecutable
from opyard_service.cluster.futures import Futures
from opyard_service.cluster.local import Local
from opyard_service.cluster.membership import Membership
from opyard_service.cluster.payloads import fingerprint
from opyard_service.cluster.scheduler import Scheduler
from opyard_service.cluster.worker import Build
from opyard_service.compiler.plan import Plan
from opyard_service.compiler.transforms.shard.plan import ShardedPlan
from opyard_service.devices.memory.storage import Quota, Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.ops.joins import concat
from opyard_service.publishing.catalog import Catalog
from opyard_service.runtime.cluster import ShardedTensor

_PATIENT = CallContext()


class DaskCluster:
    """Its queue only counts calls, and its quota only bytes: the workers order and bound them."""

    name = CLUSTER

    def __init__(self, address: str, local: Local, catalog: Catalog, build: Build) -> None:
        engine = catalog.engine
        self.catalog, self.build = catalog, pickle.dumps(build)
        self.host, self.pool = engine.hardware.cpu, engine.host_pool
        self.kind = "cpu"
        self.queue = DeviceQueue(engine.bounds.queued_calls)
        self.quota = Quota(sys.maxsize, self.name, self.queue.settle)
        with contextlib.ExitStack() as on_failure:
            self._scheduler = Scheduler(address, local)
            on_failure.callback(self._scheduler.close)
            installed = fingerprint(engine.registry.snapshot)
            self._membership = Membership(self._scheduler, self.build, installed, self._take_change)
            on_failure.pop_all()
        self.futures = Futures(self._scheduler, self._membership)
        engine.hardware.cluster = self

    def close(self) -> None:
        self._membership.close()
        self._scheduler.close()

    @property
    def kinds(self) -> Mapping[int, str]:
        return {id: each.hello.kind for id, each in self._membership.ready.items() if each.hello}

    def _take_change(self, kinds: set[str]) -> None:
        self.kind = "cuda" if kinds == {"cuda"} else "cpu"
        self.catalog.engine.planner.forget_plans()

    def describe(self) -> dict[str, Any]:
        return {
            "cluster": {
                "scheduler": self._scheduler.address,
                "refused": dict(self._membership.refused),
            },
            "workers": [
                {"id": id, "address": each.address, **each.hello.description}
                for id, each in self._membership.ready.items()
                if each.hello
            ],
        }

    def load(self, plan: Plan, context: CallContext) -> ClusterExecutable:
        assert isinstance(plan, ShardedPlan)
        return ClusterExecutable(plan, self)

    def upload(self, array: NDArray) -> Tensor:
        return self.put(array, BROADCAST, None)

    def put(self, array: NDArray, sbp: Sbp, placement: Sequence[int] | None) -> Tensor:
        if sbp.kind == "P":
            raise InvalidValue("Only a result can be partial sums. Put it as 'S(axis)' or 'B'.")
        if not (known := list(self._membership.ready)):
            raise Unavailable("The cluster has no workers.")
        ids = tuple(known) if placement is None else checked_placement(placement)
        if unknown := [id for id in ids if id not in self._membership.seen]:
            raise InvalidValue(f"The cluster has no worker {unknown[0]}, only {known}.")
        with self.futures.reading([]):
            workers = list(map(self.futures.worker, ids))
            pairs = zip(sbp.cut(array, len(ids)), workers, strict=True)
            shards = [self.futures.scatter(shard, worker, _PATIENT) for shard, worker in pairs]
        return ShardedTensor(Spec.of(array), Sharding(sbp, ids), shards, self.quota)

    def join(self, shards: Sequence[Tensor], sbp: str) -> Tensor:
        parts = [
            x for x in shards if isinstance(x, ShardedTensor) and x.is_plain and len(x.shards) == 1
        ]
        if not parts or len(parts) < len(shards) or len({x.array.dtype for x in parts}) > 1:
            raise InvalidValue("Shards are arrays of one dtype, each of which is on one worker.")
        parsed = parse_sbp(sbp, parts[0].array.ndim)
        if parsed.kind != "S":
            raise InvalidValue(f"Shards are joined along an axis, as by 'S(0)', and not {sbp!r}.")
        placement = checked_placement([each.sharding.placement[0] for each in parts])
        spec = concat.infer([Spec.of(each.array) for each in parts], parsed.axis)
        if (even := parsed.shapes(spec.shape, len(parts))) != [each.array.shape for each in parts]:
            raise InvalidValue(f"As {parsed}, the shards of {spec} must have the shapes {even}.")
        held = [each.shards[0] for each in parts]
        lineage = max(each.lineage for each in parts)
        return ShardedTensor(spec, Sharding(parsed, placement), held, self.quota, lineage)

    def download(self, tensor: Tensor, context: CallContext = _PATIENT) -> NDArray:
        assert isinstance(tensor, ShardedTensor)
        assert tensor.is_plain
        shape, sbp = tensor.array.shape, tensor.sharding.sbp
        if sbp.kind == "B":
            return self.download_shard(tensor, 0, context)
        whole = self.pool.empty(shape, tensor.array.dtype)
        for index, part in enumerate(sbp.cut(whole, len(tensor.shards))):
            part[...] = self.download_shard(tensor, index, context)
        return whole

    def download_shard(self, tensor: ShardedTensor, index: int, context: CallContext) -> NDArray:
        sbp, shards = tensor.sharding.sbp, tensor.shards
        self.pool.require(
            Spec(sbp.shapes(tensor.array.shape, len(shards))[index], tensor.array.dtype).nbytes
        )
        with self.futures.reading([tensor]):
            spares = (each for each in shards if sbp.kind == "B" and not each.is_lost)
            held = next(spares, shards[index])
            return self.futures.download(held, context)
