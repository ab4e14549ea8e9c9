"""Read and write `x[i][j]` in one step, which touches nothing else of `x[i]`.

A trace indexes one axis at a time. It writes by taking `x[i]`, updating that, and putting it back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opyard._core.lengths import same
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.strides import is_whole, spelled_out
from opyard_service.ir.value import Value
from opyard_service.ops.integer_indices import take_at_integers, update_at_integers
from opyard_service.registry.selection import Selector

_ALL = slice(None)


class _Part(NamedTuple):
    """`table[key]`. The key has an item for each axis, which may be a `Value` of one integer."""

    table: Value
    key: Sequence[Any]

    @property
    def indices(self) -> dict[int, Value]:
        return {axis: item for axis, item in enumerate(self.key) if isinstance(item, Value)}

    def within(self, key: Sequence[Any]) -> "_Part | None":
        """`table[self.key][key]`, unless both cut one axis."""
        ours = list(self.key)
        axes = [axis for axis, item in enumerate(ours) if isinstance(item, slice)]
        for axis, item in zip(axes, key, strict=True):
            if not (_is_all(ours[axis]) or _is_all(item)):
                return None
            ours[axis] = ours[axis] if _is_all(item) else item
        return _Part(self.table, ours)


def merge_integer_indices(program: Program, selector: Selector) -> Program:
    builder = Builder(selector.snapshot, poll=selector.poll)

    def within(program: Program) -> Program:
        return within_regions(rewrite(program, _Merging(builder, selector).rule).pruned(), within)

    return within(program) if any(map(_taken_axis, program.all_nodes())) else program


class _Merging:
    def __init__(self, builder: Builder, selector: Selector) -> None:
        self._builder, self._selector = builder, selector
        self._parts: dict[Value, _Part] = {}
        """What each value is of a table that has not been overwritten since."""
        self._rows: dict[Value, tuple[Value, Value, int]] = {}
        """The table, the index and the axis of the `take` that gave each value."""
        self._updates: dict[Value, tuple[_Part, Value]] = {}
        """For a new value of a table: what was replaced, and by what."""
        self._bases: dict[Value | None, Value | None] = {}
        """For each view, the value whose memory it may be."""
        self._sources: dict[Value, Value] = {}
        """Of each view that only adds or drops axes of length 1."""

    def rule(self, node: Node) -> Fragment | None:
        call = node.call
        if call.op.updates or node.regions:
            # To read it later would keep its old value alive, and so cost a copy of it.
            gone = set(map(self._base, node.reads if node.regions else node.inputs[:1]))
            self._parts = {x: y for x, y in self._parts.items() if self._base(y.table) not in gone}
        elif call.op.view:
            self._bases[node.outputs[0]] = self._base(node.inputs[0])
        if not all(spec.size for spec in (*call.given, *call.outputs)):
            return None
        if call.op.name not in _RULES or not self._is_ours(node):
            return None
        return _RULES[call.op.name](self, node)

    def _base(self, value: Value | None) -> Value | None:
        return self._bases.get(value, value)

    def _is_ours(self, node: Node) -> bool:
        choice = self._selector.at(node).choose(node.call)
        return not choice.pinned and choice.kernel is not None and choice.kernel.is_built_in

    def relabelled(self, node: Node) -> None:
        (x,), (out,) = node.reads, node.outputs
        if same(*([n for n in each.spec.shape if not same(n, 1)] for each in (x, out))):
            self._sources[out] = self._sources.get(x, x)

    def taken(self, node: Node) -> Fragment | None:
        if not (found := _taken_axis(node)):
            return None
        (x, index), (axis,) = node.reads, found
        key = [index if at == axis else _ALL for at in range(x.spec.ndim)]
        if (made := self._read_within(node, key)) is None:
            self._parts[node.outputs[0]] = _Part(x, key)
        self._rows[node.outputs[0]] = x, self._sources.get(index, index), axis
        return made

    def sliced(self, node: Node) -> Fragment | None:
        key = spelled_out(node.call.attrs["key"], node.call[0].ndim)
        return None if any(item is None for item in key) else self._read_within(node, key)

    def _read_within(self, node: Node, key: Sequence[Any]) -> Fragment | None:
        outer = self._parts.get(next(node.reads))
        if not (part := outer and outer.within(key)):
            return None
        self._parts[node.outputs[0]] = part
        return self._builder.fragment(Scope.of(node), self._read, part).named_as(node)

    def _read(self, part: _Part) -> Sequence[Value]:
        table, key = part.table, [_ALL if isinstance(x, Value) else x for x in part.key]
        if not all(map(_is_all, key)):
            (table,) = self._builder.call("slice", [table, key], {})
        left = [item for item in part.key if isinstance(item, Value | slice)]
        indices = _Part(table, left).indices
        return self._builder.add(
            take_at_integers, [table, *indices.values()], {"axes": (*indices,)}
        )

    def updated(self, node: Node) -> None:
        (x, values), (out,) = node.reads, node.outputs
        key = spelled_out(node.call.attrs["key"], x.spec.ndim)
        if any(item is None for item in key):
            return
        inner = self._updates.get(values)
        if all(map(_is_all, key)) and inner and inner[0].table is x:  # as in `x[i][j] = y`
            self._updates[out] = inner
        elif node.call.loop:
            self._updates[out] = _Part(x, key), values

    def scattered(self, node: Node) -> Fragment | None:
        x, index, row = node.reads
        axis, row = node.call.attrs["axis"] % x.spec.ndim, self._sources.get(row, row)
        if not node.call.loop or row not in self._updates:
            return None
        (old, key), values = self._updates[row]
        index = self._sources.get(index, index)
        is_put_back = same(node.call[2].shape, (*old.spec.shape[:axis], 1, *old.spec.shape[axis:]))
        if self._rows.get(old) != (x, index, axis) or index.spec.ndim or not is_put_back:
            return None
        part = _Part(x, [*key[:axis], index, *key[axis:]])
        self._updates[node.outputs[0]] = part, values
        static = tuple(0 if isinstance(item, Value) else item for item in part.key)
        inputs, attrs = (
            [x, *part.indices.values(), values],
            {"key": static, "axes": (*part.indices,)},
        )
        made = self._builder.fragment(
            Scope.of(node), self._builder.add, update_at_integers, inputs, attrs
        )
        return made.named_as(node)


_RULES: dict[str, Callable[[_Merging, Node], Fragment | None]] = {
    **dict.fromkeys(("reshape", "expand_dims"), _Merging.relabelled),
    "take": _Merging.taken,
    "slice": _Merging.sliced,
    "update_slice": _Merging.updated,
    "scatter_along_axis": _Merging.scattered,
}


def _taken_axis(node: Node) -> tuple[int, ...]:
    """That of a `take` at one integer, if the node is one."""
    call = node.call
    is_one = call.op.name == "take" and not call[1].ndim and call.attrs["axis"] is not None
    return (call.attrs["axis"] % call[0].ndim,) if is_one else ()


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and is_whole(item)
