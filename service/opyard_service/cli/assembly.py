"""From settings to an engine."""

import contextlib
import logging
from collections.abc import Iterable

from opyard._core.errors import Unavailable
from opyard_service.cli.settings import Settings
from opyard_service.devices.compiling.cache import DiskCache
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


def build_hardware(settings: Settings, *, only_gpu: int | None = None) -> Hardware:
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
        running_calls=bounds.running_calls,
        compiles=bounds.compiles,
        loaded_kernels=bounds.loaded_kernels,
    )
    if settings.device == "cpu":
        return Hardware(cpu, CudaBackend("The server was started with --device cpu."))
    cuda = CudaBackend.start(
        cpu, memory_limit=settings.gpu_memory_limit, resident_quota=quota, only=only_gpu
    )
    if settings.device == "cuda" and cuda.absent:
        raise Unavailable(f"--device cuda needs a GPU. {cuda.absent}")
    return Hardware(cpu, cuda)


def build_registry(hardware: Hardware, extra: Iterable[Declaration] = ()) -> Registry:
    declarations = [*BUILTINS, *IMPORTS, *extra]
    return Registry(hardware.kernels(declarations), declarations)
