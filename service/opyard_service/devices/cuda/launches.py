"""Consecutive kernel launches and cuBLAS calls, which are replayed as a CUDA graph."""

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cupy
from cupy.cuda import runtime

from opyard._core.cache import Cache
from opyard_service.compiler.plan import Plan, Step
from opyard_service.devices.cuda.gpu import Gpu
from opyard_service.devices.cuda.memory import Module
from opyard_service.devices.cuda.releases import RELEASES
from opyard_service.devices.meters import FAILURES, RUNS, SECONDS
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import Seconds, Slots
from opyard_service.registry.launch import Grid, Queued

Addresses = tuple[int, ...]

_MOST_GRAPHS = 8
_STEPS_PER_PAUSE = 4
_SEEN = object()
# Each keeps a large GPU busy for about 0.1 ms, which is what an early reply costs in wake-ups.
_LONG_BYTES = 2**28
_LONG_PRODUCTS = 2**32
_LAUNCH_LENGTH = 0.02


def length_of(step: Step) -> float:
    """An estimate, in tenths of a millisecond on a large GPU."""
    call, moved = step.node.call, (*step.node.reads, *step.node.outputs)
    products = call.out.size * call[0].shape[-1] if call.op.name == "matmul" else 0
    return max(sum(value.spec.nbytes for value in moved) / _LONG_BYTES, products / _LONG_PRODUCTS)


class Launches:
    """A graph holds addresses, and no memory. A pool gives a repeated call the same addresses, so
    the second call that has them records a graph, and any later one launches it."""

    def __init__(
        self, plan: Plan, bound: Mapping[int, Step], gpu: Gpu, modules: Mapping[str, Module]
    ) -> None:
        """`bound` has its steps, by their positions in the plan."""
        self._gpu, self._indices, self._modules = gpu, list(bound), modules
        steps = list(bound.values())
        self._meters = [gpu.meters.of_step(step) for step in steps]
        self._shares = _shares(self._meters, [length_of(step) + _LAUNCH_LENGTH for step in steps])
        places = (place for step in steps for place in (*step.inputs, *step.outputs, step.scratch))
        self._slots = {slot: at for at, slot in enumerate({p.slot for p in places if p})}
        # As on the CPU, the first step that fails is reported, with its highest fault.
        self._faults = [
            (at, fault) for at, step in enumerate(steps) for fault in step.launch.faults
        ]
        words = itertools.accumulate((len(step.launch.faults) for step in steps), initial=0)
        self._enqueuers = list(map(self._enqueuer, steps, words))
        self._graphs: Cache[Addresses, Any] = Cache(_MOST_GRAPHS)
        # A copy to or from pageable memory cannot be recorded.
        self._replays = plan.host_slots.isdisjoint(self._slots)

    def run(self, slots: Slots, seconds: Seconds, _: CallContext) -> None:
        gpu, addresses = self._gpu, tuple([slots[slot].address for slot in self._slots])
        ctypes.memset(gpu.status, 0, 4 * len(self._faults))
        start = time.perf_counter()
        try:
            if seconds is not None:
                self._profile(addresses, seconds)
            elif self._replays and (graph := self._graph(addresses)):
                graph.launch(gpu.stream)
                gpu.graph_launches += 1
            else:
                self._enqueue(addresses)
        finally:
            gpu.stream.synchronize()
        took = time.perf_counter() - start
        for meter, runs, share in self._shares:
            meter[RUNS] += runs
            meter[SECONDS] += took * share
        if failed := list(itertools.compress(self._faults, gpu.status[: len(self._faults)])):
            self._meters[failed[0][0]][FAILURES] += 1
            raise [fault for at, fault in failed if at == failed[0][0]][-1].raised()

    def _enqueue(self, addresses: Addresses) -> None:
        for enqueue in self._enqueuers:
            enqueue(addresses)

    def _graph(self, addresses: Addresses) -> Any:
        graph = self._graphs.get(addresses)
        if graph is None:
            self._graphs.put(addresses, _SEEN)
        elif graph is _SEEN:
            graph = self._graphs.put(addresses, self._recorded(addresses))
        return graph

    def _recorded(self, addresses: Addresses) -> Any:
        """None, if CUDA gave the recording up. The same launches then run one by one."""
        stream = self._gpu.stream
        with RELEASES.postponed(), contextlib.suppress(Exception):
            stream.begin_capture(runtime.streamCaptureModeRelaxed)
            try:
                self._enqueue(addresses)
            finally:
                graph = stream.end_capture()
            return graph
        return None

    def _profile(self, addresses: Addresses, seconds: list[float]) -> None:
        stream = self._gpu.stream
        events = [cupy.cuda.Event() for _ in range(len(self._enqueuers) + 1)]
        # An idle GPU would count the time that the CPU takes to launch each step.
        for _ in range(0, len(events), _STEPS_PER_PAUSE):
            self._gpu.pause()
        stream.record(events[0])
        for enqueue, event in zip(self._enqueuers, events[1:], strict=True):
            enqueue(addresses)
            stream.record(event)
        stream.synchronize()
        for index, (start, end) in zip(self._indices, itertools.pairwise(events), strict=True):
            seconds[index] += cupy.cuda.get_elapsed_time(start, end) / 1000

    def _enqueuer(self, step: Step, first_word: int) -> Callable[[Addresses], None]:
        gpu, run = self._gpu, step.launch.run
        places = (*step.inputs, *step.outputs, step.scratch)
        pointers = [place and (self._slots[place.slot], place.offset) for place in places]

        def located(addresses: Addresses) -> list[int]:
            return [addresses[each[0]] + each[1] if each else 0 for each in pointers]

        if isinstance(run, Queued):
            return lambda addresses: run.enqueue(gpu, located(addresses))
        assert isinstance(run, Grid)
        module, shape = self._modules[run.source], (run.blocks, run.threads, gpu.stream.ptr)
        status = ctypes.addressof(gpu.status) + 4 * first_word

        def launch(addresses: Addresses) -> None:
            for params in run.params:
                module.launch(*shape, [*located(addresses), status, *params])

        return launch


def _shares(meters: Sequence[Any], lengths: Sequence[float]) -> list[tuple[Any, int, float]]:
    """Each meter once, with its steps and its share of their time, which is measured as a whole."""
    shares: dict[int, tuple[Any, int, float]] = {}
    total = sum(lengths)
    for meter, length in zip(meters, lengths, strict=True):
        _, runs, share = shares.get(id(meter), (meter, 0, 0.0))
        shares[id(meter)] = (meter, runs + 1, share + length / total)
    return list(shares.values())
