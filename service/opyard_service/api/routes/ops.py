"""Routes that write ops."""

import json
from collections.abc import Mapping

from opyard._core.dtypes import NDArray
from opyard._core.errors import LimitExceeded
from opyard._core.wire.graphs import decode_graph
from opyard._core.wire.literals import checked_text, decode_literal
from opyard_service.api import replies
from opyard_service.api.requests import Message, OpDeclaration, Rollback
from opyard_service.api.routes.queries import describe_op
from opyard_service.api.routes.tensors import host_array
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.publishing import ops
from opyard_service.publishing.principals import Principal
from opyard_service.registry.definitions import OpDefinition

MAX_DEFAULTS_BYTES = 16_384

routes = Routes()


@routes.add("PUT /v1/ops/{op}", OpDeclaration, replies.RegisteredOp, "write")
def register_op(context: Context, declaration: OpDeclaration, op: str) -> Reply:
    """Register an op by its signature, its body or both. Doing so again changes nothing."""
    author = context.writer_of(op)
    attrs = {name: decode_literal(default) for name, default in declaration.attrs.items()}
    if len(json.dumps(attrs, default=repr)) > MAX_DEFAULTS_BYTES:
        raise LimitExceeded(f"An op's defaults have at most {MAX_DEFAULTS_BYTES} bytes.")
    body = None if declaration.body is None else decode_graph(declaration.body)
    if body and (limit := author.owner.reads):
        limit.require_ops(context.engine.registry.snapshot, body.op_names)
    ids = set(body.variable_ids) if body else ()
    captured = {id: host_array(context, {"id": id}) for id in ids}
    doc = checked_text(declaration.doc)
    definition = OpDefinition(
        declaration.signature, declaration.inputs, attrs, doc, body, no_grad=declaration.no_grad
    )
    return registered(context, author, op, definition, captured, replace=declaration.replace)


def registered(
    context: Context,
    author: Principal,
    op: str,
    definition: OpDefinition,
    captured: Mapping[str, NDArray],
    *,
    replace: bool,
) -> Reply:
    """Register an op or a model, and give the reply."""
    carried = ops.register_op(
        context.catalog,
        author,
        op,
        definition,
        captured,
        replace=replace,
        has_left=context.has_left,
    )
    return {**describe_op(context, Message(), op), "kernels": [x._asdict() for x in carried]}


@routes.add("POST /v1/ops/{op}/rollback", Rollback, replies.OpDetails, "write")
def roll_back_op(context: Context, rollback: Rollback, op: str) -> Reply:
    """Make another version the one that the op's bare name means."""
    ops.roll_back_op(context.catalog, context.writer_of(op), op, rollback.to, rollback.request_id)
    return describe_op(context, Message(), op)


@routes.add("DELETE /v1/ops/{op}", Message, replies.Empty, "write")
def remove_op(context: Context, _: Message, op: str) -> Reply:
    """Remove an op and its kernels, or with `name@3` one version. No other op may use it."""
    ops.remove_op(context.catalog, context.writer_of(op), op)
    return {}
