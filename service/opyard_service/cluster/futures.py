"""Shards that Dask holds for the server, and what is done when their workers go."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

import distributed
import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import Error, Unavailable
from opyard_service.cluster.membership import Membership, Worker
from opyard_service.cluster.scheduler import Scheduler
from opyard_service.cluster.shards import Bundle, Shard
from opyard_service.cluster.worker import pick, upload
from opyard_service.compiler.transforms.shard.tasks import Feed
from opyard_service.devices.memory.storage import Tensor, Token
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.runtime.cluster import ShardedTensor

T = TypeVar("T")

_INLINE_BYTES = 2**14  # so few go with their task, by way of the scheduler


class Held(NamedTuple):
    """A bundle of one shard."""

    worker: Worker
    future: distributed.Future

    @property
    def is_lost(self) -> bool:
        return self.worker.is_gone or self.future.status != "finished"


class Futures:
    def __init__(self, scheduler: Scheduler, membership: Membership) -> None:
        self._scheduler, self._membership = scheduler, membership
        self._copies = weakref.WeakKeyDictionary[Token, dict[Hashable, Held]]()
        """Of the server's own resident tensors, which last as long as those do."""

    def worker(self, id: int) -> Worker:
        if (worker := self._membership.ready.get(id)) is None:
            raise Unavailable(f"Worker {id} is gone, and Dask has not yet replaced it.")
        return worker

    def submit(
        self, worker: Worker, function: Callable[..., Any], *args: Any
    ) -> distributed.Future:
        client = self._scheduler.client
        return client.submit(function, *args, workers=[worker.address], pure=False)

    def scatter(self, array: NDArray, worker: Worker, context: CallContext) -> Held:
        worker.require(array.nbytes, in_transit=True)
        client, bundles = self._scheduler.client, [Bundle([Shard(array)])]
        (future,) = self._outcome(
            lambda: client.scatter(bundles, workers=[worker.address], hash=False), [worker], context
        )
        if worker.has_gpu and array.size:
            future = self.submit(worker, upload, self._membership.build, worker.id, future)
            self.wait([future], [worker], context)
        return Held(worker, future)

    def wait(
        self,
        futures: Sequence[distributed.Future],
        workers: Collection[Worker],
        context: CallContext,
    ) -> None:
        """Raises what any of their tasks did."""
        self._outcome(lambda: distributed.wait(futures), workers, context)
        if failed := [each for each in futures if each.status != "finished"]:
            self.gather(failed[:1], workers, context)

    def gather(
        self,
        futures: Sequence[distributed.Future],
        workers: Collection[Worker],
        context: CallContext,
    ) -> list[Bundle]:
        client = self._scheduler.client
        bundles: list[Bundle] = self._outcome(lambda: client.gather(futures), workers, context)
        return bundles

    def download(self, held: Held, context: CallContext) -> NDArray:
        (bundle,) = self.gather([held.future], [held.worker], context)
        return bundle.shards[0].numpy()

    def require(self, tensor: ShardedTensor) -> None:
        """A broadcast tensor is lost only with all its copies."""
        lost = [held.worker.id for held in tensor.shards if held.is_lost]
        if lost and (tensor.sharding.sbp.kind != "B" or len(lost) == len(tensor.shards)):
            raise Unavailable(
                f"The array {tensor.name!r} is lost, since worker {lost[0]} is gone. Put it again.",
                array=tensor.name,
            )

    def fed(self, tensor: Tensor, feed: Feed, worker: Worker, context: CallContext) -> Any:
        """A bundle of the shard, or a future for one that is on `worker`."""
        if isinstance(tensor, ShardedTensor):
            if tensor.shards[feed.shard].is_lost:
                self.require(tensor)
                spare = next(held for held in tensor.shards if not held.is_lost)
                self.wait(
                    [copy := self.submit(worker, pick, spare.future, 0)],
                    [worker, spare.worker],
                    context,
                )
                tensor.shards[feed.shard] = Held(worker, copy)
            return tensor.shards[feed.shard].future
        array = feed.sbp.cut(tensor.array, feed.among)[feed.shard]
        if array.nbytes <= _INLINE_BYTES:
            return Bundle([Shard(np.array(array, order="C"))])
        copies = self._copies.setdefault(tensor.storage.version, {}) if tensor.storage else {}
        key = (tensor.offset, tensor.key, feed[1:], worker.id)
        if key not in copies or copies[key].is_lost:
            copies[key] = self.scatter(array, worker, context)
        return copies[key].future

    @contextlib.contextmanager
    def reading(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """If anything but a kernel fails within it, the error names what has been lost."""
        sharded = [each for each in tensors if isinstance(each, ShardedTensor)]
        try:
            for each in sharded:
                self.require(each)
            yield
        except (Exception, CancelledError) as error:
            if isinstance(error, Error) and not isinstance(error, Unavailable):
                raise
            self._membership.refresh()
            for each in sharded:
                self.require(each)
            if isinstance(error, Unavailable):
                raise
            raise Unavailable(
                f"The cluster failed, and the call had no effect. {error!r}"
            ) from None

    def _outcome(
        self, start: Callable[[], Awaitable[T]], workers: Collection[Worker], context: CallContext
    ) -> T:
        def check() -> None:
            context.check()
            if gone := [worker.id for worker in workers if worker.is_gone]:
                raise Unavailable(f"Worker {gone[0]} went during the call, which had no effect.")

        return self._scheduler.outcome(start, check)
