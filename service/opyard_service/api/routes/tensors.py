"""Routes for resident tensors and their leases."""

from collections.abc import Sequence
from typing import Any

from opyard._core.dtypes import NDArray, name_of
from opyard._core.errors import InvalidValue, NotFound, Unavailable
from opyard._core.sbp import parse_sbp
from opyard._core.spec import Spec
from opyard._core.wire.tensors import TensorId, Weak, decode_tensor, encode_spec
from opyard_service.api import replies
from opyard_service.api.requests import Envelope, Message, TensorUpload
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.runtime.cluster import ShardedTensor

_KEEPERS = "run write"  # an op's captured arrays come as resident tensors

routes = Routes()


def given_tensor(context: Context, written: Any) -> NDArray | TensorId:
    match decode_tensor(written, context.engine.host_pool.empty):
        case Spec():
            raise InvalidValue("A tensor lacks the key 'data'.")
        case Weak(given) | given:
            return given


def host_array(context: Context, written: Any) -> NDArray:
    """The data of a tensor that came with the request, or that is resident."""
    if not isinstance(given := given_tensor(context, written), TensorId):
        return given
    (tensor,) = context.engine.find(context.caller.owner, "cpu", [given.id])
    return context.engine.download(tensor, _call_context(context))


def kept(
    context: Context,
    tensors: Sequence[Tensor],
    lease: str | None,
    ttl: float | None,
    *,
    has_written: bool = False,
) -> list[dict[str, Any]]:
    """Give tensors ids under a lease, and describe them. A call that `has_written`
    must not fail any more, or its repeat would write again."""
    # A caller that gave up would never learn the ids, and its live lease would keep the tensors.
    if not has_written and context.has_left():
        raise Unavailable("The caller left before its results could be kept.")
    residents, owner = context.engine.residents, context.caller.owner
    ids = residents.add(tensors, owner, lease, ttl, had_room=has_written)
    ttl = residents.lease_seconds if lease else ttl or residents.lease_seconds
    return [_describe(id, tensor, ttl) for id, tensor in zip(ids, tensors, strict=True)]


@routes.add("GET /v1/tensors", Message, replies.Residents)
def list_tensors(context: Context, _: Message) -> Reply:
    """The caller's resident tensors, or for an admin everyone's, without their data."""
    listing = context.engine.residents.listing(context.caller.oversees)
    return {"tensors": [{**_describe(*each[:3]), "owner": each[3].name} for each in listing]}


@routes.add("POST /v1/tensors", TensorUpload, replies.Resident, _KEEPERS)
def put_tensor(context: Context, upload: TensorUpload) -> Reply:
    """Make a tensor resident. A stored array is shared, and any other resident one is copied."""
    engine = context.engine
    if upload.shards is not None:
        shards = engine.residents.get_all(upload.shards, context.caller.owner)
        tensor = engine.hardware.require_cluster().join(shards, upload.sbp or "S(0)")
    elif upload.sbp is not None or upload.placement is not None:
        cluster, array = engine.hardware.require_cluster(), host_array(context, upload.written)
        engine.residents.require_room(context.caller.owner, array.nbytes)
        tensor = cluster.put(array, parse_sbp(upload.sbp or "B", array.ndim), upload.placement)
        engine.transfers[cluster.name, "in"] += array.nbytes
    elif not isinstance(given := given_tensor(context, upload.written), TensorId):
        device = engine.hardware.choose(upload.device, set())
        tensor = device.upload(given)
        engine.transfers[device.name, "in"] += given.nbytes
    elif "." in given.id:
        stored = engine.stored(context.caller.owner, given.id)
        tensor = engine.weights.on(engine.hardware.choose(upload.device, set()), stored)
        return {**kept(context, [tensor], upload.lease, upload.ttl)[0], "digest": stored.digest}
    else:
        tensor = engine.residents.get(given.id, context.caller.owner)
        tensor = engine.copy(tensor, upload.device, _call_context(context))
    return kept(context, [tensor], upload.lease, upload.ttl)[0]


@routes.add("GET /v1/tensors/{id}", Message, replies.Tensor, "run")
def get_tensor(context: Context, _: Message, id: str) -> Reply:
    """Download a resident tensor."""
    residents = context.engine.residents
    tensor = residents.get(id, context.caller.owner)
    data = context.engine.download(tensor, _call_context(context))
    described = _describe(id, tensor, residents.ttl(id))
    context.engine.transfers[described["device"], "out"] += data.nbytes
    return {**described, "data": data}


@routes.add("GET /v1/tensors/{id}/shards/{index}", Message, replies.Data, "run")
def get_shard(context: Context, _: Message, id: str, index: str) -> Reply:
    """Download one shard of a tensor on the cluster."""
    tensor = context.engine.residents.get(id, context.caller.owner)
    if not isinstance(tensor, ShardedTensor) or index not in map(str, range(len(tensor.shards))):
        raise NotFound(f"The array {id!r} has no shard {index[:20]!r}.")
    cluster = context.engine.hardware.require_cluster()
    data = cluster.download_shard(tensor, int(index), _call_context(context))
    return {**encode_spec(Spec.of(data)), "data": data}


@routes.add("POST /v1/tensors/{id}/wait", Envelope, replies.Empty, "run")
def wait_for_tensor(context: Context, _: Envelope, id: str) -> Reply:
    """Reply once a pending tensor is computed, or with the error of the call that made it."""
    context.engine.residents.get(id, context.caller.owner).wait(_call_context(context))
    return {}


@routes.add("DELETE /v1/tensors/{id}", Message, replies.Empty)
def free_tensor(context: Context, _: Message, id: str) -> Reply:
    """Free a resident tensor."""
    context.engine.residents.get(id, context.caller.oversees)
    context.engine.residents.free([id], context.caller.oversees)
    return {}


@routes.add("POST /v1/leases/{id}", Envelope, replies.Empty)
def renew_lease(context: Context, _: Envelope, id: str) -> Reply:
    """Renew a lease. A lease begins with the first request that keeps a tensor under it."""
    context.engine.residents.renew(context.caller.owner, id)
    return {}


@routes.add("DELETE /v1/leases/{id}", Message, replies.Empty)
def end_lease(context: Context, _: Message, id: str) -> Reply:
    """End a lease, and free its tensors."""
    context.engine.residents.end(context.caller.owner, id)
    context.engine.idempotency.forget(context.caller.owner, id)
    return {}


def _call_context(context: Context) -> CallContext:
    return CallContext(None, context.has_left, context.caller.owner, context.has_left)


def _describe(id: str, tensor: Tensor, ttl: float) -> dict[str, Any]:
    assert tensor.storage is not None
    array, device = tensor.array, tensor.storage.device
    described = {
        "id": id,
        "dtype": name_of(array.dtype),
        "shape": array.shape,
        "device": device,
        "ttl": ttl,
    }
    if isinstance(tensor, ShardedTensor):
        described |= {"sbp": str(tensor.sharding.sbp), "placement": tensor.sharding.placement}
    return {**described, "pending": True} if tensor.is_pending else described
