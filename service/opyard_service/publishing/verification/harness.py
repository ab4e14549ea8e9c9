"""One call of a kernel under watch: poisoned outputs, guard bands, and inputs that must survive."""

import itertools
import time
from collections.abc import Sequence

import numpy as np

from opyard._core.dtypes import NDArray, bytes_of
from opyard_service.codegen.geometry import round_up
from opyard_service.devices.cpu.memory import mapping_of
from opyard_service.native import abi
from opyard_service.native.code import Code
from opyard_service.native.sandbox import ALIGNMENT, Sandbox, place_of
from opyard_service.native.worker import ABSENT, Crash, Worker, request_of
from opyard_service.registry.op import Call

CALL_SECONDS = 10.0

_GUARD_BYTES = 4096
# As floats, one is NaN and the other is huge. No right result is both.
_POISONS = (0xFF, 0x7B)
# Around outputs. A loop that overruns reads poison, and would often write the same poison back.
_FENCE = 0xA5


class Fault(Exception):
    """What the kernel did wrong, worded to follow "it"."""


class Refusal(Fault):
    """It returned a code other than 0, as it should for a bad index."""


class Harness:
    def __init__(self, code: Code, sandbox: Sandbox, interleaved: int | None = None) -> None:
        """`interleaved` is as for `Sandbox.start`."""
        self._code, self._sandbox, self._interleaved = code, sandbox, interleaved
        self._worker: Worker | None = None
        self._header = ""
        self._poisons = itertools.cycle(_POISONS)
        self._starting_seconds = 0.0
        self.poison = 0
        self.seconds = 0.0
        """The least that the last call took."""

    def clock(self) -> float:
        """It stands still while the kernel is built and its process starts."""
        return time.monotonic() - self._starting_seconds

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def run(self, call: Call, inputs: Sequence[NDArray | None], repeats: int = 1) -> list[NDArray]:
        specs, sizes = abi.tensors_of(call), self._code.sizes(call)
        names = [f"in[{at}]" for at in range(len(inputs))]
        names += [*(f"out[{at}]" for at in range(len(call.outputs))), "scratch"]
        lengths = [*(spec.nbytes if spec else 0 for spec in specs), sizes.scratch]
        steps = (round_up(length, ALIGNMENT) + 2 * _GUARD_BYTES for length in lengths)
        *starts, end = itertools.accumulate(steps, initial=_GUARD_BYTES)
        memory = self._sandbox.shared(end)[:end]
        memory[:] = self.poison = next(self._poisons)
        memory[starts[len(inputs)] - _GUARD_BYTES :] = _FENCE
        guards = [self.poison if at < len(inputs) else _FENCE for at in range(len(starts))]
        regions = [memory[start:][:length] for start, length in zip(starts, lengths, strict=True)]
        for region in regions[len(inputs) :]:
            region[:] = self.poison
        for region, array in zip(regions, inputs, strict=False):
            region[:] = 0 if array is None else bytes_of(array)

        mapping = mapping_of(memory)
        assert mapping is not None
        is_given = [*(each is not None for each in inputs), *[True] * (len(call.outputs) + 1)]
        places = [
            place_of(mapping, start, writes=True) if given else ABSENT
            for start, given in zip(starts, is_given, strict=True)
        ]
        try:
            seconds = min(CALL_SECONDS, self._sandbox.seconds)
            worker, request = (
                self._started(call),
                request_of(places, abi.descriptors(call), sizes.launch),
            )
            outcomes = [worker.call(request, seconds) for _ in range(repeats)]
        except Crash as crash:
            self._sandbox.require_open()
            raise Fault(str(crash).removeprefix("it ")) from None
        self.seconds = min(each.nanoseconds for each in outcomes) / 1e9
        if status := next((each.status for each in outcomes if each.status), 0):
            raise Refusal(f"failed with the code {status}")

        for name, guard, start, length, following in zip(
            names, guards, starts, lengths, [*starts[1:], end], strict=True
        ):
            if (memory[start + length : following - _GUARD_BYTES] != guard).any():
                raise Fault(f"wrote past the end of {name}, which has {length:,} bytes")
            if (memory[start - _GUARD_BYTES : start] != guard).any():
                raise Fault(f"wrote before the start of {name}")
        for name, region, array in zip(names, regions, inputs, strict=False):
            if array is not None and not np.array_equal(region, bytes_of(array)):
                raise Fault(f"changed its input {name}")
        written = zip(regions[len(inputs) :], call.outputs, strict=False)
        return [region.view(spec.dtype).reshape(spec.shape) for region, spec in written]

    def poisoned(self, output: NDArray) -> NDArray:
        """Which elements of an output of the last call hold that call's poison."""
        is_poison = bytes_of(output).reshape(output.size, output.itemsize) == self.poison
        return np.asarray(is_poison.all(axis=1)).reshape(output.shape)

    def _started(self, call: Call) -> Worker:
        header = abi.header(call, self._code.language)
        if not (self._worker and self._worker.is_alive and header == self._header):
            self.close()
            start = time.monotonic()
            self._worker = self._sandbox.start(self._code, call, self._interleaved)
            self._header = header
            self._starting_seconds += time.monotonic() - start
        return self._worker
