"""Calls that run now, and the resident arrays that they leave on the server."""

import collections
import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import layout_of, of_copy
from opyard._array.namespace import Namespace
from opyard._array.symbol import Stored, Symbol, is_view, recording, value_of
from opyard._client.catalog import Mirror, op_path
from opyard._client.connection import Connection
from opyard._client.keyed import KeyedGraphs, OpenKey
from opyard._client.progress import whole
from opyard._core.cache import Cache
from opyard._core.dtypes import PYTHON_NUMBERS, DType, NDArray, as_dtype, as_ndarray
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
from opyard._core.schema import Operand
from opyard._core.spec import Shape, Spec
from opyard._core.wire.literals import as_literal
from opyard._core.wire.tensors import decode_spec, encode_spec, fitted

LEFT_ITS_TRACE = (
    "This array belongs to the trace of a jit function, and was used outside that trace. "
    "Return it from the function instead."
)
_MOST_STATIC_ELEMENTS = 64
_MOST_KEY_PATTERNS = 16
_DATA = operator.itemgetter("data")


class Resident(Stored):
    """The client's hold on an array in the server, which goes when this is collected."""

    _get_again: Callable[[], Symbol | None] | None = None
    first_keys: Cache[str, OpenKey] | None = None
    """Of the slices that have been taken of it, by pattern."""

    def __init__(self, caller: "Caller", described: dict[str, Any]) -> None:
        self.id: str = described["id"]
        self.device: str = described["device"]
        self.caller = caller
        self._collected = caller.connection.lease.collected
        self.spec = decode_spec(described)
        self._is_pending = "pending" in described
        self.sharding: Sharding | None = None
        if "sbp" in described:
            sbp = parse_sbp(described["sbp"], self.spec.ndim)
            self.sharding = Sharding(sbp, tuple(described["placement"]))

    def __del__(self) -> None:
        self._collected.append(self.id)

    def download(self) -> NDArray:
        route = f"GET /v1/tensors/{self.id}"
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

    def moved(self, device: str) -> Array:
        return self.caller.store({"id": self.id, "device": device})

    def resharded(self, sbp: str, placement: Sequence[int] | None) -> Any:
        there = self.caller.using(device=CLUSTER)
        arguments = {"args": [{"id": self.id}, sbp, placement]}
        return there.run(op_path("to_sbp"), arguments, keep=True)[1][0]

    def free(self) -> None:
        if self._collected is not self.caller.connection.lease.collected:
            return  # this is a forked child, and the array is its parent's
        self._get_again = None
        with contextlib.suppress(ArrayLost):
            self.caller.request(f"DELETE /v1/tensors/{self.id}", {})

    def recover_by(self, get_again: Callable[[], Symbol | None]) -> None:
        """`get_again` gives a new array with the same values, or None if it no longer can."""
        self._get_again, self._recovering = get_again, self.caller.array_type._locks()
        self.caller.connection.recovery.handles[self.id] = self

    def note_view(self, view: Symbol) -> None:
        if self._get_again and isinstance(view._value, Resident):
            view._value.recover_by(functools.partial(_taken_again, weakref.ref(view)))

    def released(self, shape: Shape | None = None) -> "Resident":
        released = copy.copy(self)
        released.is_released, released._collected = True, collections.deque()
        released.spec = self.spec if shape is None else Spec(shape, self.spec.dtype)
        return released

    def update(self, op: str, shape: Shape, args: Sequence[Any]) -> None:
        caller, key = self.caller.unfused, None
        if op == "update_slice":
            args, key = args[:-1], OpenKey.of(as_literal(args[-1]))
        *indices, values = args
        # The graph takes a number as it comes, so a constant's checks are made here.
        if type(values) in PYTHON_NUMBERS:
            with np.errstate(over="ignore"):
                values = host_array(values, self.spec.dtype)
        tensors = [{"id": self.id}, *map(encode_tensor, (*indices, values))]
        run = functools.partial(caller.run, keep=False, writes=True)
        caller.keyed.write(run, op, tensors, key, (self.spec.shape, shape))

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
        if op == "slice" and not kwargs and (view := self._sliced_again(*args)) is not None:
            return view
        schema = self.mirror.schema(op)

        def tensor(value: Any, operand: Operand) -> Any:
            nonlocal keep
            if type(value) is np.ndarray and not operand.header_only:
                return value
            keep = keep or isinstance(value, Symbol)
            encode = encode_header if operand.header_only else encode_tensor
            return encode(as_declared(value, operand))

        try:
            given, named = schema.convert(args, kwargs, tensor, as_literal)
            body = {"args": given, "kwargs": named} if named else {"args": given}
            ran, outputs = self.run(op_path(op), body, keep=keep)
        except InvalidCall:
            # Another version may have come, with other parameters.
            if not schema.version or self.mirror.fetch(op) == schema:
                raise
            return self.emit(op, args, kwargs, keep=keep)
        if schema.version and ran != schema.pinned_name:
            self.mirror.forget(op)
            schema = self.mirror.schema(ran)
        return schema.packed(outputs)

    def _sliced_again(self, x: Any = None, key: Any = None, *others: Any) -> Array | None:
        """A key's ints are static for an array's first slice, and arguments once they change."""
        is_resident = isinstance(x, Symbol) and isinstance(x._value, Resident)
        if others or self is not self.root or not is_resident or type(key) is not tuple:
            return None
        held, opened = resident_of(x), OpenKey.of(as_literal(key))
        if held.first_keys is None:
            held.first_keys = Cache(_MOST_KEY_PATTERNS)
        if held.sharding or held.first_keys.setdefault(repr(opened.pattern), opened) == opened:
            return None
        run = functools.partial(self.unfused.run, keep=True)
        view: Array = self.keyed.slice(run, encode_tensor(x), opened)[1][0]
        return view

    def infer(self, value: Resident) -> Spec:
        return value.spec

    def assign(self, root: Symbol, new: Symbol) -> None:
        self.emit("assign", [root, new], {})

    def run(
        self, path: str, body: dict[str, Any], *, keep: bool, writes: bool = False
    ) -> tuple[str, list[Any]]:
        """The version of the op that ran, if this is not a graph, and the outputs."""
        profiles = self.profiles.get()
        if keep or writes or profiles or self.options:
            body["options"] = {"wait": False, **self.options, "keep": keep}
            if profiles:
                body["options"]["profile"] = True
        reply = self.connection.request(
            f"POST {path}/run", body, self.timeout, keeps=keep or writes
        )
        for steps in profiles:
            steps.extend(map(decode_step, reply["steps"]))
        return reply.get("op", ""), list(map(self._array if keep else _DATA, reply["outputs"]))

    def ask(self, question: str, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Infer or explain a call. No tensor's data is sent."""
        schema = self.mirror.current(op)
        args, kwargs = schema.convert(args, kwargs, encode_question, as_literal)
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
        return self._array(reply, is_variable=True), reply["digest"]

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
        return self._array(self.request("POST /v1/tensors", tensor, keeps=True), is_variable=True)

    def _array(self, described: dict[str, Any], *, is_variable: bool = False) -> Array:
        self.connection.lease.seconds = described["ttl"]  # a restarted server may have another
        return self.array_type(self.root, Resident(self.root, described), is_variable=is_variable)


def resident_of(array: Symbol) -> Resident:
    if not isinstance(array._value, Resident):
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


class _ViewId(dict[str, str]):
    """A write to its base releases a view, which must last for as long as a request names it."""

    def __init__(self, held: Resident) -> None:
        self["id"], self._held = held.id, held


def encode_tensor(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Symbol):
        held = resident_of(value)
        return {"id": held.id} if value._view is None else _ViewId(held)
    return as_literal(value) if type(value) in PYTHON_NUMBERS else host_array(value)


def as_declared(value: Any, operand: Operand) -> Any:
    """A list has no dtype of its own, so it takes the one that a model declares."""
    if operand.dtype and isinstance(value, list | tuple):
        return fitted(host_array(value), as_dtype(operand.dtype))
    return value


def encode_question(value: Any, operand: Operand) -> Any:
    value = as_declared(value, operand)
    has_values = operand.static and not isinstance(value, Spec | Symbol)
    needs_data = has_values and host_array(value).size <= _MOST_STATIC_ELEMENTS
    return encode_tensor(value) if needs_data else encode_header(value)


def encode_header(value: Any) -> Any:
    """A tensor without its data. A resident one goes by id, since where it is affects the plan."""
    if isinstance(value, Array) and not isinstance(value._value, Resident):
        return encode_spec(value._backend.infer(value._value))
    if isinstance(value, Symbol) or type(value) in PYTHON_NUMBERS:
        return encode_tensor(value)
    return encode_spec(value if isinstance(value, Spec) else Spec.of(host_array(value)))
