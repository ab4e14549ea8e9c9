"""Routes for admins: tokens, and moving a registry."""

from opyard._core.errors import NotFound
from opyard._core.wire.tensors import encode_spec
from opyard_service.api import replies
from opyard_service.api.requests import ExportedRecord, Import, Message, TokenRequest
from opyard_service.api.routes.tensors import host_array
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.publishing import formats, tokens
from opyard_service.publishing.moving import export_records, import_records
from opyard_service.store.session import Record

routes = Routes()


@routes.add("GET /v1/tokens", Message, replies.Tokens, "admin")
def list_tokens(context: Context, _: Message) -> Reply:
    """The stored tokens, revoked ones too, without their secrets."""
    with context.catalog.store.reading() as reader:
        stored = reader.tokens()
    return {
        "tokens": [
            {
                **{key: getattr(each, key) for key in ("name", "author", "created", "revoked")},
                "scopes": each.scopes.split(),
                "namespaces": each.namespaces and each.namespaces.split(),
                "read_namespaces": each.read_namespaces and each.read_namespaces.split(),
            }
            for each in stored
        ]
    }


@routes.add("POST /v1/tokens", TokenRequest, replies.NewToken, "admin")
def create_token(context: Context, request: TokenRequest) -> Reply:
    """Make a token. After a store's first, every caller needs one."""
    secrets = tokens.create_token(
        context.catalog,
        context.caller,
        request.name,
        request.scopes,
        request.namespaces,
        request.read_namespaces,
    )
    return {"name": request.name, **secrets._asdict(), "is_needed": context.access.needs_token}


@routes.add("DELETE /v1/tokens/{name}", Message, replies.Empty, "admin")
def revoke_token(context: Context, _: Message, name: str) -> Reply:
    """Revoke a token, and end its streams."""
    tokens.revoke_token(context.catalog, context.caller, name)
    return {}


@routes.add("GET /v1/registry", Message, replies.Export, "admin")
def export_registry(context: Context, _: Message) -> Reply:
    """Every version of every published op, kernel and named array."""
    records, arrays = export_records(context.catalog)
    return {
        "records": [{key: getattr(r, key) for key in ExportedRecord.model_fields} for r in records],
        "arrays": {digest: encode_spec(spec) for digest, spec in arrays.items()},
        "reserved": context.catalog.short_names.order_beyond(
            [record.name for record in records if record.kind == "op"]
        ),
    }


@routes.add("GET /v1/registry/{digest}", Message, replies.Data, "admin")
def export_array(context: Context, _: Message, digest: str) -> Reply:
    """One of the arrays that an export lists."""
    records = (each for group in list(context.catalog.records.values()) for each in group)
    for record in (each for each in records if digest in each.definition):
        if spec := formats.arrays_of(record.definition).get(digest):
            return {**encode_spec(spec), "data": context.engine.weights.read(digest, spec)}
    raise NotFound(f"No stored array has the digest {digest[:64]!r}.")


@routes.add("POST /v1/registry", Import, replies.Imported, "admin")
def import_registry(context: Context, request: Import) -> Reply:
    """Add an export's records, all or none."""
    records = [Record(**dict(each)) for each in request.records]
    arrays = [host_array(context, each) for each in request.arrays]
    return {
        "added": import_records(context.catalog, context.caller, records, arrays, request.reserved)
    }
