"""Eager writes as small graphs, whose keys' ints are arguments. So `x[i] = row` needs no plan for
each `i`, and is one call, which the server can make in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray
from opyard._core.errors import Error
from opyard._core.graph import INPUT, Graph, Node, Ref
from opyard._core.spec import MAX_ELEMENTS, Shape
from opyard._core.wire.graphs import encode_graph

Run: TypeAlias = Callable[[str, dict[str, Any]], Any]
"""Sends a call, given its graph's path and its body."""

_MOST_GRAPHS = 256
_POSITIVE, _NEGATIVE = "+", "-"


class _Form(NamedTuple):
    """All that a graph depends on."""

    op: str
    tensors: int
    pattern: tuple[Any, ...] | None
    """The key, with the sign of each integer and bound in its place."""
    reshapes: tuple[Shape, Shape] | None


class KeyedWrite:
    """The first of `tensors` gets the value of `op(*tensors, key)`."""

    def __init__(
        self, op: str, tensors: Sequence[Any], key: list[Any] | None, shapes: tuple[Shape, Shape]
    ) -> None:
        """`key` is a literal, in which a slice is a list. `shapes` has the first tensor's own
        shape, and the one in which the op takes it."""
        self.tensors, self.key, self.shape = tensors, key, shapes[1]
        self._sizes: list[int] = []
        pattern = None if key is None else tuple(map(self._opened, key))
        self._form = _Form(op, len(tensors), pattern, None if shapes[0] == shapes[1] else shapes)
        self.name = repr(tuple(self._form))  # which tells 1 from 1.0 and True

    def _opened(self, item: Any) -> Any:
        if type(item) is list:
            return (*map(self._opened, item[:2]), *item[2:])
        if type(item) is not int or abs(item) > MAX_ELEMENTS:
            return item
        self._sizes.append(abs(item))
        return _NEGATIVE if item < 0 else _POSITIVE

    def lengths(self) -> list[NDArray]:
        """The graph's last arguments. As in a trace, an int is the length of an empty array, and so
        can become symbolic."""
        return [np.empty((0, size), bool) for size in self._sizes]

    def graph(self) -> dict[str, Any]:
        return encode_graph(_graph(self._form))


class KeyedGraphs:
    """Those that a client has uploaded."""

    def __init__(self, request: Callable[[str, dict[str, Any]], Any]) -> None:
        self._request = request
        self._paths: Cache[str, str] = Cache(_MOST_GRAPHS)

    def write(self, run: Run, write: KeyedWrite) -> None:
        name, args = write.name, [*write.tensors, *write.lengths()]
        while True:
            if is_new := (path := self._paths.get(name)) is None:
                path = f"/v1/graphs/{self._request('POST /v1/graphs', write.graph())['id']}"
            try:
                run(self._paths.put(name, path) if is_new else path, {"args": args})
                return
            except Error as error:
                if is_new or "graph" not in error.context:
                    node = error.context.pop("node", None)  # the caller made no graph
                    error.detail = error.detail.removeprefix(f"Node {node!r}: ")
                    raise
            self._paths.discard(name)  # the server has forgotten it


def _graph(form: _Form) -> Graph:
    op, tensors, pattern, reshapes = form
    nodes: list[Node] = []

    def add(op: str, *args: Any) -> Ref:
        nodes.append(Node(f"n{len(nodes)}", op, args))
        return Ref(nodes[-1].name)

    def filled(item: Any) -> Any:
        if type(item) is tuple:
            return list(map(filled, item))
        if item not in (_POSITIVE, _NEGATIVE):
            return item
        size = add("length", add(INPUT), 1)
        return add("negative", size) if item == _NEGATIVE else size

    x, *others = (add(INPUT) for _ in range(tensors))
    old = add("reshape", x, list(reshapes[1])) if reshapes else x
    result = add(op, old, *others, *([] if pattern is None else [filled(pattern)]))
    add("assign", x, add("reshape", result, list(reshapes[0])) if reshapes else result)
    return Graph(tuple(nodes))
