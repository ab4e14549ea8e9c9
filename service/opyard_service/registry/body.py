"""A graph as the body of an op: its shape rule, its expander, and a source of samples."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import RECORDING, value_of
from opyard._core.dtypes import BOOL, INT64, DType
from opyard._core.errors import Error, within
from opyard._core.graph import Graph, Node
from opyard._core.spec import Shape, Spec
from opyard_service.ir.builder import Builder
from opyard_service.ir.replay import replay
from opyard_service.ir.value import Known, Value
from opyard_service.registry.snapshot import Snapshot

_LENGTHS = (4, 6, 12, 24)  # that splits and reshapes are likely to divide
_GUESSES = 300


@dataclass(frozen=True)
class Body:
    graph: Graph
    weights: Mapping[str, Spec]
    """By digest, which is the id of each variable."""
    scope: Snapshot
    """It holds the ops that the graph calls."""
    is_model: bool = False
    """Its author knows its nodes by name, so errors and plans use those names."""
    counts_streams: bool = True
    """Otherwise, its draws that name no stream all have the same one."""

    def infer(self, /, *inputs: Spec, **attrs: Any) -> list[Spec]:
        values = [Value("input", x, x.constant if isinstance(x, Known) else None) for x in inputs]
        # The caller's builder will expand the op next, and need not bind its calls again.
        caller = RECORDING.get()
        builder = caller.apart(self.scope) if isinstance(caller, Builder) else Builder(self.scope)
        return [Spec.of(each.spec) for each in self._build(builder, values, attrs)]

    def body(self, /, *arrays: Array, **attrs: Any) -> list[Array]:
        builder = RECORDING.get()
        assert isinstance(builder, Builder)
        outputs = self._build(builder, list(map(value_of, arrays)), attrs)
        return [Array(builder, value) for value in outputs]

    def _build(
        self, builder: Builder, inputs: list[Value], attrs: Mapping[str, Any]
    ) -> list[Value]:
        builder.inlining.add(self.graph.nbytes)
        builder.looks += 1
        digests = self.graph.variable_ids
        weights = [builder.weight(digest, self.weights[digest]) for digest in digests]
        results = {node.args[0].node for node in self.graph.outputs}
        outer = builder.folding, builder.label
        earlier = most = builder.draws

        def call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
            nonlocal most
            builder.folding = node.name not in results
            builder.draws = most if self.counts_streams else earlier
            named = {name: _as_number(each) for name, each in kwargs.items()}
            outputs = builder.call(node.op, _as_number(args), named)
            builder.draws = most = max(most, builder.draws)
            return outputs

        def by_name(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
            builder.folding, builder.label = True, node.name
            try:
                return builder.call(node.op, args, kwargs)
            except Error as error:
                raise within(f"Its node {node.name!r} ({node.op})", error) from None

        try:
            each = by_name if self.is_model else call
            return replay(self.graph, builder.snapshot, [*inputs, *weights], each, attrs)[0]
        finally:
            builder.folding, builder.label = outer

    def guesses(self, dtype: DType) -> Iterator[list[Spec]]:
        """Inputs that the body may take, since it does not say. The plainest come first."""
        count, rng = len(self.graph.inputs), random.Random(0)
        fixed = sorted({n for spec in self.weights.values() for n in spec.shape} | self._sizes())
        shapes = [_LENGTHS[-rank:] for rank in (2, 1, 3, 4)]
        shapes += [(*shape[:-1], n) for n, shape in itertools.product(fixed[:16], shapes[:3])]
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
        return {n for n in numbers if type(n) is int and 1 < n <= 2**16}


def pinned(graph: Graph, ops: Mapping[str, str], ids: Mapping[str, str]) -> Graph:
    """The graph with new names for some ops, and new ids for all of its variables."""
    renamed = {node.name: {"id": ids[node.kwargs["id"]]} for node in graph.variables}
    return Graph(
        tuple(
            dataclasses.replace(
                node, op=ops.get(node.op, node.op), kwargs=renamed.get(node.name, node.kwargs)
            )
            for node in graph.nodes
        )
    )


def _as_number(argument: Any) -> Any:
    """What is computed from attributes alone, as `axis + 1` is, may be an attribute again."""
    if isinstance(argument, list):
        return list(map(_as_number, argument))
    if isinstance(argument, Value) and argument.spec.weak and not argument.spec.shape:
        return argument if argument.constant is None else argument.constant.item()
    return argument
