"""Making room on a worker's device, by having Dask move idle shards to disk.

Dask does so by itself when the worker's process grows, but it knows nothing of a GPU's memory.
"""

import asyncio

import distributed
from distributed.spill import SpillBuffer


def spill_idle(worker: distributed.Worker) -> None:
    """Called from a task's thread. A worker that has no memory limit has nowhere to spill."""
    if isinstance(data := worker.data, SpillBuffer):
        asyncio.run_coroutine_threadsafe(_spill(worker, data), worker.loop.asyncio_loop).result()


async def _spill(worker: distributed.Worker, data: SpillBuffer) -> None:
    for key in list(data.fast):
        in_use = {each.key for task in worker.state.executing for each in task.dependencies}
        if key not in data.fast:
            continue
        if key in in_use:
            data.fast.get(key)  # Dask evicts the least recently used, which this then is not
        elif data.evict() < 0:  # the disk is full, and the shard stays where it is
            return
        await asyncio.sleep(0)  # a worker that sent no heartbeats would count as dead
