"""Reduce `x[mask]` where it lies, with no gather, and no length to measure.

It rewrites the graph, since binding the selection's node would already measure its length.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, kind_of, widened
from opyard._core.graph import Graph, Node, Ref
from opyard._core.lengths import are_equal
from opyard_service.ir.builder import internal_call
from opyard_service.ir.inspection import maker_of
from opyard_service.ops.common import cast
from opyard_service.ops.reductions import of_something
from opyard_service.registry.snapshot import Snapshot


class MaskedReduction(Node):
    """Its op reduces `take(x, nonzero(mask)[0], axis=0)`. Its args are `x` and `mask`."""

    def code(self, x: Array, mask: Array, **attributes: Any) -> Any:
        """A selection of whole rows is still gathered, since it may skip most of the memory."""
        if x.ndim == mask.ndim == 1 and are_equal(x.size, mask.size) and x.size > 1:
            whole = xp[self.op](x, **attributes)
            if (maker := maker_of(whole, self.op)) and whole.size == 1:
                shaped, grid = _unflattened(x, mask)
                promoted = cast(shaped, maker.inputs[0].dtype)
                found = _REDUCTIONS[self.op](promoted, grid, **maker.attrs)
                if found is not None:
                    return xp.reshape(cast(found, whole.dtype), whole.shape)
        return xp[self.op](xp.take(x, xp.nonzero(mask)[0], axis=0), **attributes)


def reduce_under_masks(graph: Graph, snapshot: Snapshot) -> Graph:
    """Where reductions are all that read a selection. Each new node stands where the old one that
    read its operand did, so that a write between them changes nothing."""
    if not any(node.op == "nonzero" for node in graph.all_calls()):
        return graph
    nodes = [node.with_regions(lambda x: reduce_under_masks(x, snapshot)) for node in graph.nodes]
    readers: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for ref in node.refs():
            readers[ref.node].append(node)

    def is_only_reduced(take: Node, indices: Ref) -> bool:
        is_take = take.op == "take" and take.kwargs == {"axis": 0} and take.refs()[1:] == [indices]
        is_plain = is_take and list(take.args) == take.refs() and take.args[0].node != indices.node
        return is_plain and all(_reduces(each, take, snapshot) for each in readers[take.name])

    changed: dict[str, list[Node]] = {}
    for node in (each for each in nodes if each.op == "nonzero" and not each.kwargs):
        takes, indices = readers[node.name], Ref(node.name, "out_0")
        is_unsized = len(node.args) == 2 and node.args[1] is None
        if is_unsized and takes and all(is_only_reduced(each, indices) for each in takes):
            changed[node.name] = [Node(node.name, "astype", [node.args[0], "bool"])]
            for take in takes:
                operands, reductions = [take.args[0], Ref(node.name)], readers[take.name]
                changed |= {each.name: [] for each in reductions}
                changed[take.name] = [
                    MaskedReduction(each.name, each.op, operands, each.kwargs)
                    for each in reductions
                ]
    return replace(graph, nodes=tuple(x for node in nodes for x in changed.get(node.name, [node])))


def _reduces(node: Node, take: Node, snapshot: Snapshot) -> bool:
    """A kernel that someone added must still get its op."""
    is_plain = list(node.args) == node.refs() == [Ref(take.name)]
    kernels = snapshot.kernels.get(node.op, ())
    return node.op in _REDUCTIONS and is_plain and all(each.is_built_in for each in kernels)


def _unflattened(x: Array, mask: Array) -> tuple[Array, Array]:
    """A reshape would keep the ops that make them out of the reduction's nest."""
    as_bool = maker_of(mask, "astype")
    ours, theirs = maker_of(x, "reshape"), as_bool and maker_of(as_bool.inputs[0], "reshape")
    if ours and theirs:
        (shaped,), (grid,) = ours.inputs, theirs.inputs
        if shaped.ndim == grid.ndim and all(map(are_equal, shaped.shape, grid.shape)):
            return shaped, cast(grid, BOOL)
    return x, mask


def _filled(op: str, identity: bool) -> Callable[..., Any]:
    def reduction(x: Array, mask: Array, **attributes: Any) -> Any:
        # Times 1 + 0j, an infinite part would make the other one NaN.
        if op == "prod" and kind_of(x.dtype) == "c":
            return None
        return xp[op](xp.where(mask, x, identity), **attributes | {"axis": None})

    return reduction


def _extreme(op: str) -> Callable[..., Any]:
    def reduction(x: Array, mask: Array, **_: Any) -> Any:
        if (kind := kind_of(x.dtype)) == "c":
            return None
        low, high = (False, True) if kind == "b" else (-math.inf, math.inf)
        if kind in "iu":
            low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        found = xp[op](xp.where(mask, x, np.array(low if op == "max" else high, x.dtype)))
        return internal_call(of_something, found, xp.any(mask))[0]

    return reduction


def _mean(x: Array, mask: Array, **_: Any) -> Any:
    total = xp.sum(xp.where(mask, x, False), dtype=widened(x.dtype))
    return total / cast(xp.sum(mask), total.dtype)


def _var(x: Array, mask: Array, *, correction: float, **_: Any) -> Any:
    wide = cast(x, widened(x.dtype))
    centred = xp.where(mask, wide - _mean(wide, mask), False)
    total = xp.sum(xp.square(abs(centred) if kind_of(x.dtype) == "c" else centred))
    return total / cast(xp.maximum(xp.sum(mask) - correction, 0), total.dtype)


def _std(x: Array, mask: Array, **attributes: Any) -> Any:
    """Its gradient is zero where the elements are all equal, as that of `std` is."""
    is_zero = (variance := _var(x, mask, **attributes)) == 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, variance)))


def _norm(x: Array, mask: Array, *, ord: float, **_: Any) -> Any:
    return xp.vector_norm(xp.where(mask, x, False), ord=ord) if 0 <= ord < math.inf else None


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{op: _filled(op, identity=op in ("prod", "all")) for op in ("sum", "prod", "any", "all")},
    **{op: _extreme(op) for op in ("max", "min")},
    "mean": _mean,
    "var": _var,
    "std": _std,
    "vector_norm": _norm,
}
"""Array code for all of `x`, as the op has promoted it, and the op's attributes. None declines."""
