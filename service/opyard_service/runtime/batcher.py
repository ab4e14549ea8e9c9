"""Calls that wait for a device with the same plan run as one, and are cut apart again."""

import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import Error, KernelFailed
from opyard._core.wire.frames import Allocator
from opyard_service.compiler.transforms.axes.passages import Cut
from opyard_service.compiler.transforms.merging import Batching
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext
from opyard_service.devices.queue.device_queue import NoRoom
from opyard_service.runtime.loaded import Loaded, Result


@dataclass(eq=False)
class _Ticket:
    inputs: list[Tensor]
    context: CallContext
    profile: bool
    calls: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)
    """It is called once it heads its line, or once the run that took it is over."""
    position: int | None = None
    """In the run that took it."""
    merged: Result | None = None
    """Of that run, unless it failed."""
    arrival: float = field(default_factory=time.monotonic)

    def count_wait(self) -> None:
        self.context.count_wait(self.arrival)

    def wait(self) -> None:
        while True:
            try:
                return self.calls.get(timeout=LOOK_SECONDS)
            except queue.Empty:
                if self.position is None:
                    self.context.check()


class _Line(NamedTuple):
    """Calls that could merge, in the order of their arrival."""

    name: Hashable
    loaded: Loaded
    batching: Batching
    tickets: list[_Ticket]


class Batcher:
    """The head of each line waits for a turn, and then takes along those behind it.
    Nobody waits for a line to grow."""

    def __init__(self, allocate: Allocator, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called once a merged run whose kernel failed has left its device."""
        self._allocate, self._on_failure = allocate, on_failure
        self._lines: dict[Hashable, _Line] = {}
        self._lock = threading.Lock()

    def run(
        self, loaded: Loaded, inputs: list[Tensor], context: CallContext, profile: bool
    ) -> Result:
        """For a call that would have to wait for its device."""
        batching = loaded.batching or loaded.mergings.batching(loaded.binder.values)
        loaded.batching = batching
        if not batching.sizes:
            return loaded.run(inputs, context, profile)
        shared = [x if (x := inputs[at]).storage else x.array.tobytes() for at in batching.shared]
        name = frozenset([(loaded, *shared)])  # which remembers its hash
        ticket = _Ticket(inputs, context, profile)
        line = self._join(_Line(name, loaded, batching, []), ticket)
        try:
            if result := self._wait(line, ticket):
                return result
            # After a merged run that failed, each call runs alone, so only the one at fault fails.
            context.check()
            return loaded.run(inputs, context, profile)
        finally:
            loaded.device.queue.admission.leave(context)

    def _join(self, empty: _Line, ticket: _Ticket) -> _Line:
        """A call that makes its line long enough for a new size first plans for that size, in time
        that it would spend waiting."""
        while True:
            with self._lock:
                line = self._lines.get(empty.name, empty)
                size = next(iter(_sizes(line, len(line.tickets) + 1)), 0)
                if not size or size in line.loaded.merged:
                    line.loaded.device.queue.admission.enter(ticket.context)
                    line.tickets.append(ticket)
                    self._close_up(line)
                    return line
                line.loaded.merged[size] = None
            line.loaded.merged[size] = _merged(line, size)

    def _wait(self, line: _Line, ticket: _Ticket) -> Result | None:
        try:
            ticket.wait()
            if ticket.position is None:
                ticket.count_wait()
                if own := self._lead(line, ticket):
                    return own
        finally:
            if ticket.position is None:
                with self._lock:
                    if ticket in line.tickets:
                        line.tickets.remove(ticket)
                        self._close_up(line)
        return self._share(line, ticket)

    def _lead(self, line: _Line, head: _Ticket) -> Result | None:
        """Gives a result if the head ran alone."""
        batch = [head]
        try:
            with line.loaded.device.queue.turn(head.context):
                loaded, batch = self._take(line)
                if len(batch) == 1:
                    return loaded.run(head.inputs, head.context, head.profile)
                profile = any(ticket.profile for ticket in batch)
                merged = loaded.run(self._stacked(line, batch), _all_of(batch), profile)
            for ticket in batch:
                ticket.merged = merged
        except (Error, MemoryError) as error:
            if len(batch) == 1 and not isinstance(error, NoRoom):
                raise
            if isinstance(error, KernelFailed):
                self._on_failure()
        finally:
            for ticket in batch:
                ticket.calls.put(None)
        return None

    def _take(self, line: _Line) -> tuple[Loaded, list[_Ticket]]:
        """The largest plan that is ready and that the line fills, and the calls for it."""
        with self._lock:
            # Those that have left, or are late, stay behind and find that out themselves. Asking
            # looks at a caller's connection, which is idle only while the lock keeps it in line.
            head, *behind = line.tickets
            ready = [head, *(ticket for ticket in behind if not ticket.context.has_given_up())]
            plans = map(line.loaded.merged.get, _sizes(line, len(ready)))
            loaded = next(filter(None, plans), line.loaded)
            batch = ready[: loaded.batch_size]
            for position, ticket in enumerate(batch):
                ticket.position = position
                line.tickets.remove(ticket)
                if position:
                    ticket.count_wait()
            self._close_up(line)
        return loaded, batch

    def _close_up(self, line: _Line) -> None:
        if line.tickets:
            self._lines[line.name] = line
            line.tickets[0].calls.put(None)
        else:
            del self._lines[line.name]

    def _stacked(self, line: _Line, batch: Sequence[_Ticket]) -> list[Tensor]:
        inputs = list(batch[0].inputs)
        for at in line.batching.stacked:
            parts = [ticket.inputs[at].array for ticket in batch]
            rows, *rest = parts[0].shape
            joined = self._allocate((len(parts) * rows, *rest), parts[0].dtype)
            inputs[at] = Tensor(np.concatenate(parts, out=joined))
        return inputs

    def _share(self, line: _Line, ticket: _Ticket) -> Result | None:
        """A call's own part of each merged result. One that is kept gets memory of its own."""
        if ticket.merged is None or ticket.position is None:
            return None
        outputs, merged, seconds = ticket.merged
        parts: list[Any] = [
            _part(array, cut, ticket.position, merged.batch_size) if isinstance(cut, Cut) else array
            for array, cut in zip(outputs, line.batching.cuts, strict=True)
        ]
        if line.loaded.placed.plan.keep:
            parts = [merged.device.upload(self._copy(part)) for part in parts]
        return parts, merged, seconds if ticket.profile else None

    def _copy(self, array: NDArray) -> NDArray:
        copy: NDArray = self._allocate(array.shape, array.dtype)
        copy[...] = array
        return copy


def _all_of(batch: Sequence[_Ticket]) -> CallContext:
    """A merged run stops only once none of its calls is wanted."""
    head = batch[0].context
    return CallContext(
        has_left=lambda: all(ticket.context.has_given_up() for ticket in batch),
        owner=head.owner,
        client=head.client,
        has_turn=True,
        turn=head.turn,
        next_look=head.next_look,
    )


def _merged(line: _Line, size: int) -> Loaded | None:
    loaded = line.loaded
    if (merged := loaded.mergings.merged(loaded.binder.values, line.batching, size)) is None:
        return None
    try:
        executable = merged.prepared.bind(loaded.binder.extended({}), CallContext())
    except (Error, MemoryError):  # such as a limit on memory, which a lone call is within
        return None
    placed = loaded.placed._replace(plan=merged.plan)
    return replace(loaded, placed=placed, executable=executable, batch_size=size, merged={})


def _sizes(line: _Line, count: int) -> list[int]:
    """Those that so many calls would fill, the largest first."""
    return [size for size in line.batching.sizes[::-1] if size <= count]


def _part(array: NDArray, cut: Cut, position: int, count: int) -> NDArray:
    before, (length, *after) = array.shape[: cut.axis], array.shape[cut.axis :]
    calls = array.reshape(*before, cut.turns, count, length // (cut.turns * count), *after)
    own = np.moveaxis(calls, cut.axis + 1, 0)[position]
    return np.ascontiguousarray(own).reshape(*before, length // count, *after)
