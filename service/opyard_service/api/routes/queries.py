"""Routes that read the registries, and the one that describes the server."""

import dataclasses
from typing import Any

from opyard._core.dtypes import as_dtype, name_of
from opyard._core.limits import LIMITS
from opyard._core.schema import short_forms
from opyard._core.version import __version__
from opyard_service.api import replies
from opyard_service.api.requests import KernelQuery, Message, OpQuery
from opyard_service.api.routes.search import search
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.compiler.support import can_run, may_take
from opyard_service.devices.device import Device
from opyard_service.ir.imports import constant_inputs
from opyard_service.publishing.ops import MAX_OPS
from opyard_service.publishing.served import REPOSITORY
from opyard_service.registry.declarations import Adaptation, Expander, Function, Import, Kernel
from opyard_service.registry.op import Op
from opyard_service.registry.snapshot import Snapshot
from opyard_service.store.session import Record

routes = Routes()


@routes.add("GET /v1/server", Message, replies.Server)
def describe_server(context: Context, _: Message) -> Reply:
    """The version, devices, compilers and limits."""
    engine = context.engine
    hardware = engine.hardware
    limits = {
        "lease_seconds": engine.residents.lease_seconds,
        **vars(LIMITS),
        **vars(engine.bounds),
        "ops": MAX_OPS,
        "kernel_seconds": context.catalog.kernel_loader.sandbox.seconds,
    }
    return {
        "version": __version__,
        "boot_id": engine.residents.boot_id,
        "devices": list(map(_device, hardware)),
        "default_device": hardware.default.name,
        "compilers": [each.compiler()._asdict() for each in (hardware.cpu, hardware.cuda)],
        "plugins": [plugin._asdict() for plugin in engine.plugins],
        "native_kernels": context.catalog.kernel_loader.sandbox.is_allowed,
        "grpc_port": context.catalog.served.grpc_port,
        "limits": limits,
        "cached_plans": len(engine.planner.plans.kept),
        **(hardware.cluster.describe() if hardware.cluster else {}),
    }


@routes.add("GET /v1/ops", OpQuery, replies.Ops, follows_registry=True)
def list_ops(context: Context, query: OpQuery) -> Reply:
    """The catalog, or the best matches for `q` first. `device` and `dtype` keep the ops that can
    run so."""
    snapshot, ops = context.engine.registry.snapshot, context.visible.public_ops
    found = [
        _op(context, snapshot, op)
        for op in (search(query.q, ops, snapshot.adaptations.values()) if query.q else ops.values())
        if not (query.device or query.dtype) or _devices(context, snapshot, op, query)
    ]
    return {"ops": found}


@routes.add("GET /v1/ops/{op}", Message, replies.OpDetails, follows_registry=True)
def describe_op(context: Context, _: Message, op: str) -> Reply:
    """An op's schema, flags, overloads, expander, adaptations, versions and history."""
    snapshot = context.engine.registry.snapshot
    found = snapshot.op(op)
    expander = snapshot.expanders.get(found.key)
    return {
        **_op(context, snapshot, found),
        "versions": list(map(version_of, context.catalog.versions(found.name, "op"))),
        "history": _history(context, found.name),
        "short_name_owner": _short_name_owner(context, found.name),
        "overloads": [_function(each) for each in snapshot.functions[op]],
        "expander": expander and _expander(expander),
        "adaptations": [_adaptation(a) for a in snapshot.adaptations.values() if a.op == op],
    }


@routes.add("GET /v1/ops/{op}/kernels", KernelQuery, replies.Kernels, follows_registry=True)
def list_kernels(context: Context, query: KernelQuery, op: str) -> Reply:
    """An op's own kernels, and whether it can run."""
    snapshot, dtype = context.engine.registry.snapshot, _dtype(query)
    found = snapshot.op(op)
    runnable = bool(_devices(context, snapshot, found, query))
    kernels = [
        describe_kernel(context, kernel)
        for kernel in snapshot.kernels.get(found.key, ())
        if kernel.is_current
        and (query.device or kernel.device).partition(":")[0] == kernel.device
        and (dtype is None or may_take(snapshot, kernel, dtype))
    ]
    return {"kernels": kernels, "runnable": runnable}


@routes.add("GET /v1/functions", Message, replies.Functions, follows_registry=True)
def list_functions(context: Context, _: Message) -> Reply:
    """Every overload, in the order in which they are tried."""
    everything = context.visible.functions.items()
    functions = sorted((name, overloads) for name, overloads in everything if "@" not in name)
    listed = (each for _, overloads in functions for each in overloads)
    return {"functions": [_function(f) for f in listed if not isinstance(f.declaration, Import)]}


@routes.add("GET /v1/expanders", Message, replies.Expanders, follows_registry=True)
def list_expanders(context: Context, _: Message) -> Reply:
    """The expanders, which rewrite composite ops into primitives."""
    return {"expanders": list(map(_expander, context.visible.expanders.values()))}


@routes.add("GET /v1/adaptations", Message, replies.Adaptations, follows_registry=True)
def list_adaptations(context: Context, _: Message) -> Reply:
    """The adaptations, which replace one op by another."""
    adaptations = context.engine.registry.snapshot.adaptations.values()
    return {"adaptations": list(map(_adaptation, adaptations))}


def describe_kernel(context: Context, kernel: Kernel) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "device": kernel.device,
        "when": kernel.when,
        "priority": kernel.priority,
        "available": kernel.unavailable is None,
        "reason": kernel.unavailable,
        "version": kernel.published and kernel.published.version,
        "measured": bool(kernel.published and kernel.published.is_measured),
        "notes": context.catalog.kernel_loader.notes(kernel),
    }


def version_of(record: Record) -> dict[str, Any]:
    fields = ("version", "author", "created")
    return {**{name: getattr(record, name) for name in fields}, "current": record.is_current}


def _short_name_owner(context: Context, name: str) -> str:
    short = (short_forms(name) or [name])[-1]
    is_the_repositorys = short in context.catalog.served.entries
    owner = f"{REPOSITORY}.{short}" if is_the_repositorys else context.catalog.meanings(short)[0]
    return owner if context.may_read(owner) or owner in context.visible.ops else "another namespace"


def _history(context: Context, name: str) -> list[dict[str, Any]]:
    fields = ("at", "author", "action", "kind", "kernel", "version")
    events = context.catalog.history(name)
    return [{key: getattr(e, key) for key in fields} for e in events if e.kind in ("op", "kernel")]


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
    fields = ("op", "target", "device", "dynamic", "stage", "when", "constants")
    described = {field: getattr(adaptation, field) for field in fields}
    if isinstance(adaptation, Import):
        described["constants"] = {name: name for name in constant_inputs(adaptation)}
    return described
