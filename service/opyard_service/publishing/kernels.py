"""Publishing, rolling back, disabling and removing kernels."""

import dataclasses
import re
import reprlib
from collections.abc import Callable, Sequence

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import AlreadyExists, InvalidValue, LimitExceeded, Rejected, Unauthorized
from opyard._core.reports import Report
from opyard._core.schema import EXPANSION
from opyard._core.spec import Spec
from opyard._core.wire.literals import as_literal
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.publishing import formats
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.formats import KernelDefinition, StoredCase
from opyard_service.publishing.principals import Principal
from opyard_service.publishing.verification.cases import Case
from opyard_service.publishing.versions import chosen, earlier, removable
from opyard_service.registry.conditions import Condition
from opyard_service.registry.facts import facts_of, names_for
from opyard_service.registry.op import Op
from opyard_service.store.session import Record, digest_of

MAX_KERNEL_VERSIONS = 1000
"""For each op."""

_NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}", re.ASCII)


def register_kernel(
    catalog: Catalog,
    author: Principal,
    op: Op,
    name: str,
    definition: KernelDefinition,
    cases: Sequence[Case],
    *,
    replace: bool,
    dry_run: bool,
    has_left: Callable[[], bool],
) -> Report:
    kernel_loader, engine = catalog.kernel_loader, catalog.engine
    require_native(catalog)
    if refusal := kernel_loader.sandbox.refusal(definition.code.language):
        raise Rejected(f"This server cannot verify such a kernel. {refusal}")
    when = check_kernel(catalog, op, name, definition)
    checks = cases or _inherited(catalog, op, when)
    arrays: dict[str, NDArray] = {}
    kept = [_stored(each, arrays) for each in checks]
    stored = dataclasses.replace(definition, cases=kept, inherits=bool(checks and not cases))
    text = formats.encode_kernel(stored, {digest: Spec.of(x) for digest, x in arrays.items()})
    record = Record(op.name, "kernel", name, 0, op.version or 0, text)
    if not dry_run:
        _existing(catalog, record, replace=replace)

    with kernel_loader.verifying(CallContext(has_left=has_left, owner=author.owner)):
        examined = _same(catalog, record, replace=replace) or record
        report = kernel_loader.examine(examined, op, checks, keep=not dry_run)
    if dry_run:
        return report
    with catalog.writing(author) as writer:
        engine.registry.snapshot.op(op.key)  # it may have been removed meanwhile
        if same := _existing(catalog, record, replace=replace):
            disabled = ["It is disabled, until enable_kernel."] * bool(same.disabled)
            return dataclasses.replace(
                report, version=same.version, notes=[*report.notes, *disabled]
            )
        record = record._replace(version=writer.next_version(op.name, "kernel", name))
        writer.add(record, arrays)
    return dataclasses.replace(report, version=record.version)


def require_native(catalog: Catalog) -> None:
    if not catalog.kernel_loader.sandbox.is_allowed:
        detail = "Kernels from clients are off. Start the server with --allow-native-kernels."
        raise Unauthorized(detail, status=403)


def require_call_of_its_own(op: Op) -> None:
    if reason := op.why_inlined():
        raise Rejected(
            f"{op.name} can have no kernel, since a kernel gets only its inputs, and outputs whose "
            f"shapes follow from theirs. {reason}"
        )


def check_kernel(catalog: Catalog, op: Op, name: str, definition: KernelDefinition) -> Condition:
    if not _NAME.fullmatch(name):
        raise InvalidValue(
            f"{reprlib.repr(name)} cannot name a kernel. Use up to 64 letters, digits and _.-"
        )
    kernels = catalog.engine.registry.snapshot.kernels.get(op.key, ())
    if name == EXPANSION or any(each.name == name and not each.published for each in kernels):
        raise AlreadyExists(f"{op.name} has a built-in kernel {name}. Choose another name.")
    if len(kernels) >= MAX_KERNEL_VERSIONS:
        raise LimitExceeded(f"An op has at most {MAX_KERNEL_VERSIONS:,} versions of kernels.")
    if op.cpu_only and definition.code.device != "cpu":
        raise Rejected(f"{op.name} is cpu_only.")
    when, known = Condition(definition.when), names_for(op)
    used = when.names.union(*(each.names for each in definition.code.expressions.values()))
    if unknown := used - known:
        simple = ", ".join(sorted(name for name in known if "." not in name))
        tensors = ", ".join(x.name for x in (*op.schema.inputs, *op.schema.outputs))
        raise Rejected(
            f"{op.name} has nothing named {min(unknown)!r}. It has {simple}, "
            f"and the dtype, ndim, size and shape of {tensors}."
        )
    return when


def kernel_versions(catalog: Catalog, op: Op, spelled: str) -> list[Record]:
    return catalog.versions(op.name, "kernel", spelled.partition("@")[0], op.version or 0)


def roll_back_kernel(
    catalog: Catalog,
    author: Principal,
    op: Op,
    name: str,
    to: int | None,
    request_id: int | str | None,
) -> None:
    with catalog.writing(author) as writer:
        if writer.is_repeat(request_id, op.name, name):
            return
        target = earlier(kernel_versions(catalog, op, name), name, to, _what(op))
        if not target.is_current:
            writer.make_current(target)


def switch_kernel(catalog: Catalog, author: Principal, op: Op, spelled: str, *, on: bool) -> None:
    with catalog.writing(author) as writer:
        record = chosen(kernel_versions(catalog, op, spelled), spelled, _what(op))
        if on:
            catalog.kernel_loader.forgive(record)
        if on == bool(record.disabled):
            writer.set_disabled(record, None if on else f"{author.name} disabled it.")
    catalog.republish([op.name])


def remove_kernel(catalog: Catalog, author: Principal, op: Op, spelled: str) -> None:
    with catalog.writing(author) as writer:
        writer.remove(removable(kernel_versions(catalog, op, spelled), spelled, _what(op)))


def _what(op: Op) -> str:
    return f"for {op.key} a kernel"


def _existing(catalog: Catalog, record: Record, *, replace: bool) -> Record | None:
    """The current version, if this is the same kernel again."""
    if same := _same(catalog, record, replace=replace):
        return same
    if (current := _current(catalog, record)) and not replace and not catalog.was_carried(current):
        raise AlreadyExists(
            f"{record.op_key} already has another kernel {record.kernel}, by {current.author}. "
            "Pass replace=True to add a version."
        )
    return None


def _same(catalog: Catalog, record: Record, *, replace: bool) -> Record | None:
    """Giving no priority asks for no change, unless the kernel is to be replaced."""
    if (current := _current(catalog, record)) is None or _is_left_behind(catalog, current):
        return None
    old, new = (formats.decode_kernel(x.definition).as_given() for x in (current, record))
    if new.measured and not replace:
        new = dataclasses.replace(new, priority=old.priority, measured=old.measured)
    # As text, a NaN equals itself.
    return current if formats.encode_kernel(old, {}) == formats.encode_kernel(new, {}) else None


def _current(catalog: Catalog, record: Record) -> Record | None:
    versions = catalog.versions(record.name, "kernel", record.kernel, record.op_version)
    return next((each for each in versions if each.is_current), None)


def _is_left_behind(catalog: Catalog, record: Record) -> bool:
    """Whether it was written for an earlier version of its op, and may not suit this one."""
    return bool(record.disabled) and catalog.was_carried(record)


def _inherited(catalog: Catalog, op: Op, when: Condition) -> list[Case]:
    """For an op with no reference: the cases of its newest kernel that has any that apply."""
    if op.version and op.uses is None:
        for record in reversed(catalog.records.get(op.name, ())):
            is_ours = record.kind == "kernel" and record.op_key == op.key
            if is_ours and not _is_left_behind(catalog, record):
                cases = catalog.kernel_loader.cases(op, record)
                if admitted := [c for c in cases if not when.first_unmet(facts_of(c.call))]:
                    return admitted
    return []


def _stored(case: Case, arrays: dict[str, NDArray]) -> StoredCase:
    def kept(array: NDArray) -> str:
        arrays[digest := digest_of(array := np.asarray(array, order="C"))] = array
        return digest

    inputs = [None if each is None else kept(each) for each in case.inputs]
    attrs = {name: as_literal(value) for name, value in case.call.attrs.items()}
    return StoredCase(inputs, attrs, list(map(kept, case.expected)))
