"""From settings to an engine: the server's, or that of one of its cluster's workers."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable

from opyard._errors import Unavailable
from opyard_service.cli.settings import Settings, configured_compiler, data_folder
from opyard_service.devices.cache import DiskCache
from opyard_service.devices.cpu import machine
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cuda.backend import CudaBackend
from opyard_service.native.sandbox import Sandbox
from opyard_service.onnx.table import IMPORTS
from opyard_service.ops import BUILTINS
from opyard_service.publishing.catalog import Catalog, require_readable
from opyard_service.registry.declarations import Declaration
from opyard_service.registry.registry import Registry
from opyard_service.runtime.engine import Engine
from opyard_service.runtime.hardware import Hardware
from opyard_service.store.database import Database
from opyard_service.store.session import Store


def build_catalog(settings: Settings, extra: Iterable[Declaration] = ()) -> Catalog:
    """Its engine has the built-in ops and `extra`, then the plugins, then what is stored."""
    store = open_store(settings)
    hardware = build_hardware(settings)
    registry = build_registry(hardware, extra)
    engine = Engine(
        registry, hardware, store, settings.bounds, lease_seconds=settings.lease_seconds
    )
    sandbox = Sandbox(hardware.cpu, hardware.cuda, seconds=settings.kernel_seconds)
    return Catalog(engine, store, sandbox)


def open_store(settings: Settings) -> Store:
    store = Store(Database(settings.store))
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(store.database.close)
        if migrated := store.database.prepare(migrate=False):
            logging.getLogger("opyard").warning("%s", migrated)
        require_readable(store)
        on_failure.pop_all()
    return store


def build_hardware(settings: Settings) -> Hardware:
    memory_limit, quota = settings.memory_limit, settings.resident_quota
    memory_limit = machine.usable_memory() * 3 // 4 if memory_limit is None else memory_limit
    bounds = settings.bounds
    cpu = CpuDevice(
        compiler=settings.compiler,
        cache=DiskCache(settings.data_dir / "kernels", bounds.disk_cache_bytes),
        threads=settings.threads or machine.usable_cores(),
        memory_limit=memory_limit,
        resident_quota=memory_limit * 2 // 3 if quota is None else quota,
        shares_memory=settings.allow_native_kernels,
        queued_calls=bounds.queued_calls,
        compiles=bounds.compiles,
        loaded_kernels=bounds.loaded_kernels,
    )
    if settings.device == "cpu":
        return Hardware(cpu, CudaBackend("The server was started with --device cpu."))
    cuda = CudaBackend.start(cpu, memory_limit=settings.gpu_memory_limit, resident_quota=quota)
    if settings.device == "cuda" and cuda.absent:
        raise Unavailable(f"--device cuda needs a GPU. {cuda.absent}")
    return Hardware(cpu, cuda)


def build_registry(hardware: Hardware, extra: Iterable[Declaration] = ()) -> Registry:
    declarations = [*BUILTINS, *IMPORTS, *extra]
    return Registry(hardware.kernels(declarations), declarations)


def join_cluster(settings: Settings, catalog: Catalog) -> contextlib.AbstractContextManager[object]:
    """Until the block ends, the engine has the cluster that the settings name, if they do."""
    if settings.cluster is None:
        return contextlib.nullcontext()
    try:
        from opyard_service.cluster.device import DaskCluster
        from opyard_service.cluster.scheduler import Local
    except ImportError as error:
        raise Unavailable(f"--cluster needs `pip install 'opyard[cluster]'`. {error}.") from None
    local = Local(
        threads=settings.threads or machine.usable_cores(),
        memory_limit=settings.worker_memory_limit,
        environment={"OPYARD_DATA_DIR": str(settings.data_dir), "OPYARD_DEVICE": settings.device},
    )
    build = functools.partial(build_worker, settings.allow_native_kernels, settings.kernel_seconds)
    return contextlib.closing(DaskCluster(settings.cluster, local, catalog, build))


def build_worker(
    allow_native_kernels: bool, kernel_seconds: float, threads: int, memory_limit: int | None
) -> tuple[Hardware, Registry, Sandbox]:
    """It runs in a Dask worker, whose own environment gives its folder, compiler and device."""
    memory_limit = (memory_limit or machine.usable_memory()) * 3 // 4  # Dask needs the rest
    settings = Settings(
        data_dir=data_folder(os.environ.get("OPYARD_DATA_DIR")),
        device=os.environ.get("OPYARD_DEVICE", "auto"),
        compiler=configured_compiler(),
        allow_native_kernels=allow_native_kernels,
        threads=threads,
        memory_limit=memory_limit,
        resident_quota=memory_limit,
    )
    hardware = build_hardware(settings)
    sandbox = Sandbox(hardware.cpu, hardware.cuda, seconds=kernel_seconds)
    return hardware, build_registry(hardware), sandbox
