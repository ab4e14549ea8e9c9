"""A client's kernel as a step of a plan: in its process on the CPU, or on the server's GPU."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import KernelFailed
from opyard_service.codegen.geometry import round_up
from opyard_service.devices.cpu.memory import mapping_of
from opyard_service.native import abi
from opyard_service.native.code import Code, build_cubin
from opyard_service.native.sandbox import ALIGNMENT, STAGE_BYTES, Sandbox, place_of
from opyard_service.native.worker import ABSENT, Crash, Outcome, Place, request_of
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call

if TYPE_CHECKING:
    from opyard_service.native.cuda_call import CudaFunction

_MAX_LAYOUTS = 8  # for each step of a plan


class Uploaded:
    """One version of a kernel. `on_crash` gets the reason, and must not wait."""

    def __init__(
        self, label: str, code: Code, sandbox: Sandbox, on_crash: Callable[[str], None]
    ) -> None:
        self.label, self.code, self.sandbox, self._on_crash = label, code, sandbox, on_crash
        self.seconds = sandbox.seconds
        self.is_retired = False
        self.functions: dict[tuple[int, str], CudaFunction] = {}

    def plan(self, site: Site) -> Launch:
        return Launch((_OnGpu if self.code.language == "cuda" else _OnCpu)(self, site))

    def on_trial(self, seconds: float) -> "Uploaded":
        """In processes of its own, which may crash or be stopped with no effect on this one. On a
        GPU there are none, so a crash counts."""
        on_crash = self._on_crash if self.code.language == "cuda" else lambda _: None
        twin = Uploaded(self.label, self.code, self.sandbox, on_crash)
        twin.seconds = seconds
        return twin

    def retire(self) -> None:
        self.is_retired = True
        self.sandbox.workers.discard(self)

    def check(self, status: int) -> None:
        if status:
            raise KernelFailed(f"The kernel {self.label} failed with the code {status}.")

    def crashed(self, how: str, call: Call) -> KernelFailed:
        self._on_crash(reason := f"On {call}, {how}.")
        return KernelFailed(f"The kernel {self.label} failed. {reason} It is now disabled.")


class _Run:
    def __init__(self, kernel: Uploaded, site: Site) -> None:
        call = site.node.call
        self._kernel, self._call, self._sandbox = kernel, call, kernel.sandbox
        self._header = abi.header(call, kernel.code.language)
        self._descriptors, self._sizes = abi.descriptors(call), kernel.code.sizes(call)


class _Layout(NamedTuple):
    """Where a call's tensors are. One that is copied has its index, and its part of the stage."""

    request: bytes
    stage: NDArray
    """It also has the scratch."""
    copied_in: list[tuple[int, NDArray]]
    copied_out: list[tuple[int, NDArray]]


class _OnCpu(_Run):
    """A large tensor lies in the shared file already. Others are copied there, and back. Calls
    that run at once each have a process and a stage of their own."""

    def __init__(self, kernel: Uploaded, site: Site) -> None:
        super().__init__(kernel, site)
        call, self._is_merged = self._call, site.is_merged
        self._layouts: dict[tuple[int, tuple[Place | None, ...]], _Layout] = {}
        """By the id of the stage, and where the tensors lie."""
        self._writes = [False] * len(call.inputs) + [True] * len(call.outputs)

    def __call__(self, *arrays: Any) -> None:
        stage, found = self._sandbox.take_stage(), tuple(map(_found, arrays, self._writes))
        layout = self._layouts.get((id(stage), found)) or self._laid_out(arrays, found, stage)
        for at, staged in layout.copied_in:
            staged[...] = arrays[at]
        try:
            outcome = self._in_worker(layout.request)
        except Crash as crash:
            self._sandbox.require_open()
            if self._is_merged:  # whose calls may each be within the limit on time
                raise
            raise self._kernel.crashed(str(crash), self._call) from None
        self._kernel.check(outcome.status)
        for at, staged in layout.copied_out:
            arrays[at][...] = staged
        self._sandbox.stages.append(stage)

    def _laid_out(
        self, arrays: Sequence[Any], found: tuple[Place | None, ...], stage: NDArray
    ) -> _Layout:
        copied = [at for at, place in enumerate(found) if place is None]
        steps = (round_up(arrays[at].nbytes, ALIGNMENT) for at in copied)
        *starts, end = itertools.accumulate(steps, initial=0)
        is_small = (needed := end + self._sizes.scratch) <= STAGE_BYTES
        stage = stage if is_small else self._sandbox.shared(needed)
        mapping = mapping_of(stage)
        assert mapping is not None
        places = [*(place or ABSENT for place in found), place_of(mapping, end, writes=True)]
        copies: tuple[list[tuple[int, NDArray]], ...] = [], []
        for at, start in zip(copied, starts, strict=True):
            places[at], array = place_of(mapping, start, writes=True), arrays[at]
            staged = stage[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            copies[self._writes[at]].append((at, staged))
        layout = _Layout(request_of(places, self._descriptors, self._sizes.launch), stage, *copies)
        if is_small:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[id(stage), found] = layout
        return layout

    def _in_worker(self, request: bytes) -> Outcome:
        kernel, sandbox = self._kernel, self._sandbox
        worker = sandbox.workers.take(kernel, self._header)
        if not (worker and worker.was_short) and sandbox.cpu.thread_pool:
            sandbox.cpu.thread_pool.rest()
        if worker is None or not worker.send(request):
            worker = sandbox.start(kernel.code, self._call)
            worker.send(request)
        outcome = worker.outcome(kernel.seconds)
        sandbox.workers.put(kernel, self._header, worker)
        if kernel.is_retired:  # since this call was planned, so the worker ends with the call
            kernel.retire()
        return outcome


def _found(array: Any, writes: bool) -> Place | None:
    """None, if a worker cannot use the array where it lies."""
    if type(array) is not np.ndarray:
        return ABSENT  # or header-only
    if array.base is None or (mapping := mapping_of(array)) is None:
        return None
    offset = array.ctypes.data - mapping.address
    return None if offset % ALIGNMENT else place_of(mapping, offset, writes=writes)


class _OnGpu(_Run):
    def __call__(self, *arrays: Any) -> None:
        import cupy

        from opyard_service.native.cuda_call import CudaFunction

        kernel, index = self._kernel, cupy.cuda.runtime.getDevice()
        gpu = next(each for each in self._sandbox.cuda.gpus if each.index == index)
        if (key := (gpu.index, self._header)) not in kernel.functions:
            cubin = build_cubin(kernel.code.source, self._header, gpu.compiler)
            kernel.functions[key] = CudaFunction(cubin)
        scratch = cupy.cuda.alloc(max(self._sizes.scratch, 1))
        addresses = [each.data.ptr if isinstance(each, cupy.ndarray) else 0 for each in arrays]
        seconds = kernel.seconds
        try:
            with gpu.watching(), self._sandbox.deadlines.running(index, kernel.label, seconds):
                status, _ = kernel.functions[key].call(
                    [*addresses, scratch.ptr],
                    len(self._call.inputs),
                    self._descriptors,
                    self._sizes.launch,
                    seconds,
                )
        except TimeoutError:
            raise kernel.crashed(f"it did not return within {seconds:g} s", self._call) from None
        except RuntimeError as error:  # CUDA's own
            raise kernel.crashed(f"it failed with {error}", self._call) from None
        kernel.check(status)
