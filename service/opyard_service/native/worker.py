"""A process that runs one build of a kernel, on memory that it shares with the server.

A request is 64-bit integers: its own length in bytes, a CUDA launch's seven sizes, and a `Place`
for each tensor and for the scratch. The ABI's descriptors follow. A reply is the kernel's result
and the nanoseconds that it took. The worker sends one reply unasked, once it is ready. Any
longer reply is the text of an error that ends the worker.
"""

import array
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import BinaryIO, NamedTuple, TypeAlias

from opyard._core.errors import KernelFailed
from opyard_service.devices.compiling.environment import without_secrets

Place: TypeAlias = tuple[int, int, int, bool]
"""A block's offset in the shared file and its size, an offset in it, and whether it is written."""

ABSENT: Place = (0, 0, 0, False)
HEAD = struct.Struct("<8q")
REPLY = struct.Struct("<2q")

_SPIN_COUNT = "3000"  # by default idle threads spin for milliseconds, on cores a reply needs
_LONGEST_REPLY = 1024
_START_SECONDS = 120
_AWAKE_SECONDS = 300e-6
_SHORT_NANOSECONDS = 150_000
_SIGNALS = {each.value: each.name for each in signal.Signals}
_LOOK_TIMEVAL = struct.pack("ll", 0, 50_000)
_PRIVATE_BYTES = 2**31  # for a C kernel's own heap and stacks


class Crash(KernelFailed):
    """The kernel took its process down, or did not return."""


class Outcome(NamedTuple):
    status: int
    nanoseconds: int


def request_of(places: Iterable[Place], descriptors: bytes, launch: Sequence[int]) -> bytes:
    body = array.array("q", [number for place in places for number in place]).tobytes()
    return HEAD.pack(HEAD.size + len(body) + len(descriptors), *launch) + body + descriptors


class Worker:
    @classmethod
    def on_cpu(
        cls, executable: bytes, memory: int, threads: int, sharers: Callable[[], int]
    ) -> "Worker":
        """`memory` is the descriptor of the shared file. `sharers` counts the calls that now share
        the cores."""
        environment = {key: value for key, value in os.environ.items() if key == "LD_LIBRARY_PATH"}
        environment |= {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": _SPIN_COUNT}
        return cls([], executable, memory, [_PRIVATE_BYTES], environment, sharers)

    @classmethod
    def on_gpu(cls, cubin: bytes, memory: int, gpu: int, inputs: int, outputs: int) -> "Worker":
        interpreter = [sys.executable, "-P", "-m", f"{__package__}.cuda_host"]
        return cls(interpreter, cubin, memory, [gpu, inputs, outputs], without_secrets())

    def __init__(
        self,
        interpreter: list[str],
        binary: bytes,
        memory: int,
        numbers: list[int],
        environment: dict[str, str],
        sharers: Callable[[], int] = lambda: 1,
    ) -> None:
        self._sharers = sharers
        self._socket, theirs = socket.socketpair()
        try:
            with theirs, _as_file(binary) as code:
                arguments = map(str, (theirs.fileno(), memory, *numbers))
                self._process = subprocess.Popen(
                    [*interpreter, f"/proc/self/fd/{code.fileno()}", *arguments],
                    pass_fds=(code.fileno(), theirs.fileno(), memory),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise KernelFailed(f"A kernel's process did not start: {error}") from None
        self.close = weakref.finalize(self, _end, self._process, self._socket)
        self._poll, self.was_short = select.poll(), False
        self._poll.register(self._socket, select.POLLIN)
        # Python's own timeout would cost a poll before each send and each receive.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _LOOK_TIMEVAL)
        self._reply(_START_SECONDS)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, request: bytes, seconds: float) -> Outcome:
        """For one thread at a time."""
        self.send(request)
        return self.outcome(seconds)

    def send(self, request: bytes) -> bool:
        """Gives False if the process has ended since its last call."""
        try:
            self._socket.sendall(request)
        except OSError:
            return False
        return True

    def outcome(self, seconds: float) -> Outcome:
        # A core that goes idle takes longer to wake than a short kernel takes to run.
        if self.was_short:
            end = time.perf_counter() + _AWAKE_SECONDS
            os.sched_yield()
            while not self._poll.poll(0) and time.perf_counter() < end:
                os.sched_yield()
        outcome = self._reply(seconds)
        self.was_short = outcome.nanoseconds < _SHORT_NANOSECONDS
        return outcome

    def _receive(self, seconds: float) -> bytes:
        """A kernel that shares the cores with other calls is charged only its share of the time,
        so that load does not make it seem to hang."""
        left = seconds
        while left > 0:
            start = time.monotonic()
            try:
                return self._socket.recv(_LONGEST_REPLY)
            except BlockingIOError:
                left -= (time.monotonic() - start) / max(self._sharers(), 1)
            except OSError:  # it has ended, or the server has closed it
                return b""
        self.close()
        raise Crash(f"it did not return within {seconds:g} s")

    def _reply(self, seconds: float) -> Outcome:
        reply = self._receive(seconds)
        if len(reply) == REPLY.size:
            return Outcome._make(REPLY.unpack(reply))
        self.close()
        status = self._process.returncode
        if reply:
            raise Crash(f"it failed with {reply.decode(errors='replace').strip()}")
        if status < 0:
            raise Crash(
                f"it crashed ({signal.strsignal(-status)}, {_SIGNALS.get(-status, -status)})"
            )
        raise Crash(f"it ended its process, with the status {status}")


class IdleWorkers:
    """Those that no call uses now. Past `capacity`, the one that has been idle longest ends."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._idle: list[tuple[Hashable, str, Worker]] = []
        """Each with its kernel and the header that it was built with. The latest is first."""
        self._lock = threading.Lock()

    def take(self, kernel: Hashable, header: str) -> Worker | None:
        with self._lock:
            for at, (its_kernel, its_header, _) in enumerate(self._idle):
                if its_kernel is kernel and its_header == header:
                    return self._idle.pop(at)[2]
        return None

    def put(self, kernel: Hashable, header: str, worker: Worker) -> None:
        with self._lock:
            self._idle.insert(0, (kernel, header, worker))
            del self._idle[self._capacity :]

    def discard(self, kernel: Hashable) -> None:
        with self._lock:
            self._idle = [each for each in self._idle if each[0] is not kernel]


def _as_file(binary: bytes) -> BinaryIO:
    """In memory, since the data folder may not allow execution, and not open for writing."""
    with open(os.memfd_create("opyard-kernel"), "wb") as file:
        file.write(binary)
        return open(f"/proc/self/fd/{file.fileno()}", "rb")


def _end(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    connection.close()
