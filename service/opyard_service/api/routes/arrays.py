"""Routes for arrays that are stored under a name."""

from opyard._core.wire.tensors import encode_spec
from opyard_service.api import replies
from opyard_service.api.requests import ArrayUpload, Message
from opyard_service.api.routes.tensors import host_array
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.publishing import arrays
from opyard_service.publishing.versions import chosen

routes = Routes()


@routes.add("GET /v1/arrays", Message, replies.StoredArrays)
def list_arrays(context: Context, _: Message) -> Reply:
    """The stored arrays, without their data."""
    names = filter(context.may_read, sorted(context.engine.weights.named))
    return {"arrays": [_describe(context, name) for name in names]}


@routes.add("PUT /v1/arrays/{name}", ArrayUpload, replies.StoredArray, "write")
def store_array(context: Context, upload: ArrayUpload, name: str) -> Reply:
    """Store an array. Any call can then read it as {"id": name}."""
    author, array = context.writer_of(name), host_array(context, upload.written)
    arrays.store_array(context.catalog, author, name, array, replace=upload.replace)
    return _describe(context, name)


@routes.add("GET /v1/arrays/{name}", Message, replies.Data, "run")
def get_array(context: Context, _: Message, name: str) -> Reply:
    """Download a stored array."""
    stored = context.engine.stored(context.caller.owner, name)
    data = context.engine.weights.read(stored.digest, stored.spec)
    return {**encode_spec(stored.spec), "data": data}


@routes.add("DELETE /v1/arrays/{name}", Message, replies.Empty, "write")
def delete_array(context: Context, _: Message, name: str) -> Reply:
    """Delete a stored array. Resident tensors that were made from it stay."""
    arrays.delete_array(context.catalog, context.writer_of(name), name)
    return {}


def _describe(context: Context, name: str) -> Reply:
    record = chosen(context.catalog.versions(name, "array"), name, "the array")
    spec = encode_spec(context.engine.stored(context.caller.owner, name).spec)
    return {"name": name, **spec, "author": record.author, "created": record.created}
