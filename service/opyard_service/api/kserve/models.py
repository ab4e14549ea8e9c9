"""Routes that describe the server, and its ops as models."""

import reprlib
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from opyard._core.errors import InvalidValue, NoKernel, NotFound
from opyard._core.schema import Operand, Schema
from opyard._core.version import __version__
from opyard_service.api.kserve import messages
from opyard_service.api.kserve.messages import DATATYPES, IndexRequest, Query
from opyard_service.api.requests import Message
from opyard_service.api.routing import Context, Prepared, Reply, Routes
from opyard_service.compiler.support import can_run
from opyard_service.registry.op import Op

_PLATFORM = "opyard"
_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "parameters")
_NOT_READY = "No kernel can run it."

routes = Routes()

ModelHandler = Callable[[Context, Any, Op], Reply | Prepared]


def model_route(
    table: Routes, route: str, takes: type[Message], gives: type[BaseModel], scopes: str = "read"
) -> Callable[[ModelHandler], None]:
    """Declare a route both for a model's current version and for a named one.

    `route` has a method, and what follows the model in the path.
    """
    method, _, tail = route.partition(" ")

    def declare(action: ModelHandler) -> None:
        def current(context: Context, request: Message, model: str) -> Reply | Prepared:
            return action(context, request, _named(context, model))

        def version(
            context: Context, request: Message, model: str, version: str
        ) -> Reply | Prepared:
            known = _versions(context, _named(context, model))
            if version not in known:
                raise NotFound(
                    f"{model} has no version {reprlib.repr(version)}, only {', '.join(known)}."
                )
            return action(context, request, known[version])

        for handler, path in ((current, ""), (version, "/versions/{version}")):
            handler.__name__ = f"{action.__name__}_{handler.__name__}"
            handler.__doc__ = action.__doc__
            table.add(f"{method} /v2/models/{{model}}{path}{tail}", takes, gives, scopes)(handler)

    return declare


def version_of(schema: Schema) -> str:
    return str(schema.version or 1)


def _named(context: Context, model: str) -> Op:
    """Triton has no namespaces, so its callers may leave one out."""
    snapshot = context.engine.registry.snapshot
    if model in snapshot.ops or not (names := context.catalog.meanings(model)):
        return snapshot.op(model)
    if len(names) > 1:
        raise InvalidValue(f"{model} could be {' or '.join(names[:8])}. Say which.")
    if names[0] != model and names[0] not in snapshot.ops:
        raise NotFound(f"{model} is short for {names[0]}, which was removed. Give a full name.")
    return snapshot.op(names[0])


def _versions(context: Context, op: Op) -> dict[str, Op]:
    ops = context.engine.registry.snapshot.ops
    keys = (f"{op.name}@{record.version}" for record in context.catalog.versions(op.name, "op"))
    found = [ops[key] for key in keys if key in ops] or [op]
    return {version_of(each.schema): each for each in found}


def _is_ready(context: Context, op: Op) -> bool:
    engine = context.engine
    return any(can_run(engine.registry.snapshot, op, each.kind, None) for each in engine.hardware)


@routes.add("GET /v2", Query, messages.ServerMetadata)
def server_metadata(context: Context, _: Query) -> Reply:
    """The server's version, and the extensions of the protocol that it offers."""
    return {"name": _PLATFORM, "version": __version__, "extensions": _EXTENSIONS}


@routes.add("POST /v2/repository/index", IndexRequest, messages.RepositoryIndex)
def repository_index(context: Context, request: IndexRequest) -> list[Reply]:
    """Every version of every op."""
    entries = []
    for op in context.engine.registry.snapshot.public_ops.values():
        for version, each in _versions(context, op).items():
            entry = {"name": op.name, "version": version}
            if _is_ready(context, each):
                entries.append({**entry, "state": "READY"})
            elif not request.ready:
                entries.append({**entry, "state": "UNAVAILABLE", "reason": _NOT_READY})
    return entries


@model_route(routes, "GET /ready", Query, messages.ModelReady)
def model_ready(context: Context, _: Query, op: Op) -> Reply:
    """200 if some kernel can run it."""
    if not _is_ready(context, op):
        raise NoKernel(f"{op.key} is not ready. {_NOT_READY}")
    return {"name": op.name, "ready": True}


@model_route(routes, "GET", Query, messages.ModelMetadata)
def model_metadata(context: Context, _: Query, op: Op) -> Reply:
    """Its versions, inputs and outputs."""
    return {
        "name": op.name,
        "versions": list(_versions(context, op)),
        "platform": _PLATFORM,
        "inputs": list(map(_metadata, op.schema.inputs)),
        "outputs": list(map(_metadata, op.schema.outputs)),
    }


@model_route(routes, "GET /config", Query, messages.ModelConfig)
def model_config(context: Context, _: Query, op: Op) -> Reply:
    """Its inputs and outputs, as in Triton's config.pbtxt."""
    inputs = [
        {**_config(each), "format": "FORMAT_NONE", "optional": each.arity == "optional"}
        for each in op.schema.inputs
    ]
    return {
        "name": op.name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,
        "input": inputs,
        "output": list(map(_config, op.schema.outputs)),
    }


def _metadata(operand: Operand) -> Reply:
    traits = {
        "any_rank": operand.shape is None,
        "optional": operand.arity == "optional",
        "variadic": operand.arity == "variadic",
    }
    parameters = {name: True for name, holds in traits.items() if holds}
    return {
        "name": _name(operand),
        "datatype": DATATYPES.get(operand.dtype or "", "ANY"),
        "shape": _dims(operand),
        **({"parameters": parameters} if parameters else {}),
    }


def _config(operand: Operand) -> Reply:
    # TYPE_INVALID is what Triton's config has for a type that is not set.
    data_type = f"TYPE_{DATATYPES.get(operand.dtype or '', 'INVALID')}"
    return {"name": _name(operand), "data_type": data_type, "dims": _dims(operand)}


def _name(operand: Operand) -> str:
    return f"{operand.name}_0" if operand.arity == "variadic" else operand.label


def _dims(operand: Operand) -> list[int]:
    shape = (None,) if operand.shape is None else operand.shape
    return [length if isinstance(length, int) else -1 for length in shape]
