"""`connect`, and the client that it gives."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import of_copy
from opyard._array.symbol import RECORDING, apply, apply_on, numpy_layout
from opyard._client.backoff import RETRY_SECONDS
from opyard._client.calls import Caller, host_array, resident_of
from opyard._client.catalog import Call, Mirror, Ops, op_path
from opyard._client.connection import Connection, Traffic, Transport
from opyard._client.eager import QueueingCaller
from opyard._client.publishing import Publishing, path_part, routable
from opyard._client.transports import Verify
from opyard._core.dtypes import as_dtype, name_of
from opyard._core.errors import InvalidCall, InvalidValue, NoKernel, NotFound
from opyard._core.reports import ArrayInfo, KernelInfo, Plan, Step, decode_plan
from opyard._core.sbp import CLUSTER, checked_placement
from opyard._core.schema import from_fields
from opyard._core.spec import Spec
from opyard._core.wire.tensors import decode_spec
from opyard._tracing.jit import Jitted, Out
from opyard._tracing.micro_batches import BatchArgs, MicroBatches
from opyard._tracing.trace import Trace


def connect(
    url: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
    transport: Transport = "auto",
    verify: Verify = True,
    *,
    retry_seconds: float = RETRY_SECONDS,
) -> "Client":
    """Connect to a server, and mirror its catalog.

    `url` defaults to OPYARD_URL, else to this machine's port 8470, and `token` to OPYARD_TOKEN.
    `timeout` is in seconds, for a whole call. `verify` is a bool, an `ssl.SSLContext` or a CA file.
    A request that a busy server refuses is sent again, for up to `retry_seconds`.
    """
    connection = Connection(
        url,
        token=token,
        timeout=checked_timeout(timeout),
        transport=transport,
        verify=verify,
        retry_seconds=retry_seconds,
    )
    return Client._on(connection, QueueingCaller, timeout)


class Client(Publishing):
    """A connection to a server. Threads may share it. Closing it frees its arrays."""

    _jitted = Jitted

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._connection = caller.connection
        self.ops = self._ops(caller.mirror, functools.partial(_call, caller))

    @classmethod
    def _on(cls, connection: Connection, caller: type[Caller], timeout: float | None) -> Self:
        """The client takes the connection over, and closes it if the catalog cannot be read."""
        try:
            return cls(caller(connection, {} if timeout is None else {"timeout": timeout}))
        except BaseException:
            connection.close()
            raise

    def _ops(self, mirror: Mirror, call: Call) -> Ops:
        return Ops(mirror, call)

    @property
    def xp(self) -> Any:
        """The Array API namespace, whose new arrays are resident on this view's device."""
        return self._caller.namespace

    @property
    def url(self) -> str:
        return self._connection.url

    @property
    def transport(self) -> Transport:
        """How tensors travel: "stream" or "http"."""
        return self._connection.transport

    @property
    def traffic(self) -> Traffic:
        return self._connection.traffic

    def using(
        self,
        *,
        device: str | None = None,
        kernel: str | None = None,
        fuse: bool | None = None,
        batch: bool | None = None,
        experimental: bool | None = None,
        precision: Literal["exact", "tf32", "bfloat16"] | None = None,
        timeout: float | None = None,
        wait: bool | None = None,
        sbp: str | None = None,
        placement: Sequence[int] | None = None,
    ) -> "Client":
        """A view of this client whose calls have these options.

        With `sbp` or `placement` they run on the cluster, and their results lie so.
        """
        given = {
            "device": device or (None if sbp is None and placement is None else CLUSTER),
            "sbp": sbp,
            "placement": None if placement is None else checked_placement(placement),
            "kernel": kernel,
            "fuse": fuse,
            "batch": batch,
            "experimental": experimental,
            "precision": precision,
            "timeout": checked_timeout(timeout),
            "wait": wait,
        }
        return type(self)(self._caller.using(**{k: v for k, v in given.items() if v is not None}))

    def put(
        self,
        array: Any,
        *,
        name: str | None = None,
        replace: bool = False,
        sbp: str | None = None,
        placement: Sequence[int] | None = None,
    ) -> Array:
        """Upload an array, to stay on the server until it is freed or collected.

        An `Array` is copied there. With a `name` like "team.vectors", it is stored for everyone
        to `get`, until it is deleted. `replace` lets it take the place of another.

        With `sbp`, "S(axis)" or "B", it is split among the cluster's workers or given to each.
        `placement` lists their ids, and by default has them all.
        """
        if sbp is not None or placement is not None:
            if name is not None:
                raise InvalidValue("A stored array is not sharded. Get it, and call to_sbp.")
            return self.using(sbp=sbp, placement=placement).put(array)
        if name is not None:
            is_resident = isinstance(array, Array)
            upload = self._caller.encode(array) if is_resident else {"data": host_array(array)}
            route = f"PUT /v1/arrays/{path_part(name, 'an array')}"
            self._caller.request(route, {**upload, "replace": replace})
            return self.get(name)
        options = self._caller.options
        device = options.get("device")
        if isinstance(array, Array) and device == CLUSTER:
            copy: Array = array.to_sbp(
                options.get("sbp", array.sbp or "B"), options.get("placement")
            )
            return copy
        if isinstance(array, Array):
            moved = resident_of(array).moved(device or array.device)
            moved._layout = of_copy(numpy_layout(array))
            return moved
        return self._caller.put(host_array(array), device)

    def get(self, name: str) -> Array:
        """A stored array, whose memory all its readers share.

        It and its views outlive a restart of the server, if the name still has the same values.
        """
        if "." not in routable(name, "an array"):
            raise NotFound(f"There is no stored array {name!r}. A name is like team.vectors.")
        array = self._caller.get(name)
        if isinstance(trace := RECORDING.get(), Trace) and trace.has_specs:  # so each call gets it
            supply = functools.partial(self._caller.get, name)
            array = Array(trace, trace.fresh_input(Spec(array.shape, array.dtype), supply))
        array._read_only = f"The stored array {name} cannot be written to. Write to a copy."
        return array

    def arrays(self) -> list[ArrayInfo]:
        """The stored arrays that `get` would give, by name."""
        listed = self._caller.request("GET /v1/arrays", {})["arrays"]
        return [ArrayInfo(x["name"], tuple(x["shape"]), as_dtype(x["dtype"])) for x in listed]

    def delete(self, name: str) -> None:
        """Delete a stored array. What `get` has already given stays, until it is freed."""
        self._caller.request(f"DELETE /v1/arrays/{path_part(name, 'an array')}", {})

    @overload
    def jit(
        self,
        function: Callable[..., Any],
        /,
        *,
        out: Out = None,
        micro_batches: int = 1,
        batch_args: BatchArgs = (),
    ) -> Jitted: ...
    @overload
    def jit(
        self, /, *, out: Out = None, micro_batches: int = 1, batch_args: BatchArgs = ()
    ) -> Callable[[Callable[..., Any]], Jitted]: ...
    def jit(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        out: Out = None,
        micro_batches: int = 1,
        batch_args: BatchArgs = (),
    ) -> Any:
        """Make a NumPy function run on the server, in one round trip a call.

        Results stay resident if an argument is, unless `out` is "numpy" or "resident". To save
        memory, the arguments at `batch_args` can be cut along axis 0 into `micro_batches` pieces.
        """
        cut = None if micro_batches == 1 else MicroBatches(micro_batches, batch_args)
        jitted = functools.partial(self._jitted, self._caller, out=out, micro_batches=cut)
        return jitted if function is None else jitted(function)

    def infer(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """The Spec of a call's output, or a tuple of them. Arguments are arrays or Specs."""
        trace = RECORDING.get()
        if isinstance(trace, Trace) and trace.caller.connection is self._connection:
            op = trace.schema(op).pinned_name  # the trace now relies on this version
        outputs = self._caller.ask("infer", op, args, kwargs)["outputs"]
        return self._caller.mirror.schema(op).packed([decode_spec(each) for each in outputs])

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan of a call, with why each kernel won or lost. Nothing runs."""
        return decode_plan(self._caller.ask("explain", op, args, kwargs))

    def kernels(
        self, op: str, /, *, dtype: Any = None, device: str | None = None
    ) -> list[KernelInfo]:
        """An op's own kernels. One that runs by its expander may have none."""
        return [
            from_fields(KernelInfo, each) for each in self._kernels(op, dtype, device)["kernels"]
        ]

    def has_kernel(
        self, op: str, /, *args: Any, dtype: Any = None, device: str | None = None, **kwargs: Any
    ) -> bool:
        """Whether the op can run, by a kernel or by its expander.

        With arrays or Specs the answer is exact. With none, it is whether some call could run.
        """
        attributes = [each.name for each in self._caller.mirror.schema(op).attributes]
        self._connection.queue.flush(self._caller.timeout)  # whose failure is no answer
        try:
            if not args and not kwargs:
                device = device or self._caller.options.get("device")
                return bool(self._kernels(op, dtype, device)["runnable"])
            if dtype is not None and "dtype" in attributes:
                kwargs["dtype"] = dtype
            return self.using(device=device).explain(op, *args, **kwargs).runnable
        except (InvalidCall, NoKernel, NotFound):
            return False

    def _kernels(self, op: str, dtype: Any, device: str | None) -> Any:
        self._caller.mirror.schema(op)
        return self._connection.query(
            f"{op_path(op)}/kernels",
            dtype=None if dtype is None else name_of(as_dtype(dtype)),
            device=device,
            timeout=self._caller.timeout,
        )

    @contextlib.contextmanager
    def profile(self) -> Iterator[list[Step]]:
        """Collect the steps that this thread's calls run, each with its time."""
        profiles, steps = self._caller.profiles, list[Step]()
        token = profiles.set((*profiles.get(), steps))
        try:
            yield steps
        finally:
            profiles.reset(token)

    def close(self) -> None:
        """It first waits for the queued calls, and then raises any failure of theirs."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self._caller.options.items())
        return f"Client({self.url!r}, transport={self.transport!r}{options})"


def _call(caller: Caller, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What `yard.ops` does: join the trace that this client is recording, or else run now."""
    if op == "assign":
        return _assign(*args, **kwargs)
    if op == "full":
        args, kwargs = _with_dtype_of_fill(args, kwargs)
    trace = RECORDING.get()
    if not (isinstance(trace, Trace) and trace.caller.connection is caller.connection):
        return apply_on(caller, op, args, kwargs)
    for name, value in caller.options.items():
        if name not in ("timeout", "wait") and trace.caller.options.get(name) != value:
            raise InvalidValue(
                f"{name}={value!r} cannot apply to one op inside a jit function. "
                f"Apply it to the whole function: yard.using({name}={value!r}).jit(...)."
            )
    return apply(op, *args, **kwargs)


def _assign(variable: Array, value: Any) -> Array:
    """As an item assignment, so that the array's views see it."""
    if not isinstance(variable, Array):
        raise InvalidValue("assign writes only to a resident array.")
    variable[...] = value
    return variable


def _with_dtype_of_fill(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """An attribute travels as a Python number, so the dtype of a NumPy scalar is given apart."""
    fill = args[1] if len(args) > 1 else kwargs.get("fill_value")
    dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
    if dtype is None and isinstance(fill, np.generic | np.ndarray) and len(args) <= 3:
        return args[:2], {**kwargs, "dtype": fill.dtype}
    return args, kwargs


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise InvalidValue(f"timeout is a positive number of seconds or None, not {timeout!r}.")
    return timeout
