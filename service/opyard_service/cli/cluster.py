"""From a server's settings to its cluster, and to the engines of that cluster's workers."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opyard._core.errors import Unavailable
from opyard._core.limits import LIMITS, Limits
from opyard_service.cli.assembly import build_hardware, build_registry
from opyard_service.cli.flags import parse_size
from opyard_service.cli.settings import Settings, configured_compiler, data_folder
from opyard_service.devices.cpu import machine
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing.catalog import Catalog
from opyard_service.registry.registry import Registry
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.hardware import Hardware


def join_cluster(settings: Settings, catalog: Catalog) -> contextlib.AbstractContextManager[object]:
    """Until the block ends, the engine has the cluster that the settings name, if they do."""
    if settings.cluster is None:
        return contextlib.nullcontext()
    try:
        from opyard_service.cluster.device import DaskCluster
        from opyard_service.cluster.local import Local, local_count
    except ImportError as error:
        raise Unavailable(f"--cluster needs `pip install 'opyard[cluster]'`. {error}.") from None
    local = Local(settings.threads or machine.usable_cores(), settings.worker_memory_limit)
    count = local_count(settings.cluster)
    build = WorkerBuild(
        allow_native_kernels=settings.allow_native_kernels,
        kernel_seconds=settings.kernel_seconds,
        limits=settings.limits,
        bounds=settings.bounds,
        local=_local_resources(settings, catalog.engine.hardware, count),
    )
    return contextlib.closing(DaskCluster(settings.cluster, local, catalog, build))


class Resources(NamedTuple):
    """What a worker takes of its machine."""

    data_dir: Path
    device: str
    gpu: int
    gpu_memory_limit: int | None
    resident_quota: int | None


def _local_resources(settings: Settings, hardware: Hardware, count: int) -> list[Resources]:
    """Workers take the server's GPUs in turn. By default, those on one GPU share its limit."""
    alike = Resources(settings.data_dir, "cpu", 0, None, settings.resident_quota)
    if not (gpus := hardware.cuda.gpus):
        return [alike] * count
    turns = [gpus[id % len(gpus)] for id in range(count)]
    return [
        alike._replace(
            device=settings.device,
            gpu=gpu.index,
            gpu_memory_limit=settings.gpu_memory_limit or gpu.pool.limit // turns.count(gpu),
        )
        for gpu in turns
    ]


def _resources_from_environment(id: int) -> Resources:
    def size(variable: str) -> int | None:
        return parse_size(text) if (text := os.environ.get(variable)) else None

    return Resources(
        data_folder(os.environ.get("OPYARD_DATA_DIR")),
        os.environ.get("OPYARD_DEVICE", "auto"),
        id,
        size("OPYARD_GPU_MEMORY_LIMIT"),
        size("OPYARD_RESIDENT_QUOTA"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerBuild:
    """The server's settings that workers follow. It is pickled, and called in each of them."""

    allow_native_kernels: bool
    kernel_seconds: float
    limits: Limits
    bounds: Bounds
    local: Sequence[Resources]
    """Of the workers that the server starts, by their ids. Others read their own environment."""

    def __call__(
        self, id: int, threads: int, memory_limit: int | None
    ) -> tuple[Hardware, Registry, Sandbox, Bounds]:
        own = self.local[id % len(self.local)] if self.local else _resources_from_environment(id)
        settings = Settings(
            data_dir=own.data_dir,
            device=own.device,
            compiler=configured_compiler(),
            allow_native_kernels=self.allow_native_kernels,
            threads=threads,
            memory_limit=(memory_limit or machine.usable_memory()) * 3 // 4,  # Dask needs the rest
            gpu_memory_limit=own.gpu_memory_limit,
            resident_quota=own.resident_quota,
            # The server has admitted the calls already, and each of Dask's threads may bring one.
            bounds=dataclasses.replace(self.bounds, queued_calls=threads),
        )
        LIMITS.adopt(self.limits)
        hardware = build_hardware(settings, only_gpu=own.gpu)
        if own.resident_quota is None:  # shards are all that a worker holds, and they can spill
            hardware.default.quota.limit = hardware.default.pool.limit
        sandbox = Sandbox(hardware.cpu, hardware.cuda, seconds=self.kernel_seconds)
        return hardware, build_registry(hardware), sandbox, settings.bounds
