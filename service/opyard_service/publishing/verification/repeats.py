"""Trying a kernel on drawn values at the shapes of real calls."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np

from opyard_service.native.code import Code
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.checks import Checks, NoReference, Unaffordable
from opyard_service.publishing.verification.failures import Failure
from opyard_service.publishing.verification.harness import Harness
from opyard_service.publishing.verification.ledger import Ledger
from opyard_service.publishing.verification.scenarios import MOST_ELEMENTS, Scenario
from opyard_service.registry.call_classes import size_of
from opyard_service.registry.conditions import Condition
from opyard_service.registry.op import Call, Op, sample
from opyard_service.runtime.engine import Engine

EVERY_FILL = (values.ORDINARY, *values.ROWS, *values.EXTREMES)


def first_failure(
    op: Op,
    code: Code,
    when: Condition,
    calls: Iterable[Call],
    fills: Sequence[values.Fill],
    engine: Engine,
    sandbox: Sandbox,
) -> Failure | None:
    """The drift of a long sum is none, as in verification."""
    with contextlib.closing(Harness(code, sandbox)) as harness:
        check = Checks(op, False, engine, harness, Ledger())
        for call in (each for each in calls if size_of(each) <= MOST_ELEMENTS):
            scenario = Scenario(call, _fixed_by(when, call), sample(), {})
            try:
                for fill in fills:
                    check.results(scenario, fill)
            except (NoReference, Unaffordable):
                continue
            except Failure as failure:
                if not failure.is_drift:
                    return failure
    return None


def _fixed_by(when: Condition, call: Call) -> list[np.ndarray | None]:
    """Of a caller's values, only the constants that the condition asks about."""
    names = [each.name for each in call.op.schema.inputs]
    return [
        np.full(spec.shape, value, spec.dtype)
        if spec and value is not None and at < len(names) and f"{names[at]}.value" in when.names
        else None
        for at, (spec, value) in enumerate(zip(call.inputs, call.scalars, strict=True))
    ]
