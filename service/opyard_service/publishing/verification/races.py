"""Repeating a threaded kernel's trials at several counts of threads, made to interleave."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opyard._core.errors import Rejected
from opyard_service.native.code import Code
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing.verification.checks import Checks, NoReference, Unaffordable
from opyard_service.publishing.verification.failures import Failure
from opyard_service.publishing.verification.harness import Harness
from opyard_service.publishing.verification.ledger import Ledger
from opyard_service.publishing.verification.priorities import weight
from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Call, Op
from opyard_service.runtime.engine import Engine

_THREADS = (2, 3, 8)
_STARTS_THREADS = re.compile(r"\bomp\b|\bpthread_create\b|\bthrd_create\b")
_MODEST_ELEMENTS = 2**12


class Passed(NamedTuple):
    call: Call
    repeat: Callable[[Checks], None]


def check_threads(
    op: Op,
    code: Code,
    passed: Sequence[Passed],
    trusts_others: bool,
    engine: Engine,
    sandbox: Sandbox,
) -> Iterator[str]:
    """Raises `Rejected`. A failure only with more threads than this server has is a note, since the
    author may have sized the scratch for this server."""
    if code.device != "cpu" or not _STARTS_THREADS.search(code.source):
        return
    own, chosen = sandbox.cpu.threads, _chosen(passed)
    for threads in sorted({*_THREADS, own} - {1}):
        for _, repeat in chosen:
            try:
                with (
                    contextlib.closing(Harness(code, sandbox, interleaved=threads)) as harness,
                    contextlib.suppress(NoReference, Unaffordable),
                ):
                    repeat(Checks(op, trusts_others, engine, harness, Ledger()))
            except Rejected as error:
                yield f"It was not tried for races. {error}"
                return
            except Failure as failure:
                if failure.is_hang:  # this build is many times slower
                    yield f"It was not tried for races with {threads} threads or more: too slow."
                    return
                if failure.is_drift:
                    continue
                if threads <= max(own, 2):
                    raise Rejected(
                        f"{failure}\nThat was with {threads} threads that were made to interleave. "
                        "Do they write to the same variable, or to the same part of the scratch?"
                    ) from None
                elsewhere = f"With {threads} threads, as another server may have"
                yield f"{elsewhere}, it fails {failure.summary}"
                return


def _chosen(passed: Sequence[Passed]) -> list[Passed]:
    """Of one set of dtypes, and so one build: the largest, since a kernel may start threads only
    for those, and a modest one, on which one lost term shows."""
    if not passed:
        return []
    typical = max(passed, key=lambda each: weight(each.call))
    alike = [each for each in passed if form_of(each.call).dtypes == form_of(typical.call).dtypes]
    modest = [each for each in alike if _size(each) <= _MODEST_ELEMENTS] or [typical]
    chosen = [max(modest, key=lambda each: weight(each.call)), typical, max(alike, key=_size)]
    return list({id(each): each for each in chosen}.values())


def _size(trial: Passed) -> int:
    return max(spec.size for spec in (*trial.call.given, *trial.call.outputs))
