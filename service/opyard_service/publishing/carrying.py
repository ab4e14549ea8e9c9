"""Carrying an op's kernels over to the version that replaces it.

They are copied in the write that adds the version, so no crash loses them. A copy is then like any
kernel that a machine meets for the first time: it gets no calls until it has been verified there.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opyard._core.errors import Error, Unauthorized
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.publishing import formats
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.kernels import check_kernel, require_call_of_its_own
from opyard_service.publishing.principals import Principal
from opyard_service.registry.op import Op
from opyard_service.store.session import Record, Writer

_LEFT_BEHIND = "It was not carried over"
"""How the reason starts, if a copy is disabled for what the next version may mend."""

_log = logging.getLogger("opyard")


class Carried(NamedTuple):
    """What became of one kernel."""

    name: str
    version: int | None
    """Of its copy, if it has one."""
    reason: str | None = None
    """Why it gets no calls of the new version."""


def copy_kernels(
    catalog: Catalog, author: Principal, writer: Writer, old: Record, op: Op, *, is_alike: bool
) -> list[Carried]:
    """From `old` to `op`, which with `is_alike` differs only in its doc. They keep their order."""
    of_old = (x for x in catalog.records[old.name] if x.kind == "kernel" and x.op_key == old.op_key)
    copies = []
    for record in (each for each in of_old if each.is_current):
        try:
            require_call_of_its_own(op)
            check_kernel(catalog, op, record.kernel, formats.decode_kernel(record.definition))
        except Error as error:
            copies.append(Carried(record.kernel, None, str(error)))
            continue
        version = writer.next_version(op.name, "kernel", record.kernel)
        disabled = _why_disabled(author, record, op, is_alike=is_alike)
        copy = record._replace(version=version, op_version=op.version or 0, disabled=disabled)
        writer.carry_over(record, copy)
        copies.append(Carried(record.kernel, version))
    return copies


def await_verdicts(
    catalog: Catalog, op: Op, copies: Sequence[Carried], has_left: Callable[[], bool]
) -> list[Carried]:
    """Once they are written. One that fails here is disabled on every replica."""
    context = CallContext(has_left=has_left)
    outcomes = [_verified(catalog, op, each, context) for each in copies]
    for name, _, reason in (each for each in outcomes if each.reason):
        _log.warning("The kernel %s gets no calls of %s. %s", name, op.key, reason)
    return outcomes


def _why_disabled(author: Principal, record: Record, op: Op, *, is_alike: bool) -> str | None:
    """An op decides what buffers a kernel's code is given, and in which order. So only an author
    who could publish the kernel may give it another op."""
    try:
        author.require(frozenset({"kernel"}))
    except Unauthorized:
        if record.disabled or is_alike:
            return record.disabled
        return (
            f"{_LEFT_BEHIND} to {op.key}, since {author.name} lacks the scope kernel. "
            "enable_kernel verifies it."
        )
    return None if (record.disabled or "").startswith(_LEFT_BEHIND) else record.disabled


def _verified(catalog: Catalog, op: Op, copy: Carried, context: CallContext) -> Carried:
    if copy.reason:
        return copy
    for record in catalog.versions(op.name, "kernel", copy.name, op.version or 0):
        if record.version == copy.version:
            catalog.kernel_loader.disable_if_rejected(
                record, f"{_LEFT_BEHIND} to {op.key}.", context
            )
    for kernel in catalog.settled().kernels.get(op.key, ()):
        if kernel.is_named(f"{copy.name}@{copy.version}"):
            return copy._replace(reason=kernel.unavailable)
    return copy._replace(version=None, reason="It has been removed.")
