"""Calls that write to resident arrays: in turn, all or nothing, and once however often sent."""

from collections.abc import Callable, Sequence

from opyard._errors import InvalidValue, Unavailable
from opyard_service.devices.queue import Waiter
from opyard_service.runtime.loaded import Result
from opyard_service.runtime.replays import Replays
from opyard_service.runtime.residents import Residents
from opyard_service.runtime.work import Work

_REPLAYED_BYTES = 2**15  # of results, which weigh as much as one remembered answer


class Writes:
    def __init__(self, residents: Residents, replays: Replays) -> None:
        self._residents = residents
        self._replays = replays

    def make(
        self, work: Work, positions: Sequence[int], run: Callable[[], Result], waiter: Waiter
    ) -> Result:
        """`run` is called in turn. Its last outputs replace the inputs at `positions`."""
        ids = [work.inputs.ids.get(at, ".") for at in positions]
        if any("." in id for id in ids):
            raise InvalidValue("Only a resident array with no name can be written to.")
        if len(set(ids)) < len(ids):
            raise InvalidValue("The call writes to one array by way of two inputs.")

        def write() -> Result:
            with self._residents.writing(ids, waiter):
                outputs, loaded, seconds = run()
                if waiter.has_left():
                    raise Unavailable("The caller left before its writes could be made.")
                self._residents.swap(dict(zip(ids, outputs[-len(ids) :], strict=True)))
            return outputs[: -len(ids)], loaded, seconds

        result: Result = (
            self._replays.once(work.request, write, _weight) if work.request else write()
        )
        return result


def _weight(result: Result) -> int:
    return sum(int(each.nbytes) for each in result[0]) // _REPLAYED_BYTES
