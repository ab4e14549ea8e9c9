"""Trying a kernel on everything that its condition admits."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opyard._dtypes import NDArray, bytes_of
from opyard._errors import (
    InvalidCall,
    InvalidIndex,
    KernelFailed,
    LimitExceeded,
    NoKernel,
    Rejected,
)
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.support import can_run
from opyard_service.native import abi
from opyard_service.native.code import Code
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.cases import Case, variations
from opyard_service.publishing.verification.judge import Inputs, Mismatch, judge
from opyard_service.publishing.verification.rig import Fault, Refusal, Rig
from opyard_service.publishing.verification.scenarios import Scenario, Scenarios
from opyard_service.registry.call import Call
from opyard_service.registry.conditions import Condition
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.op import Op
from opyard_service.runtime.engine import Engine

TOTAL_SECONDS = 600

_SLOW_SECONDS = 1.0  # after a trial that takes this long, no larger one is tried
_EVERY_FILL_UP_TO = 2**15  # elements
_REFERENCE_BYTES = 2**30
_TIMINGS = 7
_DRIFT = 0.02  # the largest error that rounding in a long sum explains


class Trial(NamedTuple):
    call: Call
    inputs: Inputs


class Findings(NamedTuple):
    forms: frozenset[Form]
    max_error: float
    passed: list[Call]
    largest: Trial
    seconds: float
    """That the kernel takes on the largest trial."""
    notes: list[str]


class Failure(Exception):
    def __init__(self, trial: Trial, fault: str, error: float = math.inf) -> None:
        call, inputs = trial
        attrs = "".join(f", {name}={value!r}" for name, value in call.attrs.items())
        names = [each.name for each in call.op.schema.inputs]
        shown = [
            f"\n  {names[min(at, len(names) - 1)]} = {_shown(array)}"
            for at, array in enumerate(inputs)
            if array is not None
        ]
        self.summary = f"on {call}{attrs}: it {fault}."
        self.is_drift = error < _DRIFT and form_of(call).is_long
        self.is_hang = "did not return" in fault
        super().__init__(f"The kernel fails {self.summary}{''.join(shown)}")


def verify(
    op: Op,
    code: Code,
    when: Condition,
    cases: Sequence[Case],
    trusts_others: bool,
    engine: Engine,
    sandbox: Sandbox,
) -> Findings:
    """Raises `Rejected`, with the smallest input that was found to fail.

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
        self._declined: dict[tuple[bool, ...], list[str]] = {}
        self._drifting: set[Form] = set()

    def findings(self, cases: Sequence[Case]) -> Findings:
        for case in sorted(cases, key=lambda each: each.size):
            if not self._scenarios.admits(case.call):
                raise Rejected(f"The condition does not admit the case {case.call}.")
            self._check(Trial(case.call, case.inputs), case.expected)
        own_forms = set(self._passed)
        by_form = self._scenarios.by_form() if self._references else {}
        plain = {form.dtypes for form in by_form if not form.broadcasts}
        for form, scenarios in sorted(by_form.items(), key=lambda each: _plainness(each[0])):
            with self._attempt(form, optional=form.broadcasts and form.dtypes in plain):
                self._check_scenarios(scenarios)
        for form, derived in variations(cases, self._scenarios.admits).items():
            if form in own_forms or form not in self._passed:
                with self._attempt(form, optional=form not in own_forms):
                    for case in derived:
                        self._check(Trial(case.call, case.inputs), case.expected)
        if self._largest is None or not self._passed:
            raise Rejected(
                f"Nothing can check this kernel: no call of {self._op.name} was found that meets "
                f"{self._when.text!r} and that has a reference. Give cases=[(args, expected), ...]."
            )
        results = [each for group in self._passed.values() for each in group]
        calls, errors = zip(*results, strict=True)
        seconds = self._best_seconds(self._largest)
        forms = self._forms()
        notes = [
            first + f" The same goes for {len(others)} other sets of dtypes." * bool(others)
            for first, *others in self._declined.values()
        ]
        return Findings(forms, max(errors), list(calls), self._largest, seconds, notes)

    def _forms(self) -> frozenset[Form]:
        """A form on which the kernel had nothing to write shows nothing."""
        shown = [form for form, seen in self._passed.items() if any(c.out.size for c, _ in seen)]
        short = shown or list(self._passed)
        return (
            frozenset([*short, *(form._replace(is_long=True) for form in short)]) - self._drifting
        )

    def _decline(self, form: Form, why: str) -> None:
        self._declined.setdefault(form[1:], []).append(
            f"It will not be given {form}, since it {why}"
        )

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

    def _check_scenarios(self, scenarios: Sequence[Scenario]) -> None:
        for number, scenario in enumerate(scenarios):
            start, fills, form = time.monotonic(), values.FILLS, form_of(scenario.call)
            if number and scenario.size > _EVERY_FILL_UP_TO:
                # Rounding adds up only where the terms do not cancel.
                drifting = [values.positive] * form.is_long
                fills = (fills[0], *drifting, fills[1 + number % (len(fills) - 1)])
            for fill in fills:
                if form in self._drifting:
                    break
                try:
                    self._check_scenario(scenario, fill)
                except Failure as failure:
                    if not failure.is_drift or form_of(scenarios[0].call).is_long:
                        raise self._shrunk(scenario, fill, failure) from None
                    self._drifting.add(form)
                    self._decline(form, f"fails {failure.summary} Sum in double, or in blocks.")
            if time.monotonic() - start > _SLOW_SECONDS * len(fills):
                return

    def _check_scenario(self, scenario: Scenario, fill: values.Fill) -> None:
        call = scenario.call
        inputs = [
            None
            if spec is None or at in call.op.headers
            else fill(self._rng, spec)
            if fixed is None
            else fixed
            for at, (spec, fixed) in enumerate(zip(call.inputs, scenario.fixed, strict=True))
        ]
        try:
            expected = self._evaluated(call, inputs)
        except InvalidIndex as error:
            self._check_refusal(Trial(call, inputs), error)
            return
        if expected is not None:
            self._check(Trial(call, inputs), expected, is_typical=fill is values.ordinary)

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
        if time.monotonic() > self._deadline:
            raise Rejected(f"Verifying the kernel took more than {TOTAL_SECONDS} s.")
        call, inputs = trial
        try:
            actual = self._rig.run(call, inputs)
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        reference = functools.partial(self._reference, call)
        error, mismatch = judge(actual, expected, inputs, reference, self._rng)
        if mismatch:
            raise Failure(trial, self._described(mismatch, actual, expected), error)
        self._passed.setdefault(form_of(call).short, []).append((call, error))
        if not self._largest or (is_typical and _weight(call) > _weight(self._largest.call)):
            self._largest = trial

    def _reference(self, call: Call, inputs: Inputs) -> Sequence[NDArray] | None:
        with contextlib.suppress(InvalidIndex):
            return self._evaluated(call, inputs)
        return None

    def _evaluated(self, call: Call, inputs: Inputs) -> Sequence[NDArray] | None:
        work = self._engine.work_of(call, inputs)
        for target in self._references:
            try:
                return self._engine.evaluate(work, target, most_bytes=_REFERENCE_BYTES)[0]
            except NoKernel:
                continue
            except InvalidIndex:
                raise
            except (InvalidCall, LimitExceeded, KernelFailed):
                break
        return None

    def _shrunk(self, scenario: Scenario, fill: values.Fill, failure: Failure) -> Failure:
        """Bisect each length for the shortest that still fails. A hang is too slow to repeat."""
        lengths, form = dict(scenario.lengths), form_of(scenario.call).short
        for length in () if failure.is_hang else lengths:
            passing = 0
            while lengths[length] - passing > 1:
                middle = (passing + lengths[length]) // 2 if passing else 1
                smaller = self._scenarios.resized(scenario.template, lengths | {length: middle})
                try:
                    if smaller and form_of(smaller.call).short == form:
                        self._check_scenario(smaller, fill)
                    passing = middle
                except Failure as found:
                    lengths[length], failure = middle, found
        return failure

    def _described(
        self, mismatch: Mismatch, actual: Sequence[NDArray], expected: Sequence[NDArray]
    ) -> str:
        at, wrong = mismatch
        index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        found = np.array(actual[at][index])
        is_poison = found.itemsize > 1 and (bytes_of(found) == self._rig.poison).all()
        did = (
            "wrote nothing, or copied what lies outside an input," if is_poison else f"gave {found}"
        )
        return (
            f"{did} at {list(index)} of out[{at}], where {expected[at][index]} is right. "
            f"{wrong.sum():,} of {wrong.size:,} elements are wrong"
        )

    def _best_seconds(self, trial: Trial) -> float:
        try:
            self._rig.run(*trial, repeats=_TIMINGS)
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        return self._rig.seconds


def _plainness(form: Form) -> tuple[bool, ...]:
    """The forms that an author thought of come first, so that an error is about one of those."""
    return form.broadcasts, form.has_loops, "float32" not in form.dtypes


def _weight(call: Call) -> tuple[int, ...]:
    """Of a call as a benchmark. Very short rows, and very few, are not typical of large work."""
    sizes, form = [spec.size for spec in (*call.given, *call.outputs)], form_of(call)
    is_broad = all(min(spec.shape[-2:], default=1) >= 32 for spec in call.given[:1])
    return (
        all(sizes),
        not form.broadcasts,
        "float32" in form.dtypes,
        sum(sizes) * (1 + 7 * is_broad),
    )


def _shown(array: NDArray) -> str:
    return " ".join(np.array2string(array, sys.maxsize, threshold=24, separator=", ").split())
