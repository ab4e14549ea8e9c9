"""Triton's repository extension: the index, loading and unloading."""

from collections.abc import Iterator

from opyard._core.errors import InvalidValue
from opyard_service.api import replies
from opyard_service.api.kserve import lookup, messages
from opyard_service.api.kserve.lookup import Model
from opyard_service.api.kserve.messages import IndexRequest, LoadRequest
from opyard_service.api.kserve.models import NO_KERNEL, has_kernel
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.publishing.repository import loading
from opyard_service.publishing.served import REPOSITORY
from opyard_service.publishing.warming import is_model

routes = Routes()


@routes.add("POST /v2/repository/index", IndexRequest, messages.RepositoryIndex)
def repository_index(context: Context, request: IndexRequest) -> list[Reply]:
    """Every version of every op: the repository's models, other models, and then the rest."""
    entries = [*_of_repository(context)]
    ops = (
        x for x in context.visible.public_ops.values() if not lookup.is_the_repositorys(context, x)
    )
    served = context.catalog.served
    shown = (op for op in ops if op.name not in served.entries)
    for op in sorted(shown, key=lambda op: (not is_model(op), not op.version)):
        entries += (_entry(context, each) for each in lookup.versions_of(context, op).values())
    return [each for each in entries if each["state"] == "READY" or not request.ready]


@routes.add("POST /v2/repository/models/{model}/load", LoadRequest, replies.Empty, "write")
def load_model(context: Context, request: LoadRequest, model: str) -> Reply:
    """Warm a model, and serve it if it was unloaded. One of the repository is read again."""
    if any(key == "config" or key.startswith("file:") for key in request.parameters or ()):
        raise InvalidValue(
            "A load's own config and files are not offered. Change the repository's, or push it."
        )
    catalog = context.catalog
    own = lookup.repository_name(context, model)
    if own is None and catalog.served.folder and model in loading.names_in(catalog.served.folder):
        own = model
    if own is not None:
        author = context.writer_of(f"{REPOSITORY}.{own}")
        loading.load_from_repository(catalog, author, own, context.has_left)
    else:
        op = lookup.op_named(context, model)
        context.writer_of(op.name)
        loading.load(catalog, op, context.has_left)
    return {}


@routes.add("POST /v2/repository/models/{model}/unload", LoadRequest, replies.Empty, "write")
def unload_model(context: Context, _: LoadRequest, model: str) -> Reply:
    """Free its memory, and refuse its KServe calls until a load or a restart. It stays stored."""
    own = lookup.repository_name(context, model)
    name = lookup.op_named(context, model).name if own is None else f"{REPOSITORY}.{own}"
    context.writer_of(name)
    loading.unload(context.catalog, name)
    return {}


def _of_repository(context: Context) -> Iterator[Reply]:
    """With the folders that have come since the start, which a load would take."""
    served = context.catalog.served
    entries = served.entries
    for name in sorted({*entries, *(loading.names_in(served.folder) if served.folder else ())}):
        if not context.may_read(f"{REPOSITORY}.{name}"):
            continue
        entry = entries.get(name)
        if entry and (models := lookup.versions_in_repository(context, name, entry)):
            yield from (_entry(context, each) for each in models.values())
        elif entry and not (entry.versions or entry.failure):
            yield {"name": name, "state": "LOADING"}
        else:
            reason = (entry and entry.failure) or "unloaded"
            yield {"name": name, "state": "UNAVAILABLE", "reason": reason}


def _entry(context: Context, model: Model) -> Reply:
    entry = {"name": model.name, "version": model.version}
    if model.op.name in context.catalog.served.unloaded:
        return {**entry, "state": "UNAVAILABLE", "reason": "unloaded"}
    if not has_kernel(context, model.op):
        return {**entry, "state": "UNAVAILABLE", "reason": NO_KERNEL}
    return {**entry, "state": "READY"}
