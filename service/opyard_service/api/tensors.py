"""Routes for resident tensors and their leases."""

from collections.abc import Sequence
from typing import Any

from opyard._dtypes import name_of
from opyard._errors import InvalidValue, Unavailable
from opyard._spec import Spec
from opyard._wire.tensors import TensorId, Weak, decode_tensor
from opyard_service.api import replies
from opyard_service.api.requests import Envelope, Keeping, Message, TensorUpload
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.devices.queue import Waiter
from opyard_service.devices.storage import Tensor

routes = Routes()


def kept(context: Context, request: Keeping, tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Give tensors ids under the request's lease, and describe them."""
    # A caller that gave up would never learn the ids, and its live lease would keep the tensors.
    if context.has_left():
        raise Unavailable("The caller left before its results could be kept.")
    residents = context.engine.residents
    ids = residents.add(tensors, request.lease, request.ttl)
    ttl = residents.lease_seconds if request.lease else request.ttl or residents.lease_seconds
    return [_describe(id, tensor, ttl) for id, tensor in zip(ids, tensors, strict=True)]


@routes.add("GET /v1/tensors", Message, replies.Residents)
def list_tensors(context: Context, _: Message) -> Reply:
    """The resident tensors, without their data."""
    return {"tensors": [_describe(*each) for each in context.engine.residents.listing()]}


@routes.add("POST /v1/tensors", TensorUpload, replies.Resident)
def put_tensor(context: Context, upload: TensorUpload) -> Reply:
    """Make a tensor resident."""
    engine = context.engine
    fields = upload.model_fields_set & {"dtype", "shape", "data", "id"}
    written = (
        upload.data if fields == {"data"} else {name: getattr(upload, name) for name in fields}
    )
    match decode_tensor(written, engine.host_pool.empty):
        case Spec():
            raise InvalidValue("A tensor lacks the key 'data'.")
        case TensorId(id):
            tensor = engine.copy(id, upload.device, Waiter(None, context.has_left))
        case Weak(array) | array:
            tensor = engine.hardware.choose(upload.device, set()).upload(array)
    return kept(context, upload, [tensor])[0]


@routes.add("GET /v1/tensors/{id}", Message, replies.Tensor)
def get_tensor(context: Context, _: Message, id: str) -> Reply:
    """Download a resident tensor."""
    residents = context.engine.residents
    tensor = residents.get(id)
    data = context.engine.download(id, Waiter(None, context.has_left))
    return {**_describe(id, tensor, residents.ttl(id)), "data": data}


@routes.add("DELETE /v1/tensors/{id}", Message, replies.Empty)
def free_tensor(context: Context, _: Message, id: str) -> Reply:
    """Free a resident tensor."""
    context.engine.residents.get(id)
    context.engine.residents.free([id])
    return {}


@routes.add("POST /v1/leases/{id}", Envelope, replies.Empty)
def renew_lease(context: Context, _: Envelope, id: str) -> Reply:
    """Renew a lease. A lease begins with the first request that keeps a tensor under it."""
    context.engine.residents.renew(id)
    return {}


@routes.add("DELETE /v1/leases/{id}", Message, replies.Empty)
def end_lease(context: Context, _: Message, id: str) -> Reply:
    """End a lease, and free its tensors."""
    context.engine.residents.end(id)
    return {}


def _describe(id: str, tensor: Tensor, ttl: float) -> dict[str, Any]:
    assert tensor.storage is not None
    array, device = tensor.array, tensor.storage.device
    return {
        "id": id,
        "dtype": name_of(array.dtype),
        "shape": array.shape,
        "device": device,
        "ttl": ttl,
    }
