"""One call that the server runs for itself, to check or to time a published kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opyard._core.dtypes import NDArray, Scalar
from opyard._core.spec import Spec
from opyard._core.wire.literals import as_literal
from opyard_service.compiler.pipeline import Target
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.loaded import Loaded, Result
from opyard_service.runtime.measuring import Search
from opyard_service.runtime.planner import Planner
from opyard_service.runtime.work import Inputs, Work, op_work


def work_of(call: Call, given: Sequence[Tensor | NDArray | Scalar | None]) -> Work:
    """An input is None where it is absent or header-only."""

    def written(at: int, spec: Spec | None) -> Any:
        if given[at] is None:
            return spec and {"dtype": spec.dtype, "shape": list(spec.shape)}
        return {"id": str(at)} if isinstance(given[at], Tensor) else given[at]

    def find(ids: Sequence[str]) -> list[Any]:
        return [given[int(id)] for id in ids]

    arguments = call.op.arrange([written(at, spec) for at, spec in enumerate(call.inputs)])
    attrs = {name: as_literal(value) for name, value in call.attrs.items()}
    return op_work(call.op.schema, arguments, attrs, Inputs(find, np.empty))


class Standalone:
    """It is planned on a snapshot of its own, so it stays out of the plan cache. It holds no data,
    and serves any inputs that are like those of its first work."""

    def __init__(
        self, planner: Planner, snapshot: Snapshot, target: Target, work: Work, context: CallContext
    ) -> None:
        self._planner, self._snapshot, self._target = planner, snapshot, target
        self._loaded = planner.load_apart(work, target, snapshot, context, {})

    def run(self, work: Work, context: CallContext, *, profile: bool = False) -> Result:
        def load(measured: Mapping[str, int]) -> Loaded:
            return self._planner.load_apart(work, self._target, self._snapshot, context, measured)

        result = Search(work, self._loaded, load, context).run(profile)
        self._loaded = result[1]
        return result
