"""Calls that run now, and the resident arrays that they leave on the server."""

import collections
import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import layout_of, of_copy
from opyard._array.namespace import Namespace
from opyard._array.symbol import Stored, Symbol, is_view, recording, value_of
from opyard._client.catalog import Mirror, op_path
from opyard._client.connection import Connection
from opyard._client.keyed import KeyedGraphs, KeyedWrite
from opyard._client.progress import whole
from opyard._core.dtypes import PYTHON_NUMBERS, DType, NDArray, as_dtype, as_ndarray, name_of
from opyard._core.errors import (
    NUMPY_ERRORS,
    ArrayLost,
    InvalidCall,
    InvalidType,
    NotFound,
    from_numpy,
)
from opyard._core.lengths import plain
from opyard._core.reports import Step, decode_step
from opyard._core.sbp import CLUSTER, Sharding, parse_sbp
from opyard._core.schema import Operand, Schema
from opyard._core.spec import Shape, Spec
from opyard._core.wire.literals import as_literal
from opyard._core.wire.tensors import encode_spec, fitted

LEFT_ITS_TRACE = (
    "This array belongs to the trace of a jit function, and was used outside that trace. "
    "Return it from the function instead."
)
_MOST_STATIC_ELEMENTS = 64
_MOST_BYTES_WITH_A_BATCH = 2**16
_DATA = operator.itemgetter("data")
_NOWHERE: collections.deque[str] = collections.deque(maxlen=0)


class Description(NamedTuple):
    """Of a resident array. Alike ones share it."""

    spec: Spec
    device: str
    nbytes: int
    key: str
    """It is equal just for those, and quick to hash."""


@functools.lru_cache(maxsize=4096)
def described_as(shape: Shape, dtype: str, device: str) -> Description:
    spec = Spec(shape, dtype)
    return Description(spec, device, spec.nbytes, f"{spec} on {device}")


class Resident(Stored):
    """The client's hold on an array in the server, which goes when this is collected."""

    sharding: Sharding | None = None
    _get_again: Callable[[], Symbol | None] | None = None
    _is_pending = False

    def __init__(self, caller: "Caller", id: str, description: Description) -> None:
        self.id, self.caller, self.description = id, caller, description
        self.spec, self.device = description.spec, description.device
        self._collected = caller.connection.lease.collected
        self.epoch: object = caller.connection.queue.epoch
        """Unless it is the queue's, a call that names this array waits."""

    @classmethod
    def of(cls, caller: "Caller", described: dict[str, Any]) -> "Resident":
        """From a reply."""
        shape, device = tuple(described["shape"]), described["device"]
        held = cls(caller, described["id"], described_as(shape, described["dtype"], device))
        held._is_pending = "pending" in described
        if "sbp" in described:
            sbp = parse_sbp(described["sbp"], len(shape))
            held.sharding, held.epoch = Sharding(sbp, tuple(described["placement"])), None
        return held

    def __del__(self) -> None:
        self._collected.append(self.id)

    def download(self) -> NDArray:
        route, queue = f"GET /v1/tensors/{self.id}", self.caller.connection.queue
        is_asked = (
            queue.calls and self.epoch and self.description.nbytes <= _MOST_BYTES_WITH_A_BATCH
        )
        if is_asked and (read := queue.flush(self.caller.timeout, self.id)) is not None:
            return read
        if self.sharding is None or self.sharding.sbp.kind != "S":
            data: NDArray = self.caller.request(route, {})["data"]
            return data
        sbp, placement = self.sharding
        data = np.empty(self.spec.shape, self.spec.dtype)
        with whole("receiving", data.nbytes):
            for index, shard in enumerate(sbp.cut(data, len(placement))):
                shard[...] = self.caller.request(f"{route}/shards/{index}", {})["data"]
        return data

    def wait(self) -> None:
        if self._is_pending:
            self.caller.request(f"POST /v1/tensors/{self.id}/wait", {})
            self._is_pending = False
        else:
            self.caller.connection.queue.wait()

    def shared_id(self) -> str:
        self.epoch = None  # so whoever has the id sees each call once its line has run
        self.caller.connection.queue.wait()
        return self.id

    def id_for(self, caller: "Caller") -> str:
        return self.id if caller.connection is self.caller.connection else self.shared_id()

    def cancel(self) -> None:
        """A view is then taken again. Any other array is lost, as its next use says."""
        self.epoch, self.is_released = None, True

    def moved(self, device: str) -> Array:
        return self.caller.store({"id": self.id, "device": device})

    def resharded(self, sbp: str, placement: Sequence[int] | None) -> Any:
        there = self.caller.using(device=CLUSTER)
        arguments = {"args": [{"id": self.id}, sbp, placement]}
        return there.run(op_path("to_sbp"), arguments, keep=True)[1][0]

    def free(self) -> None:
        if self._collected is not self.caller.connection.lease.collected:
            return  # this is a forked child, and the array is its parent's
        self.caller.connection.queue.flush(self.caller.timeout)
        self._get_again = self.epoch = None
        with contextlib.suppress(ArrayLost):
            self.caller.request(f"DELETE /v1/tensors/{self.id}", {})

    def recover_by(self, get_again: Callable[[], Symbol | None]) -> None:
        """`get_again` gives a new array with the same values, or None if it no longer can."""
        self._get_again, self._recovering = get_again, self.caller.array_type._locks()
        self.caller.connection.recovery.handles[self.id] = self
        self.epoch = None  # only a call that waits can be made again with a new id

    def note_view(self, view: Symbol) -> None:
        if self._get_again and isinstance(view._value, Resident):
            view._value.recover_by(functools.partial(_taken_again, weakref.ref(view)))

    def released(self, shape: Shape | None = None) -> "Resident":
        released = object.__new__(Resident)
        vars(released).update(vars(self), is_released=True, epoch=None, _collected=_NOWHERE)
        if shape is not None:
            released.description = described_as(shape, name_of(self.spec.dtype), self.device)
            released.spec = released.description.spec
        return released

    def update(self, op: str, shape: Shape, args: Sequence[Any]) -> None:
        key = None
        if op == "update_slice":
            args, key = args[:-1], as_literal(args[-1])
        *indices, values = args
        # The graph takes a number as it comes, so a constant's checks are made here.
        if type(values) in PYTHON_NUMBERS:
            with np.errstate(over="ignore"):
                values = host_array(values, self.spec.dtype)
        tensors = [Reference(self, caller := self.caller)] + [
            Reference(resident_of(x), caller) if isinstance(x, Symbol) else caller.encode(x)
            for x in (*indices, values)
        ]
        caller.write(KeyedWrite(op, tensors, key, (self.spec.shape, shape)))

    def recover(self) -> None:
        if (get_again := self._get_again) is None:
            return
        with self._recovering.own:
            if self._is_lost() and (array := get_again()) is not None:
                new = resident_of(array)
                self.id, new.id = new.id, self.id  # so that collecting `new` frees the lost one
                self._collected, self._is_pending = new._collected, new._is_pending
                self.caller.connection.recovery.handles[self.id] = self

    def _is_lost(self) -> bool:
        route, caller = f"POST /v1/tensors/{self.id}/wait", self.caller
        try:
            caller.connection.request(route, {}, caller.timeout, recovers=False)
        except ArrayLost:
            return True
        return False


def _taken_again(reference: "weakref.ref[Symbol]") -> Symbol | None:
    """A view that turned out to be a copy may have been written to since."""
    if (symbol := reference()) is None or not is_view(symbol):
        return None
    assert symbol._view is not None
    with recording(None):
        again: Symbol = symbol._view.of(symbol._view.take, symbol._view.base)
    return again


Profiles: TypeAlias = ContextVar[tuple[list[Step], ...]]
"""Those that are open in this thread or task."""


class Caller:
    """Sends calls with one set of options. It is the backend of resident arrays."""

    array_type = Array

    def __init__(
        self, connection: Connection, options: dict[str, Any], root: "Caller | None" = None
    ) -> None:
        self.connection = connection
        self.options = options
        self.timeout: float | None = options.get("timeout")
        # An array outlives the view that made it, so its own calls use the client's options.
        self.root: Caller = root or self
        self.mirror: Mirror = root.mirror if root else Mirror(connection, self.timeout)
        self.profiles: Profiles = root.profiles if root else ContextVar("profiles", default=())
        self.snapshots: weakref.WeakValueDictionary[Any, Any] = (
            root.snapshots if root else weakref.WeakValueDictionary()
        )
        self.keyed: KeyedGraphs = root.keyed if root else KeyedGraphs(self.request)

    @functools.cached_property
    def unfused(self) -> "Caller":
        """Its graphs compile no more than an op does that is called alone."""
        return self.using(fuse=False)

    def using(self, **options: Any) -> "Caller":
        return type(self)(self.connection, self.options | options, self.root)

    def workers(self) -> list[int]:
        """The ids of the cluster's workers, if there is one."""
        return [
            each["id"]
            for each in self.connection.query("/v1/server", timeout=self.timeout).get("workers", ())
        ]

    @functools.cached_property
    def namespace(self) -> Namespace:
        return Namespace(self)

    @property
    def devices(self) -> tuple[str, ...]:
        return self.connection.devices

    @property
    def default_device(self) -> str:
        asked = self.options.get("device", self.connection.default_device)
        return next((name for name in self.devices if name.partition(":")[0] == asked), asked)

    def request(self, route: str, body: dict[str, Any], *, keeps: bool = False) -> Any:
        return self.connection.request(route, body, self.timeout, keeps=keeps)

    def emit(
        self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], *, keep: bool = False
    ) -> Any:
        """The results stay resident with `keep`, or if an argument is."""
        schema = self.mirror.schema(op)

        def tensor(value: Any, operand: Operand) -> Any:
            nonlocal keep
            if type(value) is np.ndarray and not operand.header_only:
                return value
            if isinstance(value, Symbol):
                keep = True
                if type(value._value) is Resident:
                    return Reference(value_of(value), self)
            encode = self.encode_header if operand.header_only else self.encode
            return encode(as_declared(value, operand))

        try:
            given, named = schema.convert(args, kwargs, tensor, as_literal)
            body = {"args": given, "kwargs": named} if named else {"args": given}
            if keep:
                ran, outputs = self.run_kept(op, schema, body)
            else:
                ran, outputs = self.run(op_path(op), body, keep=False, reads=False)
        except InvalidCall:
            # Another version may have come, with other parameters.
            if not schema.version or self.mirror.fetch(op) == schema:
                raise
            return self.emit(op, args, kwargs, keep=keep)
        if schema.version and ran != schema.pinned_name:
            self.mirror.forget(op)
            schema = self.mirror.schema(ran)
        return schema.packed(outputs)

    def run_kept(self, op: str, schema: Schema, body: dict[str, Any]) -> tuple[str, list[Any]]:
        return self.run(op_path(op), body, keep=True)

    def write(self, write: KeyedWrite) -> None:
        self.keyed.write(functools.partial(self.unfused.post, keep=False, writes=True), write)

    def infer(self, value: Resident) -> Spec:
        return value.spec

    def assign(self, root: Symbol, new: Symbol) -> None:
        self.emit("assign", [root, new], {})

    def run(
        self,
        path: str,
        body: dict[str, Any],
        *,
        keep: bool,
        writes: bool = False,
        reads: bool = True,
    ) -> tuple[str, list[Any]]:
        """The version of the op that ran, if this is not a graph, and the outputs."""
        reply = self.post(path, body, keep=keep, writes=writes, reads=reads)
        return reply.get("op", ""), list(map(self.array_of if keep else _DATA, reply["outputs"]))

    def post(
        self,
        path: str,
        body: dict[str, Any],
        *,
        keep: bool,
        writes: bool = False,
        reads: bool = True,
    ) -> Any:
        """Run a call, for its reply. `reads` and `writes` are of resident arrays."""
        profiles = self.profiles.get()
        if keep or writes or profiles or self.options:
            body["options"] = {"wait": False, **self.options, "keep": keep}
            if profiles:
                body["options"]["profile"] = True
        reply = self.connection.request(
            f"POST {path}/run", body, self.timeout, keeps=keep or writes, names_arrays=reads
        )
        for steps in profiles:
            steps.extend(map(decode_step, reply["steps"]))
        return reply

    def ask(self, question: str, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Infer or explain a call. No tensor's data is sent."""
        schema = self.mirror.current(op)
        args, kwargs = schema.convert(args, kwargs, self._encode_question, as_literal)
        body = {"args": args, "kwargs": kwargs, "options": self.question_options}
        return self.request(f"POST {op_path(op)}/{question}", body)

    @property
    def question_options(self) -> dict[str, Any]:
        """A plan for a GPU can be read from a server that has none."""
        is_for_gpu = self.options.get("device", "cpu") != "cpu"
        return {**self.options, "suppose": True} if is_for_gpu else dict(self.options)

    def create(self, op: str, args: Sequence[Any], device: str) -> Any:
        """Call an op that takes no tensors, for a resident array."""
        return self.using(device=device).emit(op, args, {}, keep=True)

    def put(self, array: NDArray, device: str | None) -> Array:
        if device == CLUSTER:
            resident = self._put_sharded(array)
        else:
            resident = self.store({**encode_spec(Spec.of(array)), "data": array, "device": device})
        resident._layout = of_copy(layout_of(array))
        return resident

    def _put_sharded(self, array: NDArray) -> Array:
        """A split array goes a shard at a time, so that nothing on the way holds all of it."""
        sbp = parse_sbp(self.options.get("sbp", "B"), array.ndim)
        placement = self.options.get("placement")
        if sbp.kind == "S" and placement is None:
            placement = self.workers() or None
        if sbp.kind != "S" or placement is None:
            return self.store({"data": array, "sbp": str(sbp), "placement": placement})
        with whole("sending", array.nbytes):
            shards = [
                self.store({"data": shard, "sbp": "B", "placement": [worker]})
                for shard, worker in zip(sbp.cut(array, len(placement)), placement, strict=True)
            ]
        return self.store({"shards": [each.id for each in shards], "sbp": str(sbp)})

    def get(self, name: str) -> Array:
        """A stored array, which is got again if the server loses the handle."""
        array, digest = self._stored(name, self.options.get("device"))
        held = resident_of(array)
        held.recover_by(functools.partial(self._unchanged, name, held.device, digest))
        return array

    def _stored(self, name: str, device: str | None) -> tuple[Array, str]:
        reply = self.request("POST /v1/tensors", {"id": name, "device": device}, keeps=True)
        return self.array_of(reply, is_variable=True), reply["digest"]

    def _unchanged(self, name: str, device: str, digest: str) -> Array:
        lost = f"The server restarted or let go of this handle, and the stored array {name} has"
        try:
            array, found = self._stored(name, device)
        except NotFound:
            raise ArrayLost(f"{lost} been deleted.") from None
        if found != digest:
            raise ArrayLost(f"{lost} been replaced. Get it again, for its new values.")
        return array

    def store(self, tensor: dict[str, Any]) -> Array:
        return self.array_of(self.request("POST /v1/tensors", tensor, keeps=True), is_variable=True)

    def array_of(self, described: dict[str, Any], *, is_variable: bool = False) -> Array:
        self.connection.lease.seconds = described["ttl"]  # a restarted server may have another
        return self.array_type(
            self.root, Resident.of(self.root, described), is_variable=is_variable
        )

    def encode(self, value: Any) -> Any:
        """A tensor, as a request has it."""
        if type(value) is np.ndarray:
            return value
        if isinstance(value, Symbol):
            held = resident_of(value)
            return {"id": held.id_for(self)} if value._view is None else Reference(held, self)
        return as_literal(value) if type(value) in PYTHON_NUMBERS else host_array(value)

    def encode_header(self, value: Any) -> Any:
        """A tensor without its data. A resident one goes by id, since its place matters."""
        if isinstance(value, Array) and not isinstance(value._value, Resident):
            return encode_spec(value._backend.infer(value._value))
        if isinstance(value, Symbol) or type(value) in PYTHON_NUMBERS:
            return self.encode(value)
        return encode_spec(value if isinstance(value, Spec) else Spec.of(host_array(value)))

    def _encode_question(self, value: Any, operand: Operand) -> Any:
        value = as_declared(value, operand)
        has_values = operand.static and not isinstance(value, Spec | Symbol)
        needs_data = has_values and host_array(value).size <= _MOST_STATIC_ELEMENTS
        return self.encode(value) if needs_data else self.encode_header(value)


def resident_of(array: Symbol) -> Resident:
    if type(array._value) is not Resident:
        raise InvalidType(LEFT_ITS_TRACE)
    resident: Resident = value_of(array)
    return resident


def host_array(value: Any, dtype: DType | None = None) -> NDArray:
    if isinstance(value, Spec):
        raise InvalidType(f"{value!r} has no data. Only infer, explain and has_kernel take a Spec.")
    try:
        return as_ndarray(value) if dtype is None else np.asarray(plain(value), dtype)
    except NUMPY_ERRORS as error:
        raise from_numpy(error) from None


class Reference(dict[str, str]):
    """A resident array in a request. A write to its base releases a view, which must last for as
    long as a request names it."""

    __slots__ = ("held",)

    def __init__(self, held: Resident, caller: Caller) -> None:
        self["id"], self.held = held.id_for(caller), held


def as_declared(value: Any, operand: Operand) -> Any:
    """A list has no dtype of its own, so it takes the one that a model declares."""
    if operand.dtype and isinstance(value, list | tuple):
        return fitted(host_array(value), as_dtype(operand.dtype))
    return value
