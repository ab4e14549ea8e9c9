"""One version of a stored kernel on this machine: its checks, its timings, and its declaration."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opyard_service.native.sandbox import Sandbox
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing import formats
from opyard_service.publishing.checks.checker import Checker
from opyard_service.publishing.checks.references import References
from opyard_service.registry.call_classes import CallClass, class_of
from opyard_service.registry.declarations import Kernel, Published
from opyard_service.registry.forms import Form
from opyard_service.registry.op import Call
from opyard_service.registry.timings import Timings
from opyard_service.store.session import Record

MOST_FAILED_CLASSES = 64
"""For each kernel. One that is forgotten is checked again."""


def label_of(record: Record) -> str:
    return f"{record.kernel}@{record.version} of {record.op_key}"


def kernel_of(
    record: Record,
    checker: Checker,
    references: References,
    published: Published,
    unavailable: str | None,
) -> Kernel:
    definition = formats.decode_kernel(record.definition)
    return Kernel(
        op=record.op_key,
        origin=record.author,
        when=definition.when,
        name=record.kernel,
        device=definition.code.device,
        build=functools.partial(checker.plan, references, published.timings),
        priority=definition.priority,
        unavailable=unavailable,
        published=published,
    )


class TimingsBeside(NamedTuple):
    rivals: Sequence[Record]
    """The other kernels of its op that could run in its place."""
    timings: Timings


class StoredKernel:
    def __init__(
        self,
        record: Record,
        sandbox: Sandbox,
        on_crash: Callable[[Record, str], None],
        on_mismatch: Callable[[Record, Call], None],
    ) -> None:
        self.definition = formats.decode_kernel(record.definition)
        crashed = functools.partial(on_crash, record)
        self.uploaded = Uploaded(label_of(record), self.definition.code, sandbox, crashed)
        self.checker = Checker(self.uploaded, functools.partial(on_mismatch, record))
        self.forms: frozenset[Form] | None = None
        """Once it has been verified here."""
        self.trouble: str | None = None
        """Why this machine alone gives it no calls."""
        self.failed: dict[CallClass, str] = {}
        """With the call that showed each."""
        self.timed: TimingsBeside | None = None
        self.kernel: Kernel | None = None
        """As it was last published."""

    def note_failed(self, call: Call) -> None:
        newest = [*self.failed.items(), (class_of(call), str(call))][-MOST_FAILED_CLASSES:]
        self.failed = dict(newest)

    def forgive(self) -> None:
        self.trouble, self.failed = None, {}
        self.checker.forgive()
