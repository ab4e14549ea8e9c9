"""Which forms are tried first, on which values, and which trial is worth timing."""

from collections.abc import Mapping, Sequence

from opyard._core.dtypes import kind_of
from opyard_service.ir.rules import Map
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.scenarios import Depth, Scenario
from opyard_service.publishing.verification.ties import scaled_ties
from opyard_service.publishing.verification.traits import short_axes
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot

_EVERY_FILL_UP_TO = 2**15  # elements


def is_primitive(call: Call) -> bool:
    """A built-in function of single elements, on whose smallest results other ops rely."""
    return call.op.loop_rule is not None and isinstance(call.op.loop_rule(call), Map)


def fills_for(snapshot: Snapshot, scenario: Scenario, number: int) -> Sequence[values.Fill]:
    """`number` is the scenario's place among those of its form."""
    call = scenario.call
    if scenario.depth is Depth.BRIEF:
        return [values.ORDINARY]
    rows = [*values.ROWS, *scaled_ties(snapshot, scenario)]
    if scenario.depth is Depth.ROWS:
        return [values.ORDINARY, *rows]
    if not number or scenario.size <= _EVERY_FILL_UP_TO:
        is_delicate = is_primitive(call) and all(kind_of(x.dtype) == "f" for x in call.given)
        return [values.ORDINARY, *values.EXTREMES, *[values.TINY] * is_delicate, *rows]
    # Rounding adds up only where the terms do not cancel.
    drifting = [values.POSITIVE] * form_of(call).is_long
    in_turn = (each[number % len(each)] for each in (values.EXTREMES, rows))
    return [values.ORDINARY, *drifting, *in_turn]


def plainness(form: Form) -> tuple[bool, ...]:
    """The forms that an author thought of come first, so that an error is about one of those."""
    return form.stretches, form.broadcasts, form.has_loops, "float32" not in form.dtypes


def has_plainer(form: Form, by_form: Mapping[Form, Sequence[Scenario]]) -> bool:
    """Whether the condition admits calls that broadcast less, other than by having less in them."""

    def fewest(each: Form) -> int:
        return min(short_axes(scenario.call) for scenario in by_form[each])

    return any(
        (other.stretches, other.broadcasts) < (form.stretches, form.broadcasts)
        and fewest(other) <= fewest(form)
        for other in by_form
        if other.dtypes == form.dtypes
    )


def weight(call: Call) -> tuple[int, ...]:
    """Of a call as a benchmark. Very short rows, and very few, are not typical of large work."""
    sizes, form = [spec.size for spec in (*call.given, *call.outputs)], form_of(call)
    is_broad = all(min(spec.shape[-2:], default=1) >= 32 for spec in call.given[:1])
    return (
        all(sizes),
        not (form.broadcasts or form.stretches),
        "float32" in form.dtypes,
        sum(sizes) * (1 + 7 * is_broad),
    )
