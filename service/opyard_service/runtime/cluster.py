"""What the Engine asks of a cluster, beyond what it asks of any device."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.sbp import CLUSTER, Sbp, Sharding
from opyard._core.spec import Spec
from opyard_service.devices.device import Device
from opyard_service.devices.memory.storage import Quota, Storage, Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.ir.strides import contiguous_strides
from opyard_service.registry.launch import VECTOR_BYTES


class ShardedTensor(Tensor):
    """Its array has a shape and a dtype, but no memory. Only its cluster can read `shards`."""

    __slots__ = ("lineage", "sharding", "shards")

    def __init__(
        self, spec: Spec, sharding: Sharding, shards: list[Any], quota: Quota, lineage: int = 0
    ) -> None:
        """`lineage` is the length of the chain of calls that the cluster remembers behind it."""
        ghost = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
        super().__init__(ghost, Storage(ghost, quota))
        self.sharding, self.shards, self.lineage = sharding, shards, lineage
        place = (contiguous_strides(spec), CLUSTER, VECTOR_BYTES, sharding)
        self.key = frozenset([(spec.shape, spec.dtype, place)])

    @property
    def is_plain(self) -> bool:
        return self.sharding.sbp.kind != "P"


class Cluster(Device, Protocol):
    @property
    def kinds(self) -> Mapping[int, str]:
        """Of each worker's device, by the worker's id."""

    def put(self, array: NDArray, sbp: Sbp, placement: Sequence[int] | None) -> Tensor: ...

    def join(self, shards: Sequence[Tensor], sbp: str) -> Tensor:
        """The split tensor that has these shards, each of which is on one worker."""

    def download_shard(
        self, tensor: ShardedTensor, index: int, context: CallContext
    ) -> NDArray: ...
