"""Running a graph whose shapes depend on data: finding the plan that suits what it measures."""

import functools
import secrets
from collections.abc import Callable, Mapping

import numpy as np

from opyard._core.lengths import depends_on_data
from opyard_service.compiler.variants import attempts
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import GuardFailed
from opyard_service.ir.measures import as_integers
from opyard_service.runtime.loaded import Loaded, Result
from opyard_service.runtime.work import Work


class Search:
    """A plan that fails a guard leaves no effect, so the call starts again with another."""

    def __init__(
        self,
        work: Work,
        first: Loaded,
        load: Callable[[Mapping[str, int]], Loaded],
        context: CallContext,
    ) -> None:
        """`load` gives the best plan for a call with these measures."""
        self._work, self._loaded, self._load, self._context = work, first, load, context
        self._measured: dict[str, int] = {}
        self._attempts = attempts()

    def whole_plan(self) -> Loaded:
        """One that may suit the call. If there is none yet, this runs the parts that measure."""
        while self._loaded.placed.plan.measures:
            if result := self._attempt(profile=False):
                names = self._loaded.placed.plan.measures
                self._learn(dict(zip(names, as_integers(result[0][0]), strict=True)))
        return self._loaded

    def run(self, profile: bool, prepare: Callable[[Loaded], None] = lambda _: None) -> Result:
        """`prepare` is called before each attempt, and undoes the writes of the one before."""
        while True:
            prepare(self._loaded)
            if self._loaded.placed.plan.measures:
                self.whole_plan()
            elif result := self._attempt(profile):
                break
        outputs, loaded, seconds = result
        plan = loaded.placed.plan
        if not plan.data_symbols or not depends_on_data(
            [place.spec.shape for place in plan.outputs]
        ):
            return result
        if depends_on_data(plan.bytes_out):
            sent = [each.array for each in outputs[: plan.sent]] if plan.keep else outputs
            loaded.meter.total.bytes_out += sum(each.nbytes for each in sent)
        return outputs, loaded.for_one_reply(), seconds

    def _attempt(self, profile: bool) -> Result | None:
        inputs = self._work.inputs.tensors
        if self._loaded.placed.plan.takes_seed:
            inputs = [*inputs, self._seed]
        try:
            return self._loaded.run(inputs, self._context, profile)
        except GuardFailed as failed:
            self._learn(failed.measured)
            return None

    @functools.cached_property
    def _seed(self) -> Tensor:
        """All the attempts share it, so that a length found in random numbers stays the same."""
        return Tensor(np.array(secrets.randbits(64), np.uint64))

    def _learn(self, measured: Mapping[str, int]) -> None:
        next(self._attempts)
        self._measured |= measured
        self._loaded = self._load(self._measured)
