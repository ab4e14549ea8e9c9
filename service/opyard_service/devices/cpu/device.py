"""The CPU as a device."""

import os
from collections.abc import Iterable
from pathlib import Path

import threadpoolctl

from opyard._errors import KernelFailed
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.executable import LAUNCHER, Executable
from opyard_service.devices.cpu.kernels import cpu_kernels
from opyard_service.devices.cpu.pool import Pool
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.queue import DeviceQueue
from opyard_service.devices.storage import Quota
from opyard_service.registry.declarations import Declaration, Library


class CpuDevice:
    name = kind = "cpu"

    def __init__(
        self, *, compiler: str, cache: Path, threads: int, memory_limit: int, resident_quota: int
    ) -> None:
        self.threads = threads
        self.quota = Quota(resident_quota)
        self.pool = Pool(memory_limit, reclaim=self.quota.drop_constants)
        self.queue = DeviceQueue()
        self.toolchain: Toolchain | None = None
        self.no_compiler: str | None = None
        # By default idle workers spin for milliseconds, on cores that the reply needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        try:
            toolchain = Toolchain(compiler, cache, jobs=threads)
            toolchain.load([LAUNCHER])
            self.toolchain = toolchain
        except KernelFailed as error:
            self.no_compiler = str(error).strip()
        # Two pools spin against each other, so BLAS has threads only where OpenMP has no work.
        threadpoolctl.threadpool_limits(1 if self.toolchain else threads, user_api="blas")

    def kernels(self, declarations: Iterable[Declaration]) -> Library:
        return cpu_kernels(
            declarations,
            threads=self.threads,
            vector_bytes=self.toolchain.vector_bytes if self.toolchain else 16,
            no_compiler=self.no_compiler,
        )

    def load(self, plan: Plan) -> Executable:
        self.pool.require(plan.peak_bytes)
        # A broadcast takes no memory, until a NumPy routine makes a copy of it to work on.
        for step in (each for each in plan.steps if callable(each.launch.run)):
            self.pool.require(max((place.spec.nbytes for place in step.inputs if place), default=0))
        return Executable(plan, self.pool, self.toolchain)
