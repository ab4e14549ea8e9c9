"""Stored kernels on this machine: each is verified here before it is given any call, and loses
calls by the faults that it then shows."""

import collections
import contextlib
import functools
import logging
import queue
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from opyard._core.errors import Error, Rejected
from opyard._core.limits import WIDEST
from opyard._core.reports import Report
from opyard._core.wire.literals import decode_literal
from opyard_service.compiler.plan import Plan
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext
from opyard_service.devices.queue.fairness import Admission
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing import formats
from opyard_service.publishing.checks.references import References
from opyard_service.publishing.checks.usage import Usage
from opyard_service.publishing.contents import Contents
from opyard_service.publishing.kept_findings import KeptFindings
from opyard_service.publishing.principals import administrator
from opyard_service.publishing.stored_kernel import StoredKernel, TimingsBeside, kernel_of, label_of
from opyard_service.publishing.timing.real_calls import real_calls
from opyard_service.publishing.timing.timer import time_call
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.cases import Case, bound_case
from opyard_service.publishing.verification.repeats import EVERY_FILL, first_failure
from opyard_service.publishing.verification.report import report_on
from opyard_service.publishing.verification.verifier import verify
from opyard_service.registry.declarations import Kernel, Published
from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Call, Op
from opyard_service.registry.registry import exchanged
from opyard_service.registry.snapshot import Snapshot
from opyard_service.registry.timings import Timing, Timings
from opyard_service.store.session import Record

SERVER = administrator("the server")
"""The author of a write that no token made."""

_MOST_REAL_CALLS = 6  # that a new kernel is tried and timed on
_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 10
_REJECTED = "It failed verification on this machine."

_log = logging.getLogger("opyard")


class KernelLoader:
    def __init__(self, catalog: Contents, sandbox: Sandbox) -> None:
        self._catalog, self._engine, self.sandbox = catalog, catalog.engine, sandbox
        self.kept = KeptFindings(catalog, sandbox)
        registry = self._engine.registry
        self._references = References(self._engine.planner, sandbox.cpu, lambda: registry.snapshot)
        self._verifying = threading.Lock()
        most = self._engine.bounds.compiling_calls
        self.admission = Admission(most, "a kernel's verification", "--max-compiling-calls")
        self._stored: dict[int, StoredKernel] = {}
        """By each record's revision."""
        self._pending: set[int] = set()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._crashes: queue.SimpleQueue[tuple[Record, str]] = queue.SimpleQueue()
        self._mismatches = collections.deque[tuple[Record, Call]]()
        self._disabling, self._withholding = threading.Lock(), threading.Lock()
        self._engine.keeper = self
        threading.Thread(target=self._work, name="opyard-verify", daemon=True).start()

    def close(self) -> None:
        self._jobs.put(None)
        self.sandbox.close()

    def kernel(self, record: Record) -> Kernel:
        """The same object for as long as nothing about it changes, so that its plans stay."""
        if (stored := self._stored.get(at := record.revision)) is None:
            stored = self._stored[at] = self._new(record)
        why_not = record.disabled and f"It is disabled. {record.disabled}"
        why_not = why_not or self.sandbox.refusal(stored.definition.code.language) or stored.trouble
        if not why_not and stored.forms is None:
            stored.forms = self.kept.forms(record)
        is_pending = not why_not and stored.forms is None
        if is_pending and at not in self._pending:
            self._pending.add(at)
            self._jobs.put(functools.partial(self._verify_pending, record, stored))
        why_not = "It is being verified on this machine." if is_pending else why_not
        published = Published(
            record.version, at, record.is_current, stored.forms or frozenset(), is_pending
        )._replace(failed=frozenset(stored.failed), is_measured=stored.definition.measured)
        if not why_not:
            published = published._replace(timings=self._timings(record, stored))
        last = stored.kernel
        if last is None or (last.published, last.unavailable) != (published, why_not):
            last = kernel_of(record, stored.checker, self._references, published, why_not)
            stored.kernel = last
            self._references.forget()
        return last

    @contextlib.contextmanager
    def verifying(self, context: CallContext) -> Iterator[None]:
        """One kernel at a time, which bounds the memory that verification takes."""
        with self.admission.of(context):
            while not self._verifying.acquire(timeout=LOOK_SECONDS):
                context.check()
        try:
            yield
        finally:
            self._verifying.release()

    def examine(self, record: Record, op: Op, cases: Sequence[Case], *, keep: bool) -> Report:
        """Verify and time a kernel, while `verifying`. With `keep`, all that was found holds
        whenever this machine meets the record, after a restart too."""
        stored, engine = self._stored.get(record.revision) or self._new(record), self._engine
        definition, rivals = stored.definition, self._rivals(record)
        known = Timings(self.kept.timings(record, rivals))
        published = Published(0, sys.maxsize, True, frozenset(), timings=known)
        published = published._replace(is_measured=definition.measured)
        kernel = kernel_of(record, stored.checker, self._references, published, None)
        code, when, real = definition.code, kernel.condition, real_calls(op, kernel, self._catalog)
        shapes, trusts_others = [each.call for each in real], not definition.as_given().cases
        findings = verify(op, code, when, cases, shapes, trusts_others, engine, self.sandbox)
        kernel.published = published._replace(forms=findings.forms)
        calls = [each for each in real if form_of(each.call) in findings.forms][:_MOST_REAL_CALLS]
        shapes, fills = [each.call for each in calls], [values.ORDINARY]
        if failure := first_failure(op, code, when, shapes, fills, engine, self.sandbox):
            raise Rejected(str(failure))
        otherwise = self._with_only(rivals, op.key)
        report, table = report_on(
            findings, op, kernel, stored.uploaded, calls, otherwise, self._engine
        )
        if keep:
            self.kept.keep_verdict(record, findings.forms, report)
            stored.forms = findings.forms
        if keep and table != known.table:
            self.kept.keep_timings(record, rivals, table)
            stored.timed = None
            self._catalog.republish([record.name])
        return report

    def forget(self, records: Iterable[Record]) -> None:
        for record in records:
            if stored := self._stored.pop(record.revision, None):
                stored.uploaded.retire()
                self._references.forget()

    def forgive(self, record: Record) -> None:
        """Let a kernel that has shown a fault here try again."""
        if stored := self._stored.get(record.revision):
            stored.forgive()

    def cases(self, op: Op, record: Record) -> list[Case]:
        engine, specs = self._catalog.engine, formats.arrays_of(record.definition)
        arrays = {digest: engine.weights.read(digest, spec) for digest, spec in specs.items()}
        return [
            bound_case(
                engine.registry.snapshot,
                op,
                op.arrange([digest and arrays[digest] for digest in case.inputs]),
                {name: decode_literal(value, limits=WIDEST) for name, value in case.attrs.items()},
                [arrays[digest] for digest in case.expected],
            )
            for case in formats.decode_kernel(record.definition).cases
        ]

    def usage(self, record: Record) -> Usage:
        stored = self._stored.get(record.revision)
        return stored.checker.usage if stored else Usage()

    def notes(self, kernel: Kernel) -> list[str]:
        stored = kernel.published and self._stored.get(kernel.published.revision)
        calls = stored.failed.values() if stored else ()
        return [f"It gave a wrong result on {x}, and gets no calls of that class." for x in calls]

    def note_call(self, plan: Plan, token: str) -> None:
        if self._mismatches:
            self._withhold()
        for revision, ops in plan.published.items():
            if stored := self._stored.get(revision):
                stored.checker.usage.note_users(ops, token)

    def take_news(self, record: Record, usage: Usage, wrong: Sequence[tuple[Any, ...]]) -> None:
        """From a worker."""
        self.usage(record).add(usage)
        if op := self._engine.registry.snapshot.ops.get(record.op_key):
            for arguments in wrong:
                self._note_mismatch(record, Call(op, *arguments))

    def await_verdict(self) -> None:
        with self._progress:
            if self._pending:
                self._progress.wait(_LOOK_SECONDS)

    def disable_if_rejected(self, record: Record, preface: str, context: CallContext) -> None:
        """Wait for its verification on this machine."""
        with self._progress:
            while record.revision in self._pending:
                context.check()
                self._progress.wait(_LOOK_SECONDS)
        stored = self._stored.get(record.revision)
        if stored and stored.trouble and stored.trouble.startswith(_REJECTED):
            self._disable(record, preface + stored.trouble.removeprefix(_REJECTED))

    def note_crash(self, record: Record, reason: str) -> None:
        """`disable_crashed` then disables it."""
        self._crashes.put((record, reason))

    def disable_crashed(self) -> None:
        with self._disabling:
            while not self._crashes.empty():
                self._disable(*self._crashes.get())

    def disable_hung(self, labels: Collection[str]) -> None:
        """Those that ended this server's last process, which may have had no time to."""
        reason = f"It did not return within {self.sandbox.seconds:g} s."
        for record in [each for records in self._catalog.records.values() for each in records]:
            if record.kernel and not record.disabled and label_of(record) in labels:
                self._disable(record, reason)

    def _new(self, record: Record) -> StoredKernel:
        return StoredKernel(record, self.sandbox, self.note_crash, self._note_mismatch)

    def _rivals(self, record: Record) -> list[Record]:
        """Those that it is timed beside: the older kernels of its op, which for a record that is
        yet to be stored are all."""
        return [
            each
            for each in self._catalog.records.get(record.name, ())
            if each.kernel not in ("", record.kernel) and each.op_key == record.op_key
            if each.is_current and not each.disabled
            if each.revision < (record.revision or sys.maxsize)
        ]

    def _with_only(self, rivals: Sequence[Record], op: str) -> Snapshot:
        snapshot, kept = self._engine.registry.snapshot, {each.revision for each in rivals}
        kernels = snapshot.kernels.get(op, ())
        others = (x for x in kernels if x.published and x.published.revision not in kept)
        return exchanged(snapshot, others, ())

    def _timings(self, record: Record, stored: StoredKernel) -> Timings:
        rivals = self._rivals(record)

        def timer(call: Call, is_alone: bool) -> Timing | None:
            assert stored.kernel is not None
            otherwise = [self._with_only(rivals, record.op_key)]
            # A caller waits for this, and must not wait for other callers too.
            times = time_call(
                call,
                stored.kernel,
                stored.uploaded,
                otherwise,
                self._engine,
                is_alone=is_alone,
                waits_for_idle=False,
            )
            return times and times.timing(call)

        if stored.timed is None or stored.timed.rivals != rivals:
            keep = functools.partial(self.kept.keep_timings, record, rivals)
            timings = Timings(self.kept.timings(record, rivals), timer, keep)
            stored.timed = TimingsBeside(rivals, timings)
        return stored.timed.timings

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:  # were this thread to end, no kernel would be verified again
                _log.exception("The trial of a kernel failed.")

    def _verify_pending(self, record: Record, stored: StoredKernel) -> None:
        try:
            op = self._catalog.settled().op(record.op_key)
            with self._verifying:
                self.examine(record, op, self.cases(op, record), keep=True)
        except Exception as error:  # one kernel's trouble must not stop the others
            self._note_trouble(record, stored, error)
        with self._progress:
            self._pending.discard(record.revision)
            self._catalog.republish([record.name])
            self._progress.notify_all()

    def _note_trouble(self, record: Record, stored: StoredKernel, error: Exception) -> None:
        if isinstance(error, Error) and error.status in (429, 503):  # no fault of the kernel's
            stored.trouble = f"Its verification will be tried again. {error}"
            retry = threading.Timer(_RETRY_SECONDS, self._retry, [record])
            retry.daemon = True
            retry.start()
        else:
            stored.trouble = f"{_REJECTED} {error}"
            _log.warning("The kernel %s of %s: %s", record.kernel, record.name, error)

    def _retry(self, record: Record) -> None:
        self.forgive(record)
        self._catalog.republish([record.name])

    def _note_mismatch(self, record: Record, call: Call) -> None:
        self._mismatches.append((record, call))
        self._jobs.put(functools.partial(self._repeat, record, call))

    def _withhold(self) -> None:
        """Give each class that has had a wrong result to the next kernel."""
        with self._withholding:
            while self._mismatches:
                record, call = self._mismatches[0]
                _log.warning("The kernel %s gave a wrong result on %s.", label_of(record), call)
                if stored := self._stored.get(record.revision):
                    stored.note_failed(call)
                    self._catalog.republish([record.name])
                self._mismatches.popleft()  # only now, so that its caller waits for this

    def _repeat(self, record: Record, call: Call) -> None:
        """Only a fault that drawn values show too disables it, so no caller's data can."""
        self._withhold()
        stored = self._stored.get(record.revision)
        if stored is None or stored.kernel is None or stored.kernel.unavailable:
            return
        code, when = stored.definition.code, stored.kernel.condition
        with self._verifying, contextlib.suppress(Error):
            engine, sandbox = self._engine, self.sandbox
            if failure := first_failure(call.op, code, when, [call], EVERY_FILL, engine, sandbox):
                self._disable(record, f"It failed the check of a call, and fails {failure.summary}")

    def _disable(self, record: Record, reason: str) -> None:
        _log.warning("Disabling the kernel %s of %s. %s", record.kernel, record.name, reason)
        if (stored := self._stored.get(record.revision)) is None:
            return
        # With the store out of reach, it is disabled on this server alone.
        stored.trouble = f"It is disabled. {reason}"
        with contextlib.suppress(Error):
            with self._catalog.writing(SERVER) as writer:
                writer.set_disabled(record, reason)
            stored.trouble = None
        self._catalog.republish([record.name])
