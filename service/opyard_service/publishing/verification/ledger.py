"""What verification has found so far: the trials that passed, and the forms that are withheld."""

from collections.abc import Hashable, Sequence

from opyard_service.publishing.verification.failures import Trial
from opyard_service.publishing.verification.priorities import (
    weight,
)
from opyard_service.publishing.verification.traits import is_filled
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.op import Call

_MOST_VALUES_NAMED = 8


class Ledger:
    def __init__(self) -> None:
        self.passed: dict[Form, list[tuple[Call, float]]] = {}
        """Each call with its error, by its short form."""
        self.largest: Trial | None = None
        self.withheld: set[Form] = set()
        self._notes: dict[Hashable, dict[Form, str]] = {}

    @property
    def calls(self) -> list[Call]:
        return [call for group in self.passed.values() for call, _ in group]

    @property
    def max_error(self) -> float:
        return max(error for group in self.passed.values() for _, error in group)

    @property
    def notes(self) -> list[str]:
        return [
            first + f" The same goes for {len(others)} other sets of dtypes." * bool(others)
            for first, *others in map(dict.values, self._notes.values())
        ]

    def record(self, trial: Trial, error: float, *, is_typical: bool) -> None:
        call = trial.call
        self.passed.setdefault(form_of(call).short, []).append((call, error))
        if not self.largest or (is_typical and weight(call) > weight(self.largest.call)):
            self.largest = trial

    def decline(self, form: Form, why: str) -> None:
        self.withheld.add(form)
        self._note("declined", form, f"It will not be given {form}, since it {why}")

    def leave_untried(self, call: Call, why: str) -> None:
        why, form = f"was not tried on {call}. {why}", form_of(call)
        if form.is_long:
            self.decline(form, why)
        else:
            self._note("untried", form, f"It {why}")

    def give_up(self, rest: Sequence[Call], form: Form) -> None:
        """The trials of a form became too slow, and `rest` are left."""
        why = "Smaller trials were already slow."
        if rest:
            self._note("untried", form, f"It was not tried on {rest[0]} or larger. {why}")
        tried = (call for call, _ in self.passed.get(form, ()) if is_filled(call))
        long = [call for call in rest if form_of(call).is_long]
        if long and not any(form_of(call).is_long for call in tried):
            self.leave_untried(long[0], why)

    def _note(self, kind: str, form: Form, note: str) -> None:
        """Forms that differ only in their dtypes share a note."""
        self._notes.setdefault((kind, form[1:]), {}).setdefault(form, note)


def literals_note(left_out: int) -> str:
    return (
        f"{left_out:,} of the integers in its text were not tried as widths. Those that it "
        "compares something with were taken first."
    )


def unjudged_note(judged: Sequence[Call], unjudged: Sequence[Call], *, has_references: bool) -> str:
    covered, tried = (
        {f"{name}={value!r}" for call in calls for name, value in call.attrs.items()}
        for calls in (judged, unjudged)
    )
    missed = sorted(tried - covered)
    named = missed[:_MOST_VALUES_NAMED] + ["..."] * (len(missed) > _MOST_VALUES_NAMED)
    return (
        "Its values were checked only on the cases"
        + ", and on calls that a reference takes" * has_references
        + ". Other calls were checked only for crashes, stray writes and unwritten outputs."
        + f" No case covers other attribute values, such as {', '.join(named)}." * bool(named)
    )
