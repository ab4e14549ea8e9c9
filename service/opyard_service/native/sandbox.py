"""The processes in which clients' kernels run, and the memory that is shared with them."""

import collections
import threading
import weakref

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import Unavailable
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cpu.memory import Mapping
from opyard_service.devices.cuda.backend import CudaBackend
from opyard_service.native import abi
from opyard_service.native.code import Code, build_cubin, build_worker
from opyard_service.native.deadlines import Deadlines
from opyard_service.native.worker import IdleWorkers, Place, Worker
from opyard_service.registry.op import Call

MAX_IDLE_WORKERS = 64
ALIGNMENT = 64
STAGE_BYTES = 2**18

_BYTES = np.dtype(np.uint8)


class Sandbox:
    def __init__(self, cpu: CpuDevice, cuda: CudaBackend, *, seconds: float) -> None:
        self.cpu, self.cuda = cpu, cuda
        self.seconds = seconds
        """How long one call of a kernel may take."""
        self.deadlines = Deadlines()
        """A supervised server replaces these by its supervisor's."""
        self.workers = IdleWorkers(MAX_IDLE_WORKERS)
        self.stages = collections.deque[NDArray](maxlen=cpu.threads)
        """Shared memory for the small tensors of one call each, which no call uses now."""
        self._started: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._starting = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        """End every kernel's process, and start no more."""
        with self._starting:
            self._is_closed = True
            for worker in list(self._started):
                worker.close()

    def require_open(self) -> None:
        """A process that `close` ended must not be taken for a kernel that crashed."""
        if self._is_closed:
            raise Unavailable("The server is shutting down.")

    @property
    def is_allowed(self) -> bool:
        return self.cpu.pool.file is not None

    def refusal(self, language: abi.Language) -> str | None:
        """Why this server cannot run such kernels, if it cannot."""
        if not self.is_allowed:
            return "The server was started without --allow-native-kernels."
        return self.cuda.absent if language == "cuda" else self.cpu.no_compiler

    def identity(self, language: abi.Language) -> str:
        """All of this machine that a kernel's behaviour depends on."""
        if language == "cuda":
            gpu = self.cuda.gpus[0]
            return f"{gpu.compiler.description} {gpu.describe()['model']}"
        assert self.cpu.toolchain is not None
        return f"{self.cpu.toolchain.identity} {self.cpu.threads}"

    def start(self, code: Code, call: Call, interleaved: int | None = None) -> Worker:
        """A new process for this kernel, built for the call's dtypes. With `interleaved`, it has
        that many threads, which take turns in its first call."""
        worker = self._new_worker(code, call, interleaved)
        with self._starting:
            self._started.add(worker)
            if self._is_closed:
                worker.close()
        self.require_open()
        return worker

    def _new_worker(self, code: Code, call: Call, interleaved: int | None) -> Worker:
        header = abi.header(call, code.language)
        toolchain, file = self.cpu.toolchain, self.cpu.pool.file
        assert file is not None
        if code.language == "cuda":
            gpu = self.cuda.gpus[0]
            cubin = build_cubin(code.source, header, gpu.compiler)
            return Worker.on_gpu(cubin, file, gpu.index, len(call.inputs), len(call.outputs))
        assert toolchain is not None
        executable = build_worker(code.source, header, toolchain, interleaves=bool(interleaved))
        threads, queue = interleaved or self.cpu.threads, self.cpu.queue
        return Worker.on_cpu(executable, file, threads, lambda: queue.running)

    def shared(self, nbytes: int) -> NDArray:
        """Bytes that a worker can map."""
        return self.cpu.pool.empty((max(nbytes, STAGE_BYTES),), _BYTES)

    def take_stage(self) -> NDArray:
        """For one call, which appends it to `stages` if it ends well."""
        try:
            return self.stages.pop()
        except IndexError:
            return self.shared(STAGE_BYTES)


def place_of(mapping: Mapping, offset: int, *, writes: bool) -> Place:
    return mapping.file_offset, len(mapping), offset, writes
