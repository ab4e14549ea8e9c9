"""Routes for one kernel. Its name may pin a version, as `avx@3`."""

import dataclasses
from typing import Any

from opyard._core.errors import Error, InvalidValue, NotFound, within
from opyard._core.limits import LIMITS, exceeded
from opyard._core.wire.literals import checked_text, decode_literal
from opyard_service.api import replies
from opyard_service.api.requests import Case, Envelope, KernelUpload, Message, Rollback
from opyard_service.api.routes.queries import describe_kernel, version_of
from opyard_service.api.routes.tensors import host_array
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.native.code import Code
from opyard_service.publishing import formats, kernels
from opyard_service.publishing.principals import Principal
from opyard_service.publishing.verification import cases
from opyard_service.publishing.versions import chosen
from opyard_service.registry.declarations import OPTIMIZED, PRIORITIES
from opyard_service.registry.op import Op
from opyard_service.store.session import Record

_PATH = "/v1/ops/{op}/kernels/{name}"

routes = Routes()


@routes.add(f"GET {_PATH}", Message, replies.KernelDetails)
def get_kernel(context: Context, _: Message, op: str, name: str) -> Reply:
    """A kernel, with its source and its versions if it came from a client."""
    snapshot = context.engine.registry.snapshot
    found = snapshot.op(op)
    for kernel in snapshot.kernels.get(found.key, ()):
        if kernel.is_named(name):
            records = kernels.kernel_versions(context.catalog, found, name)
            versions = [{**version_of(each), "usage": _usage(context, each)} for each in records]
            reply = {**describe_kernel(context, kernel), "versions": versions}
            if kernel.published:
                definition = chosen(records, kernel.pinned_name, "the kernel").definition
                reply |= dataclasses.asdict(formats.decode_kernel(definition).code)
            return reply
    raise NotFound(f"{found.key} has no kernel {name[:100]!r}.")


@routes.add(f"PUT {_PATH}", KernelUpload, replies.Report, "kernel")
def register_kernel(context: Context, upload: KernelUpload, op: str, name: str) -> Reply:
    """Compile, verify, time and publish a kernel. One that fails registers nothing."""
    author, found = _writable(context, op)
    kernels.require_call_of_its_own(found)
    if len(upload.source) > (most := LIMITS.source_length):
        raise exceeded("source_length", f"A kernel's source has at most {most:,} characters.")
    if len(upload.cases) > (most := LIMITS.kernel_cases):
        raise exceeded("kernel_cases", f"A kernel comes with at most {most:,} cases.")
    if upload.language == "c" and (upload.grid, upload.block, upload.shared) != (None,) * 3:
        raise InvalidValue("grid, block and shared are for CUDA kernels.")
    sizes = {key: getattr(upload, key) for key in ("scratch", "grid", "block", "shared")}
    given = {key: _expression(value) for key, value in sizes.items() if value is not None}
    code = Code(checked_text(upload.source).removeprefix("\ufeff"), upload.language, **given)
    measured, named = upload.priority == "measured", PRIORITIES | {"measured": OPTIMIZED}
    priority = upload.priority if isinstance(upload.priority, int) else named[upload.priority]
    report = kernels.register_kernel(
        context.catalog,
        author,
        found,
        name,
        formats.KernelDefinition(code, checked_text(upload.when), priority, measured=measured),
        [_case(context, found, number, each) for number, each in enumerate(upload.cases, 1)],
        replace=upload.replace,
        dry_run=upload.dry_run,
        has_left=context.has_left,
    )
    return dataclasses.asdict(report)


@routes.add(f"DELETE {_PATH}", Message, replies.Empty, "kernel")
def remove_kernel(context: Context, _: Message, op: str, name: str) -> Reply:
    """Remove a kernel, or one version of it."""
    kernels.remove_kernel(context.catalog, *_writable(context, op), name)
    return {}


@routes.add(f"POST {_PATH}/rollback", Rollback, replies.KernelDetails, "kernel")
def roll_back_kernel(context: Context, rollback: Rollback, op: str, name: str) -> Reply:
    """Make another version the one that the kernel's bare name means."""
    author, found = _writable(context, op)
    kernels.roll_back_kernel(context.catalog, author, found, name, rollback.to, rollback.request_id)
    return get_kernel(context, Message(), op, name)


@routes.add(f"POST {_PATH}/disable", Envelope, replies.KernelDetails, "kernel")
def disable_kernel(context: Context, _: Envelope, op: str, name: str) -> Reply:
    """Take a kernel out of dispatch."""
    kernels.switch_kernel(context.catalog, *_writable(context, op), name, on=False)
    return get_kernel(context, Message(), op, name)


@routes.add(f"POST {_PATH}/enable", Envelope, replies.KernelDetails, "kernel")
def enable_kernel(context: Context, _: Envelope, op: str, name: str) -> Reply:
    """Put back a kernel that was disabled, or that crashed."""
    kernels.switch_kernel(context.catalog, *_writable(context, op), name, on=True)
    return get_kernel(context, Message(), op, name)


def _usage(context: Context, record: Record) -> dict[str, Any]:
    usage, defined = context.catalog.kernel_loader.usage(record), context.catalog.defined
    ops = {key for key in usage.ops.copy() if "." not in key or context.may_read(key)}
    models = {key for key in ops if key in defined and defined[key].op.described}
    own = context.caller.owner
    tokens = {name for name in usage.tokens.copy() if own.reads is None or name == own.name}
    names = {"ops": ops - models, "models": models, "tokens": tokens}
    counts = ("calls", "saved_seconds", "checks", "mismatches")
    return {key: getattr(usage, key) for key in counts} | {k: sorted(v) for k, v in names.items()}


def _writable(context: Context, op: str) -> tuple[Principal, Op]:
    return context.writer_of(op), context.engine.registry.snapshot.op(op)


def _expression(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_expression, value))}]"
    return checked_text(str(value))


def _case(context: Context, op: Op, number: int, case: Case) -> cases.Case:
    def tensor(written: Any, _: object) -> Any:
        is_number = not isinstance(written, dict | list) and not hasattr(written, "dtype")
        return decode_literal(written) if is_number else host_array(context, written)

    try:
        args, kwargs = op.schema.convert(case.args, case.kwargs, tensor, decode_literal)
        expected = [host_array(context, each) for each in case.expected]
        return cases.bound_case(context.engine.registry.snapshot, op, args, kwargs, expected)
    except Error as error:
        raise within(f"Case {number}", error) from None
