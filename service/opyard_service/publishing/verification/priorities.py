"""Which forms are tried first, on which values, and which trial is worth timing."""

from collections.abc import Mapping, Sequence

from opyard._dtypes import kind_of
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.scenarios import Scenario
from opyard_service.publishing.verification.traits import short_axes
from opyard_service.registry.call import Call
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.rules import Map

_EVERY_FILL_UP_TO = 2**15  # elements


def is_primitive(call: Call) -> bool:
    """A built-in function of single elements, on whose smallest results other ops rely."""
    return call.op.loop_rule is not None and isinstance(call.op.loop_rule(call), Map)


def fills_for(scenario: Scenario, number: int) -> Sequence[values.Fill]:
    first, *others = values.FILLS
    if scenario.is_brief:
        return [first]
    if not number or scenario.size <= _EVERY_FILL_UP_TO:
        is_delicate = is_primitive(scenario.call) and all(
            kind_of(spec.dtype) == "f" for spec in scenario.call.given
        )
        return values.FILLS + values.DELICATE_FILLS * is_delicate
    # Rounding adds up only where the terms do not cancel.
    drifting = [values.positive] * form_of(scenario.call).is_long
    return [first, *drifting, others[number % len(others)]]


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
