"""Routes that read and write the registries, and the one that describes the server."""

import dataclasses
import json
from typing import Any

import opyard
from opyard._dtypes import as_dtype, name_of
from opyard._errors import AlreadyExists, InvalidValue, LimitExceeded, Rejected
from opyard._spec import MAX_RANK
from opyard._wire.frames import MAX_HEADER_BYTES
from opyard._wire.graphs import MAX_NODES
from opyard._wire.literals import checked_text, decode_literal
from opyard_service.api import replies
from opyard_service.api.bodies import MAX_JSON_BYTES, MAX_MSGPACK_BYTES
from opyard_service.api.requests import KernelQuery, Message, OpDeclaration, OpQuery
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.compiler.support import can_run, may_take
from opyard_service.devices.device import Device
from opyard_service.devices.queue import MAX_WAITERS
from opyard_service.registry.declarations import Adaptation, Expander, Function
from opyard_service.registry.gufunc import op_from_metadata, same_metadata
from opyard_service.registry.op import Op
from opyard_service.registry.snapshot import Snapshot

MAX_OPS = 10_000
MAX_DEFAULTS_BYTES = 16_384

routes = Routes()


@routes.add("GET /v1/server", Message, replies.Server)
def describe_server(context: Context, _: Message) -> Reply:
    """The version, devices, compilers and limits."""
    engine = context.engine
    hardware = engine.hardware
    limits = {
        "lease_seconds": engine.residents.lease_seconds,
        "json_bytes": MAX_JSON_BYTES,
        "msgpack_bytes": MAX_MSGPACK_BYTES,
        "frame_header_bytes": MAX_HEADER_BYTES,
        "rank": MAX_RANK,
        "graph_nodes": MAX_NODES,
        "ops": MAX_OPS,
        "queued_calls": MAX_WAITERS,
    }
    return {
        "version": opyard.__version__,
        "boot_id": engine.residents.boot_id,
        "devices": list(map(_device, hardware)),
        "default_device": hardware.default.name,
        "compilers": [each.compiler()._asdict() for each in (hardware.cpu, hardware.cuda)],
        "plugins": [plugin._asdict() for plugin in engine.plugins],
        "limits": limits,
        "cached_plans": len(engine.plans),
    }


@routes.add("GET /v1/ops", OpQuery, replies.Ops, follows_registry=True)
def list_ops(context: Context, query: OpQuery) -> Reply:
    """The catalog. `device` and `dtype` keep the ops that can run so."""
    snapshot, text = context.engine.registry.snapshot, (query.q or "").casefold()
    found = [
        _op(context, snapshot, op)
        for op in snapshot.public_ops.values()
        if text in f"{op.name}\n{op.doc}".casefold()
        and (not (query.device or query.dtype) or _devices(context, snapshot, op, query))
    ]
    return {"ops": found}


@routes.add("GET /v1/ops/{op}", Message, replies.OpDetails, follows_registry=True)
def describe_op(context: Context, _: Message, op: str) -> Reply:
    """An op's schema, flags, overloads, expander and adaptations."""
    snapshot = context.engine.registry.snapshot
    expander = snapshot.expanders.get(op)
    return {
        **_op(context, snapshot, snapshot.op(op)),
        "overloads": [_function(each) for each in snapshot.functions[op]],
        "expander": expander and _expander(expander),
        "adaptations": [_adaptation(a) for a in snapshot.adaptations.values() if a.op == op],
    }


@routes.add("PUT /v1/ops/{op}", OpDeclaration, replies.OpDetails)
def register_op(context: Context, declaration: OpDeclaration, op: str) -> Reply:
    """Register an op by its metadata, until the server stops. Doing so again changes nothing."""
    attrs = {name: decode_literal(default) for name, default in declaration.attrs.items()}
    if len(json.dumps(attrs, default=repr)) > MAX_DEFAULTS_BYTES:
        raise LimitExceeded(f"An op's defaults have at most {MAX_DEFAULTS_BYTES} bytes.")
    declared = op_from_metadata(
        op,
        signature=declaration.signature,
        inputs=declaration.inputs,
        attrs=attrs,
        doc=checked_text(declaration.doc),
    )
    registry = context.engine.registry
    with registry.lock:
        existing = registry.snapshot.ops.get(op)
        try:
            if existing is not None and not same_metadata(existing, declared):
                raise AlreadyExists(
                    f"{op} is already registered, by {existing.origin}, with other metadata: "
                    f"{op}{existing.signature.declaration()}."
                )
            if existing is None and len(registry.snapshot.ops) >= MAX_OPS:
                raise LimitExceeded(f"A server holds at most {MAX_OPS:,} ops.")
            if existing is None:
                registry.register([declared])
        except Rejected as error:
            raise InvalidValue(str(error)) from None
    return describe_op(context, Message(), op)


@routes.add("GET /v1/ops/{op}/kernels", KernelQuery, replies.Kernels, follows_registry=True)
def list_kernels(context: Context, query: KernelQuery, op: str) -> Reply:
    """An op's own kernels, and whether it can run."""
    snapshot, dtype = context.engine.registry.snapshot, _dtype(query)
    runnable = bool(_devices(context, snapshot, snapshot.op(op), query))
    kernels = [
        {
            "name": kernel.name,
            "device": kernel.device,
            "when": kernel.when,
            "priority": kernel.priority,
            "available": kernel.unavailable is None,
        }
        for kernel in snapshot.kernels.get(op, ())
        if (query.device or kernel.device).partition(":")[0] == kernel.device
        and (dtype is None or may_take(snapshot, kernel, dtype))
    ]
    return {"kernels": kernels, "runnable": runnable}


@routes.add("GET /v1/functions", Message, replies.Functions, follows_registry=True)
def list_functions(context: Context, _: Message) -> Reply:
    """Every overload, in the order in which they are tried."""
    functions = sorted(context.engine.registry.snapshot.functions.items())
    return {"functions": [_function(each) for _, overloads in functions for each in overloads]}


@routes.add("GET /v1/expanders", Message, replies.Expanders, follows_registry=True)
def list_expanders(context: Context, _: Message) -> Reply:
    """The expanders, which rewrite composite ops into primitives."""
    return {"expanders": list(map(_expander, context.engine.registry.snapshot.expanders.values()))}


@routes.add("GET /v1/adaptations", Message, replies.Adaptations, follows_registry=True)
def list_adaptations(context: Context, _: Message) -> Reply:
    """The adaptations, which replace one op by another."""
    adaptations = context.engine.registry.snapshot.adaptations.values()
    return {"adaptations": list(map(_adaptation, adaptations))}


def _dtype(query: KernelQuery) -> str | None:
    return None if query.dtype is None else name_of(as_dtype(query.dtype))


def _devices(context: Context, snapshot: Snapshot, op: Op, query: KernelQuery) -> list[str]:
    asked, dtype = context.engine.hardware.matching(query.device), _dtype(query)
    kinds = {kind for kind in {each.kind for each in asked} if can_run(snapshot, op, kind, dtype)}
    return [device.name for device in asked if device.kind in kinds]


def _device(device: Device) -> dict[str, Any]:
    memory = {
        "limit": device.pool.limit,
        "used": device.pool.used,
        "resident_quota": device.quota.limit,
        "resident": device.quota.used,
    }
    return {"name": device.name, **device.describe(), "memory": memory}


def _op(context: Context, snapshot: Snapshot, op: Op) -> dict[str, Any]:
    devices = _devices(context, snapshot, op, KernelQuery())
    return {**dataclasses.asdict(op.schema), "devices": devices}


def _function(function: Function) -> dict[str, Any]:
    declaration = f"{function.name}{function.signature.declaration()}"
    return {"name": function.name, "signature": str(function), "declaration": declaration}


def _expander(expander: Expander) -> dict[str, Any]:
    return {"op": expander.op, "name": expander.body.__name__, "when": expander.when}


def _adaptation(adaptation: Adaptation) -> dict[str, Any]:
    fields = ("op", "target", "device", "stage", "when", "constants")
    return {field: getattr(adaptation, field) for field in fields}
