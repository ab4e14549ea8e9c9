"""Calls that write to resident arrays: in turn, all or nothing, and once however often sent."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from opyard._core.errors import InvalidValue, Unavailable
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext
from opyard_service.devices.queue.fairness import Admission
from opyard_service.runtime.idempotency import IdempotencyCache
from opyard_service.runtime.in_place import InPlace
from opyard_service.runtime.loaded import Result
from opyard_service.runtime.residents import Residents
from opyard_service.runtime.work import Work

_REPLAYED_BYTES = 2**15  # of results, which weigh as much as one remembered answer


class Writes:
    def __init__(self, residents: Residents, idempotency: IdempotencyCache) -> None:
        self._residents = residents
        self._idempotency = idempotency
        self._writers: dict[threading.Lock, set[str]] = {}
        """The ids that each call writes to, or waits to, under a lock that it holds meanwhile."""
        self._arriving = threading.Lock()

    def make(
        self,
        work: Work,
        positions: Sequence[int],
        run: Callable[[InPlace], Result],
        copy: Callable[[Tensor], Tensor],
        context: CallContext,
        admission: Admission,
    ) -> Result:
        """`run` is called in turn. Its last outputs replace the inputs at `positions`. `copy` is
        for an input that it would update in place, while something else reads that."""
        ids = [work.inputs.ids.get(at, ".") for at in positions]
        if "." in "".join(ids):
            raise InvalidValue("Only a resident array with no name can be written to.")
        if len(set(ids)) < len(ids):
            raise InvalidValue("The call writes to one array by way of two inputs.")

        def write() -> Result:
            with self.turn(ids, context, admission):
                in_place = InPlace(self._residents, work.inputs, context, copy)
                try:
                    outputs, loaded, seconds = run(in_place)
                    if context.has_left():
                        raise Unavailable("The caller left before its writes could be made.")
                    results, values = outputs[: -len(ids)], outputs[-len(ids) :]
                    kept = [each for each in results if isinstance(each, Tensor)]
                    self._residents.swap(dict(zip(ids, values, strict=True)), kept)
                    in_place.commit()
                finally:
                    in_place.end()
            return results, loaded, seconds

        result: Result = (
            self._idempotency.once(work.request, write, _weight, context)
            if work.request
            else write()
        )
        return result

    @contextlib.contextmanager
    def turn(
        self, ids: Sequence[str], context: CallContext, admission: Admission
    ) -> Iterator[None]:
        """Calls that write to the same tensor go in the order of their arrival. One that must
        wait for another takes a place in `admission`."""
        with (place := threading.Lock()):
            with self._arriving:
                ahead = [at for at, theirs in self._writers.items() if not theirs.isdisjoint(ids)]
                self._writers[place] = set(ids)
            try:
                if ahead:
                    with admission.of(context):
                        _wait_for(ahead, context)
                yield
            finally:
                with self._arriving:
                    del self._writers[place]


def _wait_for(locks: Sequence[threading.Lock], context: CallContext) -> None:
    for lock in locks:
        while not lock.acquire(timeout=LOOK_SECONDS):
            context.check()
        lock.release()
        context.check()


def _weight(result: Result) -> int:
    return sum(int(each.nbytes) for each in result[0]) // _REPLAYED_BYTES
