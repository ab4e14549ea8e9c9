"""Trying a kernel on everything that its condition admits."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

import numpy as np

from opyard._dtypes import NDArray
from opyard._errors import (
    InvalidCall,
    InvalidIndex,
    KernelFailed,
    LimitExceeded,
    NoKernel,
    Rejected,
    Unavailable,
)
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.support import can_run
from opyard_service.native import abi
from opyard_service.native.code import Code
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.cases import Case, variations
from opyard_service.publishing.verification.failures import Failure, Trial, described, unwritten
from opyard_service.publishing.verification.judge import Inputs, judge
from opyard_service.publishing.verification.priorities import (
    fills_for,
    has_plainer,
    is_primitive,
    plainness,
    weight,
)
from opyard_service.publishing.verification.rig import Fault, Refusal, Rig
from opyard_service.publishing.verification.scenarios import (
    Scenario,
    Scenarios,
    is_filled,
)
from opyard_service.registry.call import Call
from opyard_service.registry.conditions import Condition
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.op import Op
from opyard_service.runtime.engine import Engine

TOTAL_SECONDS = 600

_SLOW_SECONDS = 1.0  # after a trial that takes this long, no larger one is tried
_ALWAYS_UP_TO = 2**10  # elements; such a trial is slow only because the server is busy
_REFERENCE_BYTES = 2**30
_TIMINGS = 7
_MOST_VALUES_NAMED = 8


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


class _NoReference(Exception):
    """Nothing but the kernel itself takes the call."""


class _Unaffordable(Exception):
    """The trial does not fit in memory, or its reference failed."""


def verify(
    op: Op,
    code: Code,
    when: Condition,
    cases: Sequence[Case],
    trusts_others: bool,
    engine: Engine,
    sandbox: Sandbox,
) -> Findings:
    """Raises `Rejected`, with the smallest input that was found to fail, and `Unavailable` if the
    server is too busy to reach a verdict.

    With `trusts_others`, published kernels serve where the op has no reference of its own.
    """
    abi.check_op(op)
    with contextlib.closing(Rig(code, sandbox)) as rig:
        try:
            return _Verifier(op, when, trusts_others, engine, rig).findings(cases)
        except Failure as failure:
            raise Rejected(str(failure)) from None


class _Verifier:
    """A kernel that fails only on a form which a simple kernel would not expect, such as inputs
    that broadcast or a sum so long that rounding adds up, is accepted, and is never given
    that form."""

    def __init__(
        self, op: Op, when: Condition, trusts_others: bool, engine: Engine, rig: Rig
    ) -> None:
        self._op, self._when, self._engine, self._rig = op, when, engine, rig
        self._scenarios = Scenarios(engine.registry.snapshot, op, when)
        targets = [Target("cpu", fuse=False, reference=True)] * (
            not op.version or op.uses is not None
        )
        targets += [Target(device.kind) for device in engine.hardware if trusts_others]
        snapshot = engine.registry.snapshot
        self._references = [t for t in targets if can_run(snapshot, op, str(t.device), None)]
        self._rng = np.random.default_rng()
        self._deadline = time.monotonic() + TOTAL_SECONDS
        self._passed: dict[Form, list[tuple[Call, float]]] = {}
        self._largest: Trial | None = None
        self._notes: dict[Hashable, dict[Form, str]] = {}
        self._withheld: set[Form] = set()
        self._obstacle: BaseException | None = None
        self._unjudged: dict[Form, list[Scenario]] = {}

    def findings(self, cases: Sequence[Case]) -> Findings:
        for case in sorted(cases, key=lambda each: each.size):
            if not self._scenarios.admits(case.call):
                raise Rejected(f"The condition does not admit the case {case.call}.")
            self._check(Trial(case.call, case.inputs), case.expected)
        own_forms, varied = set(self._passed), variations(cases, self._scenarios.admits)
        examples = [case.call for group in (*varied.values(), cases) for case in group]
        by_form = self._scenarios.by_form(examples) if cases or self._references else {}
        for form in sorted(by_form, key=plainness):
            with self._attempt(form, optional=has_plainer(form, by_form)):
                self._check_scenarios(by_form[form], self._check_values)
        for form, derived in varied.items():
            if form not in self._withheld and (form in own_forms or form not in self._passed):
                with self._attempt(form, optional=form not in own_forms):
                    for case in derived:
                        self._check(Trial(case.call, case.inputs), case.expected)
        judged = self._calls()
        # A form on which the kernel had nothing to write shows nothing.
        shown = {form_of(call).short for call in judged if call.out.size} or set(self._passed)
        for form in sorted(shown & self._unjudged.keys(), key=plainness):
            with self._attempt(form, optional=bool(own_forms) and form not in own_forms):
                self._check_scenarios(self._unjudged[form], self._check_conduct)
        if self._largest is None or not self._passed:
            raise self._obstacle or Rejected(
                f"Nothing can check this kernel: no call of {self._op.name} was found that meets "
                f"{self._when.text!r} and that has a reference. Give cases=[(args, expected), ...]."
            )
        notes = [
            first + f" The same goes for {len(others)} other sets of dtypes." * bool(others)
            for first, *others in map(dict.values, self._notes.values())
        ]
        calls = self._calls()
        long = {form for c in calls if (form := form_of(c)).is_long and is_filled(c)}
        forms = frozenset(f for f in shown | long if f.short in shown - self._withheld)
        if unjudged := [each.call for form in forms for each in self._unjudged.get(form, ())]:
            notes.append(self._unjudged_note(judged, unjudged))
        error = max(error for group in self._passed.values() for _, error in group)
        seconds = self._best_seconds(self._largest)
        return Findings(forms - self._withheld, error, calls, self._largest, seconds, notes)

    def _calls(self) -> list[Call]:
        return [call for group in self._passed.values() for call, _ in group]

    def _unjudged_note(self, judged: Sequence[Call], unjudged: Sequence[Call]) -> str:
        covered, tried = (
            {f"{name}={value!r}" for call in calls for name, value in call.attrs.items()}
            for calls in (judged, unjudged)
        )
        missed = sorted(tried - covered)
        named = missed[:_MOST_VALUES_NAMED] + ["..."] * (len(missed) > _MOST_VALUES_NAMED)
        return (
            "Its values were checked only on the cases"
            + ", and on calls that a reference takes" * bool(self._references)
            + ". Other calls were checked only for crashes, stray writes and unwritten outputs."
            + f" No case covers other attribute values, such as {', '.join(named)}." * bool(named)
        )

    def _note(self, kind: str, form: Form, note: str) -> None:
        """Forms that differ only in their dtypes share a note."""
        self._notes.setdefault((kind, form[1:]), {}).setdefault(form, note)

    def _decline(self, form: Form, why: str) -> None:
        self._withheld.add(form)
        self._note("declined", form, f"It will not be given {form}, since it {why}")

    def _leave_untried(self, call: Call, why: str) -> None:
        why, form = f"was not tried on {call}. {why}", form_of(call)
        if form.is_long:
            self._decline(form, why)
        else:
            self._note("untried", form, f"It {why}")

    @contextlib.contextmanager
    def _attempt(self, form: Form, *, optional: bool) -> Iterator[None]:
        largest = self._largest
        try:
            yield
        except (Failure, Rejected) as failure:
            if not optional:
                raise
            if time.monotonic() > self._deadline:
                raise
            why = f"fails {failure.summary}" if isinstance(failure, Failure) else "does not build."
            self._decline(form, why)
            self._passed.pop(form, None)
            self._largest = largest

    def _check_scenarios(self, scenarios: Sequence[Scenario], check: _Check) -> None:
        for number, scenario in enumerate(scenarios):
            start, form = self._rig.clock(), form_of(scenario.call)
            if form in self._withheld:
                continue
            fills = fills_for(scenario, number)
            try:
                for fill in fills:
                    check(scenario, fill)
            except _NoReference:
                self._unjudged.setdefault(form.short, []).append(scenario)
            except _Unaffordable as error:
                self._obstacle = self._obstacle or error.__cause__
                self._leave_untried(scenario.call, str(error))
            except Failure as failure:
                if not failure.is_drift or form_of(scenarios[0].call).is_long:
                    raise self._shrunk(scenario, fill, failure, check) from None
                self._decline(form, f"fails {failure.summary} Sum in double, or in blocks.")
            is_slow = self._rig.clock() - start > _SLOW_SECONDS * max(len(fills), 2)
            if is_slow and scenario.size > _ALWAYS_UP_TO:
                self._give_up(scenarios[number + 1 :], form.short)
                return

    def _give_up(self, rest: Sequence[Scenario], form: Form) -> None:
        why = "Smaller trials were already slow."
        if rest:
            self._note("untried", form, f"It was not tried on {rest[0].call} or larger. {why}")
        tried = (call for call, _ in self._passed.get(form, ()) if is_filled(call))
        long = [each.call for each in rest if form_of(each.call).is_long]
        if long and not any(form_of(call).is_long for call in tried):
            self._leave_untried(long[0], why)

    def _filled(self, scenario: Scenario, fill: values.Fill) -> Trial:
        call = scenario.call
        inputs = [
            None
            if spec is None or at in call.op.headers
            else fill(self._rng, spec)
            if fixed is None
            else fixed
            for at, (spec, fixed) in enumerate(zip(call.inputs, scenario.fixed, strict=True))
        ]
        return Trial(call, inputs)

    def _check_values(self, scenario: Scenario, fill: values.Fill) -> None:
        if not self._references:
            raise _NoReference
        trial = self._filled(scenario, fill)
        with _affording():
            try:
                expected = self._evaluated(*trial)
            except InvalidIndex as error:
                self._check_refusal(trial, error)
            except InvalidCall:
                return  # the op has no result for these values
            else:
                self._check(trial, expected, is_typical=fill is values.ordinary)

    def _check_conduct(self, scenario: Scenario, fill: values.Fill) -> None:
        """All that can be checked with no reference. The kernel may refuse the call with a code,
        since only it knows which calls are valid."""
        self._require_time()
        trial = self._filled(scenario, fill)
        try:
            with _affording():
                masks = list(map(self._rig.poisoned, self._rig.run(*trial)))
                if any(mask.any() for mask in masks):  # a right result may look like one poison
                    again = map(self._rig.poisoned, self._rig.run(*trial))
                    masks = [first & second for first, second in zip(masks, again, strict=True)]
        except Refusal:
            return
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        for at, mask in enumerate(masks):
            if mask.any():
                raise Failure(trial, unwritten(mask, at))
        self._record(trial, 0.0, is_typical=fill is values.ordinary)

    def _check_refusal(self, trial: Trial, error: InvalidIndex) -> None:
        """Otherwise any caller could make the kernel read outside its input."""
        try:
            self._rig.run(*trial)
        except Refusal:
            return
        except Fault as fault:
            did = str(fault)
        else:
            did = "reported success"
        raise Failure(trial, f"{did}, where it must fail with a code ({str(error).rstrip('.')})")

    def _check(self, trial: Trial, expected: Sequence[NDArray], *, is_typical: bool = True) -> None:
        self._require_time()
        call, inputs = trial
        try:
            actual = self._rig.run(call, inputs)
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        reference = functools.partial(self._reference, call)
        error, mismatch = judge(
            actual, expected, inputs, reference, self._rng, is_strict=is_primitive(call)
        )
        if mismatch:
            did = described(
                self._op,
                mismatch,
                actual,
                expected,
                poison=self._rig.poison,
                has_references=bool(self._references),
            )
            raise Failure(trial, did, error)
        self._record(trial, error, is_typical=is_typical)

    def _require_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise Rejected(f"Verifying the kernel took more than {TOTAL_SECONDS} s.")

    def _record(self, trial: Trial, error: float, *, is_typical: bool) -> None:
        call = trial.call
        self._passed.setdefault(form_of(call).short, []).append((call, error))
        if not self._largest or (is_typical and weight(call) > weight(self._largest.call)):
            self._largest = trial

    def _reference(self, call: Call, inputs: Inputs) -> Sequence[NDArray] | None:
        """For the judge, which is only stricter without one."""
        with contextlib.suppress(InvalidCall, _NoReference, _Unaffordable):
            return self._evaluated(call, inputs)
        return None

    def _evaluated(self, call: Call, inputs: Inputs) -> Sequence[NDArray]:
        work = self._engine.work_of(call, inputs)
        for target in self._references:
            try:
                with _affording():
                    return self._engine.evaluate(work, target, most_bytes=_REFERENCE_BYTES)[0]
            except NoKernel:
                continue
            except KernelFailed as error:
                raise _Unaffordable(f"The reference failed. {error}") from error
        raise _NoReference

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
                        with contextlib.suppress(_NoReference, _Unaffordable):
                            check(smaller, fill)
                    passing = middle
                except Failure as found:
                    lengths[length], failure = middle, found
        return failure

    def _best_seconds(self, trial: Trial) -> float:
        try:
            self._rig.run(*trial, repeats=_TIMINGS)
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        return self._rig.seconds


@contextlib.contextmanager
def _affording() -> Iterator[None]:
    """A verdict is kept, so a full queue, which will pass, must not shape it."""
    try:
        yield
    except LimitExceeded as error:
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise Unavailable(f"The server is too busy to verify a kernel. {error}") from error
        raise _Unaffordable(str(error)) from error
