"""Checking one call of a kernel: beside a reference or a case, or else for its conduct alone."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus

import numpy as np

from opyard._core.dtypes import NDArray, kind_of
from opyard._core.errors import (
    InvalidCall,
    InvalidIndex,
    KernelFailed,
    LimitExceeded,
    NoKernel,
    Rejected,
    Timeout,
    Unavailable,
)
from opyard._core.spec import Spec
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.support import can_run
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.cases import Case
from opyard_service.publishing.verification.failures import Failure, Trial, described, unwritten
from opyard_service.publishing.verification.harness import Fault, Harness, Refusal
from opyard_service.publishing.verification.judge import Inputs, judge
from opyard_service.publishing.verification.ledger import Ledger
from opyard_service.publishing.verification.priorities import (
    is_primitive,
)
from opyard_service.publishing.verification.scenarios import Scenario
from opyard_service.registry.op import Call, Op
from opyard_service.runtime.engine import Engine
from opyard_service.runtime.standalone import work_of

TOTAL_SECONDS = 600

_REFERENCE_BYTES = 2**30
_TIMINGS = 7


class NoReference(Exception):
    """Nothing but the kernel itself takes the call."""


class Unaffordable(Exception):
    """The trial does not fit in memory, or its reference failed."""


class Checks:
    """Each raises `Failure`, or enters the trial in the ledger."""

    def __init__(
        self, op: Op, trusts_others: bool, engine: Engine, harness: Harness, ledger: Ledger
    ) -> None:
        self._op, self._engine, self._harness, self._ledger = op, engine, harness, ledger
        has_own = not op.version or op.uses is not None
        targets = [Target("cpu", fuse=False, reference=True)] if has_own else []
        targets += [Target(device.kind) for device in engine.hardware if trusts_others]
        snapshot = engine.registry.snapshot
        self._references = [t for t in targets if can_run(snapshot, op, str(t.device), None)]
        self._rng = np.random.default_rng()
        self._deadline = time.monotonic() + TOTAL_SECONDS

    @property
    def has_references(self) -> bool:
        return bool(self._references)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def case(self, case: Case) -> None:
        self._compare(Trial(case.call, case.inputs), case.expected)

    def results(self, scenario: Scenario, fill: values.Fill) -> None:
        if not self._references:
            raise NoReference
        trial = self._filled(scenario, fill)
        with _affording():
            try:
                expected = self._evaluated(*trial)
            except InvalidIndex as error:
                self._check_refusal(trial, error)
            except InvalidCall:
                return  # the op has no result for these values
            else:
                self._compare(trial, expected, fill)

    def conduct(self, scenario: Scenario, fill: values.Fill) -> None:
        """All that can be checked with no reference. The kernel may refuse the call with a code,
        since only it knows which calls are valid."""
        self._require_time()
        trial = self._filled(scenario, fill)
        try:
            with _affording():
                masks = list(map(self._harness.poisoned, self._harness.run(*trial)))
                if any(mask.any() for mask in masks):  # a right result may look like one poison
                    again = map(self._harness.poisoned, self._harness.run(*trial))
                    masks = [first & second for first, second in zip(masks, again, strict=True)]
        except Refusal:
            return
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        for at, mask in enumerate(masks):
            if mask.any():
                raise Failure(trial, unwritten(mask, at))
        self._ledger.record(trial, 0.0, is_typical=fill is values.ORDINARY)

    def best_seconds(self, trial: Trial) -> float:
        try:
            self._harness.run(*trial, repeats=_TIMINGS)
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        return self._harness.seconds

    def _check_refusal(self, trial: Trial, error: InvalidIndex) -> None:
        """Otherwise any caller could make the kernel read outside its input."""
        try:
            self._harness.run(*trial)
        except Refusal:
            return
        except Fault as fault:
            did = str(fault)
        else:
            did = "reported success"
        raise Failure(trial, f"{did}, where it must fail with a code ({str(error).rstrip('.')})")

    def _compare(
        self, trial: Trial, expected: Sequence[NDArray], fill: values.Fill = values.ORDINARY
    ) -> None:
        self._require_time()
        call, inputs = trial
        try:
            actual = self._harness.run(call, inputs)
        except Fault as fault:
            raise Failure(trial, str(fault)) from None
        reference = functools.partial(self._reference, call)
        error, mismatch = judge(
            actual, expected, inputs, reference, self._rng, fill.kind, is_strict=is_primitive(call)
        )
        if mismatch:
            did = described(
                self._op,
                mismatch,
                actual,
                expected,
                poison=self._harness.poison,
                has_references=self.has_references,
            )
            raise Failure(trial, did, error)
        self._ledger.record(trial, error, is_typical=fill is values.ORDINARY)

    def _require_time(self) -> None:
        if self.is_overdue:
            raise Rejected(f"Verifying the kernel took more than {TOTAL_SECONDS} s.")

    def _filled(self, scenario: Scenario, fill: values.Fill) -> Trial:
        call = scenario.call
        has_floats = any(kind_of(spec.dtype) in "fc" for spec in call.given)

        def drawn(spec: Spec) -> NDArray:
            # Integers beside floats are often indices, and a bad one would waste the rows.
            is_index = (
                has_floats and kind_of(spec.dtype) in "iu" and fill.kind is not values.Kind.RANDOM
            )
            return (values.positive if is_index else fill.draw)(self._rng, spec)

        inputs = [
            None
            if spec is None or at in call.op.headers
            else drawn(spec)
            if fixed is None
            else fixed
            for at, (spec, fixed) in enumerate(zip(call.inputs, scenario.fixed, strict=True))
        ]
        return Trial(call, inputs)

    def _reference(self, call: Call, inputs: Inputs) -> Sequence[NDArray] | None:
        """For the judge, which is only stricter without one."""
        with contextlib.suppress(InvalidCall, NoReference, Unaffordable):
            return self._evaluated(call, inputs)
        return None

    def _evaluated(self, call: Call, inputs: Inputs) -> Sequence[NDArray]:
        work = work_of(call, inputs)
        evaluate = functools.partial(
            self._engine.evaluate, most_bytes=_REFERENCE_BYTES, deadline=self._deadline
        )
        for target in self._references:
            try:
                with _affording():
                    return evaluate(work, target)[0]
            except NoKernel:
                continue
            except Timeout:
                raise Rejected(
                    f"Verifying the kernel took more than {TOTAL_SECONDS} s, and the op's own body "
                    f"was still running {call}. Does each of its loops end for all values?"
                ) from None
            except KernelFailed as error:
                raise Unaffordable(f"The reference failed. {error}") from error
        raise NoReference


@contextlib.contextmanager
def _affording() -> Iterator[None]:
    """A verdict is kept, so a full queue, which will pass, must not shape it."""
    try:
        yield
    except LimitExceeded as error:
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise Unavailable(f"The server is too busy to verify a kernel. {error}") from error
        raise Unaffordable(str(error)) from error
