"""What a caller asks to have computed: a graph, and the tensors to give it."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opyard._core.errors import InvalidType, LimitExceeded
from opyard._core.graph import INPUT, OUTPUT, Graph, Node, Ref
from opyard._core.schema import Operand, Schema
from opyard._core.spec import Spec
from opyard._core.wire.frames import Allocator
from opyard._core.wire.graphs import decode_region
from opyard._core.wire.literals import checked_text, decode_literal, exact_repr, is_graph
from opyard._core.wire.tensors import TensorId, Weak, decode_tensor
from opyard_service.compiler.plan import Argument
from opyard_service.devices.memory.storage import Tensor
from opyard_service.ir.constants import MAX_FOLDED_ELEMENTS
from opyard_service.ir.replay import EVERY_OUTPUT
from opyard_service.ir.strides import contiguous_strides

Finder: TypeAlias = Callable[[Sequence[str]], list[Tensor]]

GRAPH = "graph"
MAX_ARGUMENT_ITEMS = 2**19
"""Binding and hashing take some hundred bytes for each, which nothing reserves."""
NO_DATA = Tensor(np.empty(0))
"""Stands in the slot of a tensor that came as a spec."""


class Inputs:
    """A call's tensors."""

    __slots__ = ("_allocate", "_find", "ids", "keys", "owner", "require_ops", "swaps", "tensors")

    def __init__(
        self,
        find: Finder,
        allocate: Allocator,
        swaps: int = 0,
        owner: Hashable = None,
        require_ops: Callable[[Iterable[str]], None] | None = None,
    ) -> None:
        """`find` gives the resident tensors for some of `owner`'s ids, as of `Residents.swaps`.
        `require_ops` is for an owner who may not call them all."""
        self.swaps, self.owner, self.require_ops = swaps, owner, require_ops
        self._find = find
        self._allocate = allocate
        self.tensors: list[Tensor] = []
        self.keys: list[Hashable] = []
        """What the plan depends on: a tensor's own key, its spec, or its weak spec in a tuple."""
        self.ids: dict[int, str] = {}
        """Of the resident ones, by position."""

    def add(self, written: Iterable[Any]) -> None:
        """Add tensors, in any of the ways that a request may write one."""
        for each in written:
            if type(each) is not np.ndarray:
                each = decode_tensor(each, self._allocate)
            key: Any
            if type(each) is np.ndarray:
                key = (tensor := Tensor(each)).key
            elif type(each) is TensorId:
                key = (tensor := self._find([each.id])[0]).key
                self.ids[len(self.tensors)] = each.id
            elif type(each) is Weak:
                tensor = Tensor(each.array)
                key = (Spec(tensor.array.shape, tensor.array.dtype, weak=True),)
            else:
                tensor, key = NO_DATA, each
            self.tensors.append(tensor)
            self.keys.append(key)

    def add_residents(self, ids: Sequence[str]) -> None:
        tensors = self._find(ids)
        self.ids.update(enumerate(ids, len(self.tensors)))
        self.tensors += tensors
        self.keys += [tensor.key for tensor in tensors]

    def find_again(self) -> None:
        """Another call may have written to a resident one since it was added."""
        for at, tensor in zip(self.ids, self._find(list(self.ids.values())), strict=True):
            self.tensors[at], self.keys[at] = tensor, tensor.key

    def arguments(self) -> list[Argument]:
        return list(map(argument_of, self.keys))


@functools.lru_cache(maxsize=1024)
def argument_of(key: Any) -> Argument:
    """For one of `Inputs.keys`."""
    match key:
        case frozenset():
            ((shape, dtype, place),) = key
            return Argument(Spec(shape, dtype), *place)
        case (shape, dtype):
            spec = Spec(shape, dtype)
        case (Spec() as spec) | (Spec() as spec,):
            pass
    return Argument(spec, contiguous_strides(spec))


@dataclass(slots=True)
class Work:
    key: Hashable
    """Equal for equal graphs, and quicker to make than the graph."""
    graph: Callable[[], Graph]
    inputs: Inputs
    varying: int
    """How many of its first inputs may have symbolic lengths. A built-in op by itself has none,
    since it is planned about as fast as a plan is bound."""
    schema: Schema | None = None
    """The op's, if the graph is a single call."""
    request: tuple[Hashable, ...] | None = None
    """Equal for a request that is sent again, which must not write twice."""
    planned_for: str = ""
    """The device of its plan, once it has one."""

    @property
    def label(self) -> str:
        """In the metrics."""
        return self.schema.name if self.schema else GRAPH

    def output_names(self, count: int) -> list[str]:
        return output_names(self.schema, count)


def output_names(schema: Schema | None, count: int) -> list[str]:
    """Graphs that differ only in names are one graph, so their results go by position."""
    return schema.output_labels(count) if schema else [f"out_{at}" for at in range(count)]


class BoundOp:
    """A graph of one node. Literals stay in the node, and every other tensor is an input. An
    ellipsis, which no literal holds, marks each of those."""

    def __init__(self, schema: Schema, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._schema, self._args, self._kwargs = schema, args, kwargs
        self.label = schema.name
        self._key = exact_repr((schema.pinned_name, args, kwargs))

    def work(self, written: Sequence[Any], inputs: Inputs) -> Work:
        if inputs.require_ops:
            inputs.require_ops(self._op_names)
        inputs.add(written)
        varying = len(written) if self._schema.version else 0
        return Work(self._key, self._graph, inputs, varying, self._schema)

    @functools.cached_property
    def _op_names(self) -> frozenset[str]:
        return self._graph().op_names

    def _graph(self) -> Graph:
        schema, inputs, open_axes = self._schema, list[Node](), list[list[int]]()
        declared = {each.name: each.shape or () for each in schema.inputs}

        def wired(value: Any, name: str | None = None) -> Any:
            if value is ...:
                lengths = enumerate(declared.get(name or "", ()))
                open_axes.append([axis for axis, length in lengths if type(length) is not int])
                inputs.append(Node(f"in{len(inputs)}", INPUT))
                return Ref(inputs[-1].name)
            return [wired(each) for each in value] if isinstance(value, list) else value

        positional = [*map(wired, self._args, declared), *self._args[len(declared) :]]
        named = {checked_text(name): wired(value, name) for name, value in self._kwargs.items()}
        call = Node(schema.name, schema.pinned_name, positional, named)
        result = Node("result", OUTPUT, [Ref(schema.name, EVERY_OUTPUT)])
        return Graph((*inputs, call, result), open_axes=open_axes)


def bind(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], *, runs: bool = True
) -> tuple[BoundOp, list[Any]]:
    """The call, and its inputs as they were written. A run measures its static inputs, so that one
    plan serves many values. A question about a call has their values in its graph."""
    inputs, room = [], MAX_ARGUMENT_ITEMS

    def count(items: int) -> None:
        nonlocal room
        room -= items
        if room < 0:
            raise LimitExceeded(
                f"A call has at most {MAX_ARGUMENT_ITEMS:,} arguments and items of attributes."
            )

    def attribute(written: Any) -> Any:
        lists = [[written]]
        while lists:
            count(len(items := lists.pop()))
            lists += [each for each in items if type(each) is list]
        return decode_region(written) if is_graph(written) else decode_literal(written)

    def tensor(written: Any, operand: Operand) -> Any:
        count(1)
        if type(written) in _NUMBERS or (type(written) is dict and "complex" in written):
            return decode_literal(written)
        if operand.static and not runs and (values := _values(written)) is not None:
            return values
        inputs.append(written)
        return ...

    if kwargs:
        args, kwargs = _by_position(schema, args, kwargs)
    return BoundOp(schema, *schema.convert(args, kwargs, tensor, attribute)), inputs


def op_work(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Inputs) -> Work:
    bound, written = bind(schema, args, kwargs)
    return bound.work(written, inputs)


def graph_work(graph: Graph, args: Sequence[Any], inputs: Inputs) -> Work:
    if inputs.require_ops:
        inputs.require_ops(graph.op_names)
    if len(args) != len(graph.inputs):
        raise InvalidType(f"The graph takes {len(graph.inputs)} arguments, not {len(args)}.")
    inputs.add([decode_literal(x) if type(x) is dict and "complex" in x else x for x in args])
    if graph.variable_ids:
        inputs.add_residents(graph.variable_ids)
    return Work(graph.named_digest, lambda: graph, inputs, len(args))


_NUMBERS = (bool, int, float, str)


def _by_position(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Calls that name their inputs then share a plan, and a batch, with those that do not."""
    args, kwargs = list(args), dict(kwargs)
    for operand in schema.inputs[len(args) :]:
        if (name := operand.label if operand.label in kwargs else operand.name) not in kwargs:
            break
        args.append(kwargs.pop(name))
    return args, kwargs


def _values(written: Any) -> Any:
    match decode_tensor(written, np.empty):
        case Weak(array) | (np.ndarray() as array) if array.size <= MAX_FOLDED_ELEMENTS:
            return array.tolist()
    return None
