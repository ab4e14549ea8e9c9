"""Routes that describe the server, and its ops as models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from opyard._core.errors import NoKernel
from opyard._core.schema import Operand
from opyard._core.version import __version__
from opyard_service.api.kserve import messages
from opyard_service.api.kserve.lookup import Model, model_named, versions_named
from opyard_service.api.kserve.messages import Query
from opyard_service.api.requests import Message
from opyard_service.api.routes.calls import poll_of
from opyard_service.api.routing import Context, Prepared, Reply, Routes
from opyard_service.compiler.support import can_run
from opyard_service.publishing.served import DATATYPES, UNLIMITED_BATCH, Layout, Port
from opyard_service.publishing.warming import takes_batches
from opyard_service.registry.op import Op

NO_KERNEL = "No kernel can run it."

_PLATFORM = "opyard"
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
)

routes = Routes()

ModelHandler = Callable[[Context, Any, Model], Reply | Prepared]


def model_route(
    table: Routes, route: str, takes: type[Message], gives: type[BaseModel], scopes: str = "read"
) -> Callable[[ModelHandler], None]:
    """Declare a route both for a model's current version and for a named one.

    `route` has a method, and what follows the model in the path.
    """
    method, _, tail = route.partition(" ")

    def declare(action: ModelHandler) -> None:
        def current(context: Context, request: Message, model: str) -> Reply | Prepared:
            return action(context, request, model_named(context, model))

        def version(
            context: Context, request: Message, model: str, version: str
        ) -> Reply | Prepared:
            return action(context, request, model_named(context, model, version))

        for handler, path in ((current, ""), (version, "/versions/{version}")):
            handler.__name__ = f"{action.__name__}_{handler.__name__}"
            handler.__doc__ = action.__doc__
            table.add(f"{method} /v2/models/{{model}}{path}{tail}", takes, gives, scopes)(handler)

    return declare


def has_kernel(context: Context, op: Op) -> bool:
    engine = context.engine
    return any(can_run(engine.registry.snapshot, op, each.kind, None) for each in engine.hardware)


@routes.add("GET /v2", Query, messages.ServerMetadata)
def server_metadata(context: Context, _: Query) -> Reply:
    """The server's version, and the extensions of the protocol that it offers."""
    return {"name": _PLATFORM, "version": __version__, "extensions": _EXTENSIONS}


@model_route(routes, "GET /ready", Query, messages.ModelReady)
def model_ready(context: Context, _: Query, model: Model) -> Reply:
    """200 if it is loaded, and some kernel can run it."""
    if not has_kernel(context, model.op):
        raise NoKernel(f"{model.op.key} is not ready. {NO_KERNEL}")
    return {"name": model.name, "ready": True}


@model_route(routes, "GET", Query, messages.ModelMetadata)
def model_metadata(context: Context, _: Query, model: Model) -> Reply:
    """Its versions, inputs and outputs."""
    schema = model.op.schema
    layout = model.layout or _own_layout(model.op, 0)
    return {
        "name": model.name,
        "versions": list(versions_named(context, model.op.name)[1]),
        "platform": _PLATFORM,
        "inputs": _metadata(layout, layout.inputs, schema.inputs),
        "outputs": _metadata(layout, layout.outputs, schema.outputs),
    }


@model_route(routes, "GET /config", Query, messages.ModelConfig)
def model_config(context: Context, _: Query, model: Model) -> Reply:
    """Its inputs and outputs, as in Triton's config.pbtxt."""
    op, layout = model.op, model.layout
    if layout is None:
        # Triton's clients cannot send an input whose only axis is the batch's.
        has_dims = all(len(each.shape or ()) > 1 for each in op.schema.inputs)
        is_batched = has_dims and takes_batches(context.catalog, op, poll_of(context))
        layout = _own_layout(op, UNLIMITED_BATCH if is_batched else 0)
    optional = {each.label for each in op.schema.inputs if each.arity == "optional"}
    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": layout.max_batch_size,
        "input": [
            {**_config(name, port), "format": port.format, "optional": name in optional}
            for name, port in layout.inputs.items()
        ],
        "output": [_config(name, port) for name, port in layout.outputs.items()],
    }


def _own_layout(op: Op, max_batch_size: int) -> Layout:
    """Of an op that is not from the repository."""

    def port(operand: Operand) -> Port:
        shape = (None,) if operand.shape is None else operand.shape[bool(max_batch_size) :]
        return Port(operand.dtype, tuple(n if isinstance(n, int) else -1 for n in shape))

    inputs = {_name(each): port(each) for each in op.schema.inputs}
    outputs = {_name(each): port(each) for each in op.schema.outputs}
    return Layout(inputs, outputs, max_batch_size, is_limited=False)


def _metadata(
    layout: Layout, ports: Mapping[str, Port], operands: Sequence[Operand]
) -> list[Reply]:
    by_name, described = {_name(each): each for each in operands}, []
    for name, port in ports.items():
        operand = by_name[name]
        traits = {
            "any_rank": operand.shape is None,
            "optional": operand.arity == "optional",
            "variadic": operand.arity == "variadic",
        }
        parameters = {trait: True for trait, holds in traits.items() if holds}
        datatype, shape = DATATYPES.get(port.dtype or "", "ANY"), layout.shape_of(port)
        tensor = {"name": name, "datatype": datatype, "shape": shape}
        described.append({**tensor, "parameters": parameters} if parameters else tensor)
    return described


def _config(name: str, port: Port) -> Reply:
    return {
        "name": name,
        # TYPE_INVALID is what Triton's config has for a type that is not set.
        "data_type": f"TYPE_{DATATYPES.get(port.dtype or '', 'INVALID')}",
        "dims": list(port.dims),
        **({} if port.reshape is None else {"reshape": {"shape": list(port.reshape)}}),
        **({"label_filename": port.label_filename} if port.label_filename else {}),
    }


def _name(operand: Operand) -> str:
    return f"{operand.name}_0" if operand.arity == "variadic" else operand.label
