"""A graph as the body of an op: its shape rule, its expander, and a source of samples."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import RECORDING, value_of
from opyard._core.dtypes import BOOL, INT64, DType
from opyard._core.graph import Graph, Node
from opyard._core.spec import Shape, Spec
from opyard_service.ir.bodies import StoredGraph
from opyard_service.ir.builder import Builder, recording_builder
from opyard_service.ir.inlining import inline
from opyard_service.ir.value import Known, Value
from opyard_service.registry.snapshot import Snapshot

_LENGTHS = (4, 6, 12, 24)  # that splits and reshapes are likely to divide
_GUESSES = 300
_LONGEST = 2**16


@dataclass(frozen=True)
class Body(StoredGraph):
    scope: Snapshot
    """It holds the ops that the graph calls."""

    def infer(self, /, *inputs: Spec, **attrs: Any) -> list[Spec]:
        values = [Value("input", x, x.constant if isinstance(x, Known) else None) for x in inputs]
        # The caller's builder will expand the op next, and need not bind its calls again.
        caller = RECORDING.get()
        builder = caller.apart(self.scope) if isinstance(caller, Builder) else Builder(self.scope)
        return [Spec.of(each.spec) for each in inline(builder, self, values, attrs)]

    def body(self, /, *arrays: Array, **attrs: Any) -> list[Array]:
        builder = recording_builder()
        outputs = inline(builder, self, list(map(value_of, arrays)), attrs)
        return [Array(builder, value) for value in outputs]

    def guesses(self, dtype: DType) -> Iterator[list[Spec]]:
        """Inputs that the body may take, since it does not say. The plainest come first."""
        count, rng = len(self.graph.inputs), random.Random(0)
        fixed = sorted({n for spec in self.weights.values() for n in spec.shape} | self._sizes())
        shapes = [_LENGTHS[-rank:] for rank in (2, 1, 3, 4)]
        shapes += [(*shape[:-1], n) for n, shape in itertools.product(fixed[:16], shapes[:3])]
        if (n := self._indexed_length()) > _LENGTHS[-1]:
            shapes += [(n,), (n, _LENGTHS[1]), (_LENGTHS[1], n)]
            shapes += [(n, n)] if n * n <= _LONGEST else []
        yield from ([Spec(shape, dtype)] * count for shape in [*shapes, ()])

        def shape() -> Shape:
            return tuple(rng.choices([1, *_LENGTHS[1:], *fixed], k=rng.choice((0, 1, 1, 2, 2, 3))))

        for others in ([dtype], [dtype, INT64, BOOL]):
            for _ in range(_GUESSES):
                dtypes = [dtype, *rng.choices(others, k=count)][:count]
                yield [Spec(shape(), each) for each in dtypes]

    def _sizes(self) -> set[int]:
        lists = (arg for n in self.graph.nodes for arg in (*n.args, *n.kwargs.values()))
        numbers = (n for each in lists if isinstance(each, list) for n in each)
        return {n for n in numbers if type(n) is int and 1 < n <= _LONGEST}

    def _indexed_length(self) -> int:
        """The least that has every element that the body names, as in `x[30]`."""
        nodes = (n for n in self.graph.all_calls() if n.op in ("slice", "update_slice"))
        keys = (x for n in nodes for x in (*n.args, *n.kwargs.values()) if isinstance(x, list))
        needs = (max(i + 1, -i) for key in keys for i in key if type(i) is int)
        return max((n for n in needs if n <= _LONGEST), default=0)


def pinned(graph: Graph, ops: Mapping[str, str], ids: Mapping[str, str]) -> Graph:
    """The graph with new names for some ops, and new ids for all of its variables."""
    renamed = {node.name: {"id": ids[node.kwargs["id"]]} for node in graph.variables}

    def changed(graph: Graph, kwargs: Mapping[str, Any]) -> Graph:
        nodes = (
            Node(x.name, ops.get(x.op, x.op), x.args, kwargs.get(x.name, x.kwargs))
            for x in graph.nodes
        )
        return Graph(tuple(node.with_regions(lambda inner: changed(inner, {})) for node in nodes))

    return changed(graph, renamed)
