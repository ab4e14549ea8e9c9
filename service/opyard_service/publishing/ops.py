"""Registering, rolling back and removing ops."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from opyard._core.dtypes import NDArray, as_dtype
from opyard._core.errors import (
    AlreadyExists,
    InvalidCall,
    InvalidValue,
    LimitExceeded,
    Rejected,
    within,
)
from opyard._core.graph import AttributeRef, Graph, Ref, substitute
from opyard._core.limits import LIMITS, WIDEST, exceeded
from opyard._core.spec import Spec
from opyard_service.ir.measures import DependsOnData
from opyard_service.publishing import formats
from opyard_service.publishing.carrying import Carried, await_verdicts, copy_kernels
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.contents import Defined
from opyard_service.publishing.principals import Principal
from opyard_service.publishing.versions import chosen, earlier, removable
from opyard_service.registry.body import pinned
from opyard_service.registry.definitions import OpDefinition, check_name, draws
from opyard_service.registry.gufunc import Gufunc
from opyard_service.registry.snapshot import Snapshot
from opyard_service.store.session import Record, Writer, digest_of

MAX_OPS = 10_000
MAX_NESTING = 12

_HIGHEST_VERSION = 2**29
"""That may be asked for. An export takes twice as much, which leaves room for later ones."""
_LIKELY_DTYPES = ("float32", "int64", "bool", "complex64")


def register_op(
    catalog: Catalog,
    author: Principal,
    name: str,
    definition: OpDefinition,
    captured: Mapping[str, NDArray],
    *,
    replace: bool,
    has_left: Callable[[], bool],
) -> list[Carried]:
    """`captured` has the array for each id among the body's variables. Gives what became of the
    kernels of the version that it replaces."""
    as_version, arrays = _versioned(catalog, name, definition, captured)
    # Checking a body may take seconds, which other writers should not have to wait for.
    catalog.refresh()
    callees = filter(None, map(catalog.engine.registry.snapshot.ops.get, definition.uses))
    if writer_op := next((each for each in callees if each.mutable_inputs), None):
        raise InvalidValue(f"The body of an op cannot write to an array, as {writer_op.name} does.")
    draft, stored = as_version(1)
    check_op(draft, stored)
    with catalog.writing(author) as writer:
        defined, stored = as_version(writer.next_version(name, "op"))
        if versions := catalog.versions(name, "op"):
            current = chosen(versions, name, "the op")
            if _is_same(catalog.defined.get(current.op_key), defined, in_streams=replace):
                return []
            if not replace:
                raise AlreadyExists(
                    f"{name} is already registered, by {current.author}, as something else. "
                    "Pass replace=True to add a version."
                )
        if defined.record.definition != draft.record.definition:  # an op that it calls has changed
            check_op(defined, stored)
        copies = _add(catalog, author, writer, defined, arrays)
    return await_verdicts(catalog, defined.op, copies, has_left)


def register_version(
    catalog: Catalog,
    author: Principal,
    name: str,
    wanted: int,
    definition: OpDefinition,
    captured: Mapping[str, NDArray],
    has_left: Callable[[], bool],
) -> str:
    """Have a model as the version `wanted`, and give its key. A number never stands for two things,
    so if that one has been used, any equal version will do, or else a new one."""
    as_version, arrays = _versioned(catalog, name, definition, captured)
    catalog.refresh()
    draft, stored = as_version(wanted)

    def equal_keys() -> list[str]:
        keys = (each.op_key for each in catalog.versions(name, "op"))
        return [key for key in keys if _is_same(catalog.defined.get(key), draft, in_streams=True)]

    if draft.op.key in (equal := equal_keys()):
        return draft.op.key
    if not equal:
        check_op(draft, stored)
    with catalog.writing(author) as writer:
        is_free = wanted <= _HIGHEST_VERSION and writer.may_have(draft.record)
        if (equal := equal_keys()) and (draft.op.key in equal or not is_free):
            return draft.op.key if draft.op.key in equal else equal[-1]
        defined = draft if is_free else as_version(writer.next_version(name, "op"))[0]
        copies = _add(catalog, author, writer, defined, arrays)
    await_verdicts(catalog, defined.op, copies, has_left)
    return defined.op.key


def _add(
    catalog: Catalog, author: Principal, writer: Writer, new: Defined, arrays: Mapping[str, NDArray]
) -> list[Carried]:
    """As the current version, with the kernels of the one that was."""
    require_room(catalog)
    writer.add(new.record, arrays)
    if not (versions := catalog.versions(new.op.name, "op")):
        return []
    old = chosen(versions, new.op.name, "the op")
    is_alike = _is_same(catalog.defined.get(old.op_key), new, in_streams=True, in_doc=False)
    return copy_kernels(catalog, author, writer, old, new.op, is_alike=is_alike)


def _versioned(
    catalog: Catalog, name: str, definition: OpDefinition, captured: Mapping[str, NDArray]
) -> tuple[Callable[[int], tuple[Defined, OpDefinition]], dict[str, NDArray]]:
    """A way to define the op as any version, and its arrays by their digests."""
    check_name(name, "an op")
    digests = {id: digest_of(array) for id, array in captured.items()}
    arrays = {digests[id]: array for id, array in captured.items()}
    weights = {digest: Spec.of(array) for digest, array in arrays.items()}
    if catalog.is_built_in(name):
        raise AlreadyExists(f"{name} comes from a plugin, and cannot be replaced.")

    def as_version(version: int) -> tuple[Defined, OpDefinition]:
        body = definition.body and pinned(definition.body, _callees(catalog, definition), digests)
        counts = draws(definition, catalog.engine.registry.snapshot)
        stored = dataclasses.replace(definition, body=body, weights=weights, counts_streams=counts)
        record = Record(name, "op", "", version, 0, formats.encode_op(stored))
        return catalog.define(record, stored, catalog.defined), stored

    return as_version, arrays


def require_room(catalog: Catalog) -> None:
    if len(catalog.defined) >= MAX_OPS:
        raise LimitExceeded(f"A server holds at most {MAX_OPS:,} versions of registered ops.")


def check_op(defined: Defined, definition: OpDefinition) -> None:
    if defined.depth > MAX_NESTING:
        raise LimitExceeded(f"Registered ops call one another at most {MAX_NESTING} deep.")
    if defined.nesting > (most := WIDEST.graph_nesting):
        raise LimitExceeded(
            f"A body's loops and branches nest at most {most} deep, with its callees'."
        )
    if defined.op.size > (most := LIMITS.graph_nodes):
        raise exceeded("graph_nodes", f"A body comes to at most {most:,} calls, with its callees'.")
    if definition.body:
        _check_body(definition.body, definition)
    op = defined.op
    if definition.interface and (specs := definition.interface.only_call()) is not None:
        with contextlib.suppress(DependsOnData):  # then only a call can check the rest
            op.infer(*specs)
    if definition.signature and definition.body and op.sample_rule:
        dtypes = list(map(as_dtype, _LIKELY_DTYPES))
        if not any(sample for dtype in dtypes for sample in op.sample_rule(dtype)):
            specs = next(Gufunc.parse(definition.signature).guesses(dtypes[0]))
            try:
                op.infer(*specs, **definition.attrs)
            except InvalidCall as error:
                # A body with weights takes only their lengths, which a signature may leave open.
                if not definition.weights:
                    raise within(f"On {', '.join(map(str, specs))}", error) from None


def roll_back_op(
    catalog: Catalog, author: Principal, name: str, to: int | None, request_id: int | str | None
) -> None:
    with catalog.writing(author) as writer:
        if writer.is_repeat(request_id, name):
            return
        target = earlier(catalog.versions(name, "op"), name, to, "the op")
        if not target.is_current:
            writer.make_current(target)


def remove_op(catalog: Catalog, author: Principal, spelled: str) -> None:
    """With its kernels. A bare name removes every version."""
    name = spelled.partition("@")[0]
    with catalog.writing(author) as writer:
        if catalog.is_built_in(name) and not catalog.versions(name, "op"):
            raise Rejected(f"{name} is built in, and cannot be removed.")
        doomed = removable(catalog.versions(name, "op"), spelled, "the op")
        keys = {record.op_key for record in doomed}
        others = (each.op for key, each in catalog.defined.items() if key not in keys)
        if users := [op.key for op in others if keys.intersection(op.uses or ())]:
            detail = f"{spelled} is used by {', '.join(users[:20])}. Remove that first."
            raise Rejected(detail, status=409)
        kernels = [r for r in catalog.records[name] if r.kind == "kernel" and r.op_key in keys]
        writer.remove([*kernels, *doomed])


def _callees(catalog: Catalog, definition: OpDefinition) -> dict[str, str]:
    """The version that each registered op in a body now means."""
    assert definition.body is not None
    snapshot: Snapshot = catalog.engine.registry.snapshot
    pins = {}
    for spelled in {node.op for node in definition.body.all_calls()}:
        snapshot.overloads(spelled)
        if (op := snapshot.ops.get(spelled.partition("(")[0])) and op.version:
            pins[spelled] = op.key
    return pins


def _check_body(body: Graph, definition: OpDefinition) -> None:
    _check_references(body, definition)
    if any(node.args[0].output == "*" for node in body.outputs):
        raise InvalidValue("Each output of a body names one value.")


def _check_references(graph: Graph, definition: OpDefinition) -> None:
    calls = {node.name for node in graph.calls}

    def check(ref: Ref | AttributeRef) -> None:
        if isinstance(ref, Ref) and ref.node not in calls and ref != Ref(ref.node):
            raise InvalidValue(f"{ref.node[:100]!r} has no output {str(ref.output)[:100]!r}.")
        if isinstance(ref, AttributeRef) and ref.name not in definition.attrs:
            raise InvalidValue(
                f"The body reads the attribute {ref.name[:100]!r}, which attrs lacks."
            )

    for node in (*graph.calls, *graph.outputs):
        substitute([*node.args, *node.kwargs.values()], check)
        for region in node.regions:
            _check_references(region, definition)


def _is_same(
    current: Defined | None, new: Defined, *, in_streams: bool, in_doc: bool = True
) -> bool:
    """Names of nodes and the spacing of a signature make no difference. How its draws get their
    streams makes one only with `in_streams`, since a caller does not choose that."""

    def essence(defined: Defined) -> object:
        definition = formats.decode_op(defined.record.definition)
        doc = defined.op.schema.doc if in_doc else ""
        schema = repr(dataclasses.replace(defined.op.schema, version=None, doc=doc))
        signature = definition.signature and Gufunc.parse(definition.signature)
        streams = in_streams and definition.counts_streams
        return schema, signature, definition.body and definition.body.digest, streams

    return current is not None and essence(current) == essence(new)
