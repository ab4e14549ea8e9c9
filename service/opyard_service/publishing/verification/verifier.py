"""Trying a kernel on everything that its condition admits."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from opyard._core.errors import (
    Rejected,
)
from opyard_service.native import abi
from opyard_service.native.code import Code
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.cases import Case, variations
from opyard_service.publishing.verification.checks import Checks, NoReference, Unaffordable
from opyard_service.publishing.verification.failures import Failure, Trial
from opyard_service.publishing.verification.harness import Harness
from opyard_service.publishing.verification.ledger import Ledger, literals_note, unjudged_note
from opyard_service.publishing.verification.priorities import (
    fills_for,
    has_plainer,
    plainness,
)
from opyard_service.publishing.verification.races import Passed, check_threads
from opyard_service.publishing.verification.scenarios import Scenario, Scenarios
from opyard_service.publishing.verification.traits import has_results, is_filled
from opyard_service.publishing.verification.widths import Widths
from opyard_service.registry.conditions import Condition
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.op import Call, Op
from opyard_service.runtime.engine import Engine

TRIALS_VERSION = 4
"""Raise it when the trials get stricter, so that each stored kernel is verified again."""

_WIDTHS_SECONDS = 200.0  # for the widths of all forms, which leaves time for the other trials
_SLOW_SECONDS = 1.0  # after a trial that takes this long, no larger one is tried
_ALWAYS_UP_TO = 2**10  # elements; such a trial is slow only because the server is busy


class Findings(NamedTuple):
    forms: frozenset[Form]
    max_error: float
    passed: list[Call]
    largest: Trial
    seconds: float
    """That the kernel takes on the largest trial."""
    notes: list[str]


_Check: TypeAlias = Callable[[Scenario, values.Fill], None]
"""Raises `Failure`."""


def verify(
    op: Op,
    code: Code,
    when: Condition,
    cases: Sequence[Case],
    real: Sequence[Call],
    trusts_others: bool,
    engine: Engine,
    sandbox: Sandbox,
) -> Findings:
    """Raises `Rejected`, with the smallest input that was found to fail, and `Unavailable` if the
    server is too busy to reach a verdict.

    `real` has calls that it would get, whose kinds are tried beside the op's samples.
    With `trusts_others`, published kernels serve where the op has no reference of its own.
    """
    abi.check_op(op)
    with contextlib.closing(Harness(code, sandbox)) as harness:
        verifier = _Verifier(op, code, when, real, trusts_others, engine, harness)
        try:
            found = verifier.findings(cases)
        except Failure as failure:
            raise Rejected(str(failure)) from None
    passed = [each for each in verifier.passed if form_of(each.call) in found.forms]
    found.notes.extend(check_threads(op, code, passed, trusts_others, engine, sandbox))
    return found


class _Verifier:
    """A kernel that fails only on a form which a simple kernel would not expect, such as inputs
    that broadcast or a sum so long that rounding adds up, is accepted, and is never given
    that form."""

    def __init__(
        self,
        op: Op,
        code: Code,
        when: Condition,
        real: Sequence[Call],
        trusts_others: bool,
        engine: Engine,
        harness: Harness,
    ) -> None:
        self._op, self._when, self._clock = op, when, harness.clock
        self._snapshot = engine.registry.snapshot
        self._scenarios = Scenarios(self._snapshot, op, when, real)
        self._widths = Widths(self._scenarios, code, when)
        self._widths_seconds = _WIDTHS_SECONDS
        self._ledger = Ledger()
        self._check = Checks(op, trusts_others, engine, harness, self._ledger)
        self._obstacle: BaseException | None = None
        self._unjudged: dict[Form, list[Scenario]] = {}
        """Those that no reference takes."""
        self.passed: list[Passed] = []
        """The trials whose results were compared."""

    def findings(self, cases: Sequence[Case]) -> Findings:
        ledger = self._ledger
        self._check_cases(cases)
        own_forms = set(ledger.passed)
        self._check_results(cases, own_forms)
        judged = ledger.calls
        # A form on which the kernel had nothing to write shows nothing.
        shown = {form_of(call).short for call in judged if has_results(call)}
        for form in sorted(shown & self._unjudged.keys(), key=plainness):
            with self._attempt(form, optional=bool(own_forms) and form not in own_forms):
                self._check_scenarios(self._unjudged[form], self._check.conduct)
        return self._concluded(judged, shown)

    def _check_cases(self, cases: Sequence[Case]) -> None:
        for case in sorted(cases, key=lambda each: each.size):
            if not self._scenarios.admits(case.call):
                raise Rejected(f"The condition does not admit the case {case.call}.")
            self._check.case(case)
            self.passed.append(Passed(case.call, functools.partial(Checks.case, case=case)))

    def _check_results(self, cases: Sequence[Case], own_forms: set[Form]) -> None:
        """On drawn calls that a reference takes, and on what follows from the author's cases."""
        ledger, varied = self._ledger, variations(cases, self._scenarios.admits)
        examples = [case.call for group in (*varied.values(), cases) for case in group]
        by_form = self._scenarios.by_form(examples) if cases or self._check.has_references else {}
        for form in sorted(by_form, key=plainness):
            with self._attempt(form, optional=has_plainer(form, by_form)):
                self._check_scenarios(by_form[form], self._check.results)
                self._check_widths(by_form[form])
        for form, derived in varied.items():
            if form not in ledger.withheld and (form in own_forms or form not in ledger.passed):
                with self._attempt(form, optional=form not in own_forms):
                    for case in derived:
                        self._check.case(case)

    def _concluded(self, judged: Sequence[Call], shown: set[Form]) -> Findings:
        ledger = self._ledger
        if ledger.largest is None or not shown:
            raise self._obstacle or Rejected(
                f"Nothing can check this kernel: no call of {self._op.name} was found that meets "
                f"{self._when.text!r}, is not empty, and has a reference. "
                "Give cases=[(args, expected), ...]."
            )
        calls, notes = ledger.calls, ledger.notes
        long = {form for c in calls if (form := form_of(c)).is_long and is_filled(c)}
        forms = frozenset(f for f in shown | long if f.short in shown - ledger.withheld)
        if unjudged := [each.call for form in forms for each in self._unjudged.get(form, ())]:
            notes.append(unjudged_note(judged, unjudged, has_references=self._check.has_references))
        if self._widths.left_out:
            notes.append(literals_note(self._widths.left_out))
        seconds = self._check.best_seconds(ledger.largest)
        return Findings(
            forms - ledger.withheld, ledger.max_error, calls, ledger.largest, seconds, notes
        )

    @contextlib.contextmanager
    def _attempt(self, form: Form, *, optional: bool) -> Iterator[None]:
        largest = self._ledger.largest
        try:
            yield
        except (Failure, Rejected) as failure:
            if not optional or self._check.is_overdue:
                raise
            why = f"fails {failure.summary}" if isinstance(failure, Failure) else "does not build."
            self._ledger.decline(form, why)
            self._ledger.passed.pop(form, None)
            self._ledger.largest = largest

    def _check_widths(self, drawn: Sequence[Scenario]) -> None:
        deadline = self._clock() + self._widths_seconds
        self._check_scenarios(self._widths.around(drawn), self._check.results, deadline)
        self._widths_seconds = deadline - self._clock()

    def _check_scenarios(
        self, scenarios: Sequence[Scenario], check: _Check, deadline: float = math.inf
    ) -> None:
        for number, scenario in enumerate(scenarios):
            start, form = self._clock(), form_of(scenario.call)
            if form in self._ledger.withheld:
                continue
            fills = fills_for(self._snapshot, scenario, number)
            try:
                for fill in fills:
                    check(scenario, fill)
                if check == self._check.results:
                    repeat = functools.partial(Checks.results, scenario=scenario, fill=fills[0])
                    self.passed.append(Passed(scenario.call, repeat))
            except NoReference:
                self._unjudged.setdefault(form.short, []).append(scenario)
            except Unaffordable as error:
                self._obstacle = self._obstacle or error.__cause__
                self._ledger.leave_untried(scenario.call, str(error))
            except Failure as failure:
                if not failure.is_drift or form_of(scenarios[0].call).is_long:
                    raise self._shrunk(scenario, fill, failure, check) from None
                self._ledger.decline(form, f"fails {failure.summary} Sum in double, or in blocks.")
            is_slow = self._clock() > min(start + _SLOW_SECONDS * max(len(fills), 2), deadline)
            if is_slow and scenario.size > _ALWAYS_UP_TO:
                self._ledger.give_up([each.call for each in scenarios[number + 1 :]], form.short)
                return

    def _shrunk(
        self, scenario: Scenario, fill: values.Fill, failure: Failure, check: _Check
    ) -> Failure:
        """Bisect each length for the shortest that still fails. A hang is too slow to repeat."""
        lengths, form = dict(scenario.lengths), form_of(scenario.call).short
        for length in () if failure.is_hang else lengths:
            passing = 0
            while lengths[length] - passing > 1:
                middle = (passing + lengths[length]) // 2 if passing else 1
                smaller = self._scenarios.resized(scenario.template, lengths | {length: middle})
                try:
                    if smaller and form_of(smaller.call).short == form:
                        with contextlib.suppress(NoReference, Unaffordable):
                            check(smaller, fill)
                    passing = middle
                except Failure as found:
                    lengths[length], failure = middle, found
        return failure
