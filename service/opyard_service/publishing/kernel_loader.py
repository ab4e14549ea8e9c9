"""Stored kernels on this machine: each is verified here before it is given any call."""

import contextlib
import dataclasses
import datetime
import functools
import json
import logging
import queue
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from opyard._core.errors import Error
from opyard._core.limits import WIDEST
from opyard._core.reports import Report
from opyard._core.version import __version__
from opyard._core.wire.literals import decode_literal
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext
from opyard_service.devices.queue.fairness import Admission
from opyard_service.native.sandbox import Sandbox
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing import formats
from opyard_service.publishing.contents import Contents
from opyard_service.publishing.formats import KernelDefinition
from opyard_service.publishing.principals import administrator
from opyard_service.publishing.verification.cases import Case, bound_case
from opyard_service.publishing.verification.report import plain_report
from opyard_service.publishing.verification.verifier import TRIALS_VERSION, verify
from opyard_service.registry.conditions import Condition
from opyard_service.registry.declarations import Kernel, Published
from opyard_service.registry.forms import Form
from opyard_service.registry.op import Op
from opyard_service.store.session import Record

SERVER = administrator("the server")
"""The author of a write that no token made."""

_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 10

_log = logging.getLogger("opyard")


def label_of(record: Record) -> str:
    return f"{record.kernel}@{record.version} of {record.op_key}"


def kernel_of(
    record: Record, uploaded: Uploaded, published: Published, unavailable: str | None
) -> Kernel:
    definition = formats.decode_kernel(record.definition)
    return Kernel(
        op=record.op_key,
        origin=record.author,
        when=definition.when,
        name=record.kernel,
        device=definition.code.device,
        build=uploaded.plan,
        priority=definition.priority,
        unavailable=unavailable,
        published=published,
    )


class KernelLoader:
    """What it holds is by each record's revision."""

    def __init__(self, catalog: Contents, sandbox: Sandbox) -> None:
        self._catalog, self.sandbox = catalog, sandbox
        self._verifying = threading.Lock()
        most = catalog.engine.bounds.compiling_calls
        self.admission = Admission(most, "a kernel's verification", "--max-compiling-calls")
        self._uploaded: dict[int, Uploaded] = {}
        self._kernels: dict[int, Kernel] = {}
        self._forms: dict[int, frozenset[Form]] = {}
        self._trouble: dict[int, str] = {}
        self._pending: set[int] = set()
        self._queue: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._crashes: queue.SimpleQueue[tuple[Record, str]] = queue.SimpleQueue()
        self._disabling = threading.Lock()
        catalog.engine.keeper = self
        threading.Thread(target=self._verify_pending, name="opyard-verify", daemon=True).start()

    def close(self) -> None:
        self._queue.put(None)
        self.sandbox.close()

    def kernel(self, record: Record) -> Kernel:
        """The same object for as long as nothing about it changes, so that its plans stay."""
        code, at = formats.decode_kernel(record.definition).code, record.revision
        if at not in self._uploaded:
            self._uploaded[at] = Uploaded(
                label_of(record), code, self.sandbox, functools.partial(self.note_crash, record)
            )
        why_not = record.disabled and f"It is disabled. {record.disabled}"
        why_not = why_not or self.sandbox.refusal(code.language) or self._trouble.get(at)
        is_pending = not why_not and at not in self._forms and not self._recall(record)
        if is_pending and at not in self._pending:
            self._pending.add(at)
            self._queue.put(record)
        forms = self._forms.get(at, frozenset())
        published = Published(record.version, at, record.is_current, forms, is_pending)
        why_not = "It is being verified on this machine." if is_pending else why_not
        last = self._kernels.get(at)
        if last is None or (last.published, last.unavailable) != (published, why_not):
            self._kernels[at] = kernel_of(record, self._uploaded[at], published, why_not)
        return self._kernels[at]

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

    def note_crash(self, record: Record, reason: str) -> None:
        """`disable_crashed` then disables it."""
        self._crashes.put((record, reason))

    def forget(self, records: Iterable[Record]) -> None:
        for at in (record.revision for record in records):
            self._kernels.pop(at, None)
            self._forms.pop(at, None)
            self._trouble.pop(at, None)
            if uploaded := self._uploaded.pop(at, None):
                uploaded.retire()

    def forgive(self, record: Record) -> None:
        """Let a kernel that crashed here, or that failed verification here, try again."""
        self._trouble.pop(record.revision, None)

    def remember(self, record: Record, forms: frozenset[Form], report: Report) -> None:
        """Keep a verdict for whenever this machine meets the record, after a restart too."""
        cache, now = self.sandbox.cpu.cache, datetime.datetime.now(datetime.UTC)
        cache.write(self._verdict(record), json.dumps(list(forms)).encode())
        dated = {**dataclasses.asdict(report), "verified": now.strftime("%Y-%m-%dT%H:%M:%SZ")}
        cache.write(self._report_file(record), json.dumps(dated).encode())

    def report(self, record: Record) -> dict[str, Any] | None:
        """Of its last verification on this machine, while the disk cache has that."""
        kept = self.sandbox.cpu.cache.read(self._report_file(record))
        return {**json.loads(kept), "version": record.version} if kept else None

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

    def _verdict(self, record: Record) -> Path:
        defined = self._catalog.defined.get(record.op_key)
        language = formats.decode_kernel(record.definition).code.language
        parts = [__version__, str(TRIALS_VERSION), self.sandbox.identity(language)]
        parts += [record.op_key, record.definition, defined.record.definition if defined else ""]
        return self.sandbox.cpu.cache.path("\n".join(parts), ".verified")

    def _report_file(self, record: Record) -> Path:
        """Equal kernels share a verdict, but each name has rivals of its own."""
        identity = f"{self._verdict(record).name}\n{record.kernel}"
        return self.sandbox.cpu.cache.path(identity, ".report")

    def _recall(self, record: Record) -> bool:
        if verdict := self.sandbox.cpu.cache.read(self._verdict(record)):
            forms = (Form(tuple(dtypes), *traits) for dtypes, *traits in json.loads(verdict))
            self._forms[record.revision] = frozenset(forms)
        return bool(verdict)

    def _verify_pending(self) -> None:
        while record := self._queue.get():
            try:
                self._verify(record, formats.decode_kernel(record.definition))
            except Exception as error:  # one kernel's trouble must not stop the others
                self._note_trouble(record, error)
            with self._progress:
                self._pending.discard(record.revision)
                self._catalog.republish([record.name])
                self._progress.notify_all()

    def _note_trouble(self, record: Record, error: Exception) -> None:
        if isinstance(error, Error) and error.status in (429, 503):  # no fault of the kernel's
            self._trouble[record.revision] = f"Its verification will be tried again. {error}"
            retry = threading.Timer(_RETRY_SECONDS, self._retry, [record])
            retry.daemon = True
            retry.start()
        else:
            self._trouble[record.revision] = f"It failed verification on this machine. {error}"
            _log.warning("The kernel %s of %s: %s", record.kernel, record.name, error)

    def _retry(self, record: Record) -> None:
        self.forgive(record)
        self._catalog.republish([record.name])

    def _verify(self, record: Record, definition: KernelDefinition) -> None:
        engine = self._catalog.engine
        op = self._catalog.settled().op(record.op_key)
        when, cases = Condition(definition.when), self.cases(op, record)
        trusts_others = not definition.as_given().cases
        with self._verifying:
            findings = verify(op, definition.code, when, cases, trusts_others, engine, self.sandbox)
        self._forms[record.revision] = findings.forms
        self.remember(record, findings.forms, plain_report(findings, op, record.kernel))

    def await_verdict(self) -> None:
        with self._progress:
            if self._pending:
                self._progress.wait(_LOOK_SECONDS)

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

    def _disable(self, record: Record, reason: str) -> None:
        _log.warning("Disabling the kernel %s of %s. %s", record.kernel, record.name, reason)
        # With the store out of reach, it is disabled on this server alone.
        self._trouble[record.revision] = f"It is disabled. {reason}"
        with contextlib.suppress(Error):
            with self._catalog.writing(SERVER) as writer:
                writer.set_disabled(record, reason)
            self.forgive(record)
        self._catalog.republish([record.name])
