"""Eager indexing as small graphs, whose keys' ints are arguments. So `x[i]` and `x[i] = row` need
no plan for each `i`, and a write is one call, which the server can make in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._core.cache import Cache
from opyard._core.errors import Error
from opyard._core.graph import INPUT, OUTPUT, Graph, Node, Ref
from opyard._core.spec import MAX_ELEMENTS, Shape
from opyard._core.wire.graphs import encode_graph

Run: TypeAlias = Callable[[str, dict[str, Any]], Any]
"""Sends a call, given its graph's path and its body."""

_MOST_GRAPHS = 256
_POSITIVE, _NEGATIVE = "+", "-"


class OpenKey(NamedTuple):
    """A key of `slice`, with the integers and the slices' bounds set apart."""

    pattern: tuple[Any, ...]
    """It has the sign of each in its place."""
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, key: Sequence[Any]) -> "OpenKey":
        """`key` is a literal, in which a slice is a list."""
        sizes: list[int] = []

        def opened(item: Any) -> Any:
            if type(item) is list:
                return (*map(opened, item[:2]), *item[2:])
            if type(item) is not int or abs(item) > MAX_ELEMENTS:
                return item
            sizes.append(abs(item))
            return _NEGATIVE if item < 0 else _POSITIVE

        pattern = tuple(map(opened, key))
        return cls(pattern, tuple(sizes))


class _Form(NamedTuple):
    """All that a graph depends on."""

    op: str
    tensors: int
    pattern: tuple[Any, ...] | None
    assigns: bool = False
    reshapes: tuple[Shape, Shape] | None = None


class KeyedGraphs:
    """Those that a client has uploaded."""

    def __init__(self, request: Callable[[str, dict[str, Any]], Any]) -> None:
        self._request = request
        self._paths: Cache[str, str] = Cache(_MOST_GRAPHS)

    def slice(self, run: Run, x: Any, key: OpenKey) -> Any:
        return self._call(run, _Form("slice", 1, key.pattern), [x], key.sizes)

    def write(
        self,
        run: Run,
        op: str,
        tensors: Sequence[Any],
        key: OpenKey | None,
        shapes: tuple[Shape, Shape],
    ) -> None:
        """The first tensor gets the value of `op(*tensors, key)`. `shapes` has its own shape, and
        the one in which the op takes it."""
        pattern, sizes = key or (None, ())
        reshapes = None if shapes[0] == shapes[1] else shapes
        self._call(run, _Form(op, len(tensors), pattern, True, reshapes), tensors, sizes)

    def _call(self, run: Run, form: _Form, tensors: Sequence[Any], sizes: Sequence[int]) -> Any:
        name = repr(form)  # which tells 1 from 1.0 and True
        # As in a trace, an int is the length of an empty array, and so can become symbolic.
        args = [*tensors, *(np.empty((0, size), bool) for size in sizes)]
        while True:
            if is_new := (path := self._paths.get(name)) is None:
                upload = encode_graph(_graph(form))
                path = f"/v1/graphs/{self._request('POST /v1/graphs', upload)['id']}"
            try:
                return run(self._paths.put(name, path) if is_new else path, {"args": args})
            except Error as error:
                if is_new or "graph" not in error.context:
                    node = error.context.pop("node", None)  # the caller made no graph
                    error.detail = error.detail.removeprefix(f"Node {node!r}: ")
                    raise
            self._paths.discard(name)  # the server has forgotten it


def _graph(form: _Form) -> Graph:
    op, tensors, pattern, assigns, reshapes = form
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
    if assigns:
        add("assign", x, add("reshape", result, list(reshapes[0])) if reshapes else result)
    else:
        add(OUTPUT, result)
    return Graph(tuple(nodes))
