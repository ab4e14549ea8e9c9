"""Which op a model's name and version mean."""

import reprlib
from typing import NamedTuple

from opyard._core.errors import InvalidValue, NotFound, Unavailable
from opyard._core.schema import unknown_op
from opyard_service.api.routing import Context
from opyard_service.publishing.served import REPOSITORY, Entry, Layout
from opyard_service.registry.op import Op

_PREFIX = f"{REPOSITORY}."


class Model(NamedTuple):
    """One version of an op, as KServe's callers know it."""

    name: str
    version: str
    op: Op
    layout: Layout | None = None
    """If it is from the repository."""


def model_named(context: Context, name: str, version: str | None = None) -> Model:
    current, known = versions_named(context, name)
    if version is None:
        return current
    if version not in known:
        raise NotFound(f"{name} has no version {reprlib.repr(version)}, only {', '.join(known)}.")
    return known[version]


def versions_named(context: Context, name: str) -> tuple[Model, dict[str, Model]]:
    """Of a model that is loaded: the current one, and all."""
    served = context.catalog.served
    if (own := repository_name(context, name)) is None:
        op = op_named(context, name)
        current, known = Model(op.name, str(op.version or 1), op), versions_of(context, op)
    else:
        known = versions_in_repository(context, own, entry := served.entries[own])
        if not (entry.versions or entry.failure):
            raise Unavailable(f"{own} is still being loaded.")
        if not known:
            raise NotFound(f"{own} is not loaded. {entry.failure or 'Its op was removed.'}")
        current = [*known.values()][-1]
    if current.op.name in served.unloaded:
        raise NotFound(f"{current.name} has been unloaded.")
    return current, known


def repository_name(context: Context, name: str) -> str | None:
    """The repository's names come first, so that its callers need change nothing."""
    entries = context.catalog.served.entries
    own = name if name in entries else name.removeprefix(_PREFIX)
    if own not in entries:
        return None
    if not context.may_read(_PREFIX + own):
        raise NotFound(unknown_op(name, context.visible.public_ops))
    return own


def op_named(context: Context, name: str) -> Op:
    """Triton has no namespaces, so its callers may leave one out."""
    snapshot, catalog = context.visible, context.catalog
    meant = [name] if name in snapshot.ops else catalog.meanings(name) or [name]
    if len(meant) > 1:
        raise InvalidValue(f"{name} could be {' or '.join(meant[:8])}. Say which.")
    if meant[0] != name and meant[0] not in snapshot.ops:
        if not context.may_read(meant[0]):
            raise NotFound(unknown_op(name, snapshot.public_ops))
        raise NotFound(f"{name} is short for {meant[0]}, which was removed. Give a full name.")
    if is_the_repositorys(context, op := snapshot.op(meant[0])):
        raise NotFound(f"{name} is not in the model repository.")
    return op


def is_the_repositorys(context: Context, op: Op) -> bool:
    """Such an op is served only as far as the folder has it."""
    return bool(context.catalog.served.folder) and op.name.startswith(_PREFIX)


def versions_of(context: Context, op: Op) -> dict[str, Model]:
    ops = context.visible.ops
    keys = (f"{op.name}@{record.version}" for record in context.catalog.versions(op.name, "op"))
    found = [ops[key] for key in keys if key in ops] or [op]
    models = (Model(op.name, str(each.version or 1), each) for each in found)
    return {each.version: each for each in models}


def versions_in_repository(context: Context, name: str, entry: Entry) -> dict[str, Model]:
    ops = context.visible.ops
    return {
        version: Model(name, version, ops[key], layout)
        for version, (key, layout) in entry.versions.items()
        if key in ops
    }
