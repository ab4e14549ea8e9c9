"""Running a graph whose shapes depend on data: each segment is planned once the last has run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard_service.devices.queue.call_context import CallContext
from opyard_service.runtime.loaded import Loaded, Result
from opyard_service.runtime.work import Work


class LastSegment(NamedTuple):
    work: Work
    loaded: Loaded
    earlier: Sequence[Result]
    """Without their outputs."""

    def run(self, context: CallContext, profile: bool) -> Result:
        """The result tells of the steps of every segment."""
        result = self.loaded.run(self.work.inputs.tensors, context, profile)
        if not self.earlier:
            return result
        runs, placed = [*self.earlier, result], self.loaded.placed
        plan = placed.plan.after([loaded.placed.plan for _, loaded, _ in self.earlier])
        whole = replace(self.loaded, placed=placed._replace(plan=plan))
        seconds = [each for _, _, timed in runs for each in timed or ()]
        return result[0], whole, seconds if profile else None


def last_segment(
    work: Work, loaded: Loaded, load: Callable[[Work], Loaded], context: CallContext, profile: bool
) -> LastSegment:
    """Run every segment but the last, from the first, which is `loaded`. None of those writes."""
    earlier: list[Result] = []
    while loaded.placed.plan.measures:
        (measure, *carried), _, seconds = loaded.run(work.inputs.tensors, context, profile)
        earlier.append(((), loaded, seconds))
        length = int(loaded.device.download(measure) if carried else measure)
        work = replace(
            work,
            key=(work.key, loaded.device.name, length),
            inputs=work.inputs.extended(carried),
            lengths=(*work.lengths, length),
            device=loaded.device.name,
        )
        loaded = load(work)
    return LastSegment(work, loaded, earlier)
