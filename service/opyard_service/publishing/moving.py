"""Exporting a registry's records, and bringing in those that another server exported."""

import contextlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence

from opyard._core.dtypes import NDArray
from opyard._core.errors import AlreadyExists, Error, InvalidValue, within
from opyard._core.limits import WIDEST
from opyard._core.spec import Spec
from opyard_service.publishing import formats
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.contents import Defined
from opyard_service.publishing.kernels import check_kernel, require_native
from opyard_service.publishing.ops import check_op, require_room
from opyard_service.publishing.principals import Principal
from opyard_service.registry.definitions import check_name
from opyard_service.store.session import Record, digest_of


def export_records(catalog: Catalog) -> tuple[list[Record], dict[str, Spec]]:
    """All of them, oldest first, and the arrays that they use."""
    with catalog.store.reading() as reader:
        records = reader.records()
    catalog.refresh()  # it is the catalog that will be asked for the arrays
    arrays: dict[str, Spec] = {}
    for record in records:
        with _about(record):
            arrays |= formats.arrays_of(record.definition)
    return records, arrays


def import_records(
    catalog: Catalog,
    author: Principal,
    records: Sequence[Record],
    arrays: Sequence[NDArray],
    reserved: Sequence[str],
) -> int:
    """All or none, with their version numbers. Gives how many were not here already.

    Kernels are verified afterwards, as on any machine that meets them for the first time. The ops
    in `reserved` first take their short names, where this server's own have not.
    """
    by_digest = {digest_of(array): array for array in arrays}
    _check_whole(records)
    added = 0
    with catalog.writing(author) as writer:
        for name in dict.fromkeys(reserved):
            check_name(name, "an op", WIDEST)
            if catalog.short_names.owner(name) != name:
                writer.reserve(name)
        known = ChainMap[str, Defined]({}, catalog.defined)
        for record in records:
            with _about(record):
                if not f"{record.name}{record.kernel}".isprintable():
                    raise InvalidValue("its name is damaged.")
                if not writer.may_have(record):
                    raise AlreadyExists("this server has used that version for something else.")
                here = catalog.versions(record.name, record.kind, record.kernel, record.op_version)
                if any(each.version == record.version for each in here):
                    continue
                _check(catalog, record, known)
                used = formats.arrays_of(record.definition)
                for digest, spec in used.items():
                    if digest not in by_digest or Spec.of(by_digest[digest]) != spec:
                        raise InvalidValue(f"its array {digest[:12]} is missing or damaged.")
                is_outdated = any(r.is_current and r.version > record.version for r in here)
                kept = record._replace(is_current=record.is_current and not is_outdated)
                writer.add(kept, {digest: by_digest[digest] for digest in used}, "imported")
                added += 1
    return added


def _check_whole(records: Sequence[Record]) -> None:
    currents = Counter[tuple[object, ...]]()
    for record in records:
        currents[record.name, record.kind, record.kernel, record.op_version] += record.is_current
    versions = {(each.name, each.kind, each.kernel, each.version) for each in records}
    if len(versions) < len(records) or set(currents.values()) - {1}:
        raise InvalidValue(
            "The export is damaged: each thing has one current version, and no twins."
        )


def _check(catalog: Catalog, record: Record, known: ChainMap[str, Defined]) -> None:
    if record.kind == "kernel":
        require_native(catalog)
        snapshot = catalog.engine.registry.snapshot
        op = known[record.op_key].op if record.op_key in known else snapshot.op(record.op_key)
        if op.key != record.op_key:
            raise InvalidValue(f"it names no version of {op.name}.")
        check_kernel(catalog, op, record.kernel, formats.decode_kernel(record.definition))
    elif record.kernel or record.op_version:
        raise InvalidValue("only a kernel belongs to an op.")
    elif record.kind == "op":
        if catalog.is_built_in(record.name):
            raise AlreadyExists("on this server, that name comes from a plugin.")
        definition = formats.decode_op(record.definition)
        known[record.op_key] = catalog.define(record, definition, known)
        require_room(catalog)
        check_op(known[record.op_key], definition)
    else:
        check_name(record.name, "an array", WIDEST)
        if len(formats.arrays_of(record.definition)) != 1 or not record.is_current:
            raise InvalidValue("it is not one array.")
        if catalog.versions(record.name, "array"):
            raise AlreadyExists("this server has another array of that name.")


@contextlib.contextmanager
def _about(record: Record) -> Iterator[None]:
    """Name the record in any error that reading its definition raises."""
    label = f"The {record.label}"
    try:
        yield
    except Error as error:
        raise within(label, error) from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidValue(f"{label} is damaged: {error!r}.") from None
