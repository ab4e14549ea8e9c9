"""Which eager calls need not wait, and what their results will be.

A call is queued if one like it has succeeded, and the server said that it may be. The client then
knows the results' specs, and chooses their ids. A view is queued from the first.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._client.call_queue import Form
from opyard._client.calls import Caller, Description, Reference, Resident, described_as
from opyard._client.catalog import op_path
from opyard._client.connection import Connection
from opyard._client.keyed import KeyedWrite
from opyard._client.view_shapes import VIEWS, view_shape
from opyard._core.cache import Cache
from opyard._core.dtypes import name_of
from opyard._core.errors import InvalidCall
from opyard._core.sbp import CLUSTER
from opyard._core.schema import Operand, Schema
from opyard._core.wire.literals import exact_repr

_MOST_KNOWN = 4096
_MOST_SENT_BYTES = 2**18
"""Of a queued call's NumPy arrays, which are copied."""
_SENT_BYTES_PER_LOAD, _RESIDENT_BYTES_PER_LOAD = 2**10, 2**21
_MOST_LOAD = 32
"""For one call's resident arrays, so that calls on the largest still go in batches."""
_QUEUED_OPTIONS = frozenset(
    {"device", "fuse", "batch", "experimental", "precision", "timeout", "wait"}
)
_INPUT: dict[str, Any] = {}
"""Stands for a tensor in a form."""
_INT_BITS = (7, 8, 15, 16, 31, 32, 63)
_INT_CLASSES = [next(most for most in _INT_BITS if bits <= most) for bits in range(64)]


class _Known(NamedTuple):
    """What calls of one signature do."""

    form: Form
    results: Sequence[Description]
    load: int
    may_queue: bool = True


_SEEN_ONCE, _STAYS_STATIC = (_Known({}, (), 0, may_queue=False) for _ in range(2))
"""For the signature that leaves a call's numbers open, while no such call has run."""


class _Signature:
    """Reads a call's encoded arguments, for all that decides its results' specs."""

    __slots__ = ("_epoch", "_op", "must_wait", "numbers", "parts", "resident", "sent", "tensors")

    def __init__(self, op: str, epoch: object, *parts: Hashable) -> None:
        self._op, self._epoch = op, epoch
        self.parts = [op, *parts]
        self.tensors: list[Any] = []
        """With the numbers among them."""
        self.numbers: list[Any] = []
        """Those that may be open."""
        self.resident = self.sent = 0
        """These two are the bytes of the tensors."""
        self.must_wait = False

    def tensor(self, value: Any, operand: Operand | None = None) -> None:
        if type(value) is Reference:
            held = value.held
            self.must_wait |= held.epoch is not self._epoch
            self.parts.append(held.description.key)
            self.resident += held.description.nbytes
            self.tensors.append({"id": held.id})
        elif type(value) is np.ndarray:
            self.parts.append((value.shape, value.dtype))
            self.sent += value.nbytes
            self.must_wait |= self.sent > _MOST_SENT_BYTES
            self.tensors.append(value if self.must_wait else value.copy())
        elif kind := _number_class(self._op, value, operand):
            self.parts.append(kind)
            self.numbers.append(value)
            self.tensors.append(value)
        else:
            self.must_wait |= type(value) is dict  # a spec
            self.attribute(value)

    def attribute(self, value: Any) -> None:
        self.parts.append(exact_repr(value))

    def inputs(self, *, are_open: bool) -> list[Any]:
        if are_open or not self.numbers:
            return self.tensors
        return [each for each in self.tensors if type(each) not in (int, float)]


class QueueingCaller(Caller):
    def __init__(
        self, connection: Connection, options: dict[str, Any], root: "QueueingCaller | None" = None
    ) -> None:
        super().__init__(connection, options, root)
        self._known: Cache[Hashable, _Known] = root._known if root else Cache(_MOST_KNOWN)
        self._views: Cache[Hashable, _Known] = root._views if root else Cache(_MOST_KNOWN)
        """Apart, since a loop over rows would push out all else."""
        # A timeout that was set for these very calls is expected from their own lines.
        is_usual = self.timeout == self.root.timeout and _QUEUED_OPTIONS.issuperset(options)
        self._queues = is_usual and not options.get("wait") and options.get("device") != CLUSTER
        self._options_key = repr(options)

    def run_kept(self, op: str, schema: Schema, body: dict[str, Any]) -> tuple[str, list[Any]]:
        if schema.version or not self._queues or self.profiles.get():
            return super().run_kept(op, schema, body)
        args, kwargs = body["args"], body.get("kwargs", {})
        call = _Signature(op, self.connection.queue.epoch, self._options_key, *kwargs)
        schema.convert(args, kwargs, call.tensor, call.attribute)
        if call.must_wait:
            return super().run_kept(op, schema, body)
        key: Hashable = tuple(call.parts)
        if op in VIEWS and (view := self._views.get(key) or self._new_view(op, key, args, kwargs)):
            return op, self._queued(view, call.tensors, 0)
        if call.numbers:
            if (results := self._with_open_numbers(schema, key, call, body)) is not None:
                return op, results
            key = key, exact_repr(call.numbers)
        known = self._known.get(key)
        if known and (known.may_queue or (op == "take" and _takes_within(*args, **kwargs))):
            return op, self._queued(known, call.inputs(are_open=False), call.sent)
        return op, self._learning(schema, key, call, body, are_open=False)

    def _new_view(
        self, op: str, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> _Known | None:
        if self is not self.root or not args or type(args[0]) is not Reference:
            return None
        spec, device = args[0].held.spec, args[0].held.device
        if (shape := view_shape(op, spec.shape, args[1:], kwargs)) is None:
            return None
        form = self._form(op, [_INPUT, *args[1:]], kwargs)
        return self._views.put(
            key, _Known(form, [described_as(shape, name_of(spec.dtype), device)], 1)
        )

    def _with_open_numbers(
        self, schema: Schema, key: Hashable, call: _Signature, body: dict[str, Any]
    ) -> list[Any] | None:
        """A number is a constant of the plan until it has had a second value, as a length is. None
        leaves the call to be made so."""
        if (key, exact_repr(call.numbers)) in self._known:
            return None
        known = self._known.get(key)
        if known is None:
            self._known.put(key, _SEEN_ONCE)
        elif known.may_queue:
            return self._queued(known, call.tensors, call.sent)
        elif known is _SEEN_ONCE:
            try:
                return self._learning(schema, key, call, body, are_open=True)
            except InvalidCall:  # as from `clip`, which takes a constant that no dtype would
                self._known.put(key, _STAYS_STATIC)
        return None

    def _learning(
        self,
        schema: Schema,
        key: Hashable,
        call: _Signature,
        body: dict[str, Any],
        *,
        are_open: bool,
    ) -> list[Any]:
        """Make the call and wait, and remember what it gave."""
        op, given = schema.name, (body["args"], body.get("kwargs", {}))

        def is_open(value: Any, operand: Operand) -> bool:
            return are_open and _number_class(op, value, operand) is not None

        def in_form(value: Any, operand: Operand) -> Any:
            is_input = type(value) in (Reference, np.ndarray) or is_open(value, operand)
            return _INPUT if is_input else value

        def in_request(value: Any, operand: Operand) -> Any:
            if not is_open(value, operand):
                return value
            return {"dtype": name_of(np.dtype(type(value))), "data": value, "weak": True}

        args, kwargs = schema.convert(*given, in_request, _unchanged)
        reply = self.post(op_path(op), {"args": args, "kwargs": kwargs}, keep=True)
        arrays = list(map(self.array_of, reply["outputs"]))
        if not any(each._value.sharding for each in arrays):
            results = [each._value.description for each in arrays]
            nbytes = sum(each.nbytes for each in results) + (op != "take") * call.resident
            form = self._form(op, *schema.convert(*given, in_form, _unchanged))
            self._known.put(
                key, _Known(form, results, _load(nbytes), reply.get("may_queue", False))
            )
        return arrays

    def _form(self, op: str, args: list[Any], kwargs: dict[str, Any]) -> Form:
        return {"op": op, "args": args, "kwargs": kwargs, "options": {**self.options, "keep": True}}

    def _queued(self, known: _Known, inputs: list[Any], sent: int) -> list[Any]:
        queue, root = self.connection.queue, self.root
        results = [Resident(root, next(queue.ids), each) for each in known.results]
        queue.add(known.form, inputs, results, known.load + sent // _SENT_BYTES_PER_LOAD)
        return [self.array_type(root, each) for each in results]

    def write(self, write: KeyedWrite) -> None:
        call = _Signature(write.name, self.connection.queue.epoch)
        for each in write.tensors:
            call.tensor(each)
        if call.must_wait or self.profiles.get() or (part := _written_part(write)) is None:
            super().write(write)
            return
        # A write whose values fit this part is like one that fitted another.
        values = _shape_of(write.tensors[-1])
        key = (*call.parts, None if part[len(part) - len(values) :] == values else part)
        if (known := self._known.get(key)) is None:
            super().write(write)
            form = {"graph": write.graph(), "options": self.unfused.options}
            self._known.put(key, _Known(form, (), 0))
            return
        load = _load(math.prod(part) * write.tensors[0].held.spec.dtype.itemsize)
        self._queued(known._replace(load=load), [*call.tensors, *write.lengths()], call.sent)


def _number_class(op: str, value: Any, operand: Operand | None) -> Hashable:
    """Equal for numbers that fit the same dtypes. None for one that is always a constant."""
    if type(value) not in (int, float):
        return None
    if op == "pow" and operand and operand.name == "x2" and -1 <= value <= 4:
        return None  # these powers have faster forms
    if type(value) is float:
        return float
    bits = (~value if value < 0 else value).bit_length()
    return (value < 0, _INT_CLASSES[bits]) if bits < len(_INT_CLASSES) else None


def _written_part(write: KeyedWrite) -> tuple[int, ...] | None:
    """Its shape. None, unless the write is known to lie within the array."""
    if write.key is not None:
        return view_shape("slice", write.shape, [write.key], {})
    indices = write.tensors[1]
    return indices.shape if _lie_within(indices, math.prod(write.shape)) else None


def _takes_within(x: Any, indices: Any, axis: int | None = None) -> bool:
    shape = _shape_of(x)
    return bool(shape) and _lie_within(indices, math.prod(shape) if axis is None else shape[axis])


def _lie_within(indices: Any, length: int) -> bool:
    """Only indices that are here can be checked here."""
    if type(indices) is not np.ndarray or indices.dtype.kind not in "iu" or not indices.size:
        return False
    if indices.size == 1:
        return bool(-length <= indices.item() < length)
    return -length <= int(indices.min()) and int(indices.max()) < length


def _shape_of(tensor: Any) -> tuple[int, ...]:
    return tensor.held.spec.shape if type(tensor) is Reference else np.shape(tensor)


def _load(nbytes: int) -> int:
    return min(1 + nbytes // _RESIDENT_BYTES_PER_LOAD, _MOST_LOAD)


def _unchanged(value: Any) -> Any:
    return value
