"""Compute the readers of joins and slices piece by piece, so that nothing between them is stored.

A join, such as a `concat` or a `pad`, is by now a chain of updates of a blank. Its **seams** are
where its parts meet. The seams of all that an elementwise result reads cut it into a grid. Within
a cell each join is just one of its parts, so each cell is one nest with no masks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._array.symbol import xp
from opyard._core.lengths import are_equal, hint, same, structure
from opyard._core.spec import Shape
from opyard_service.ir.builder import Builder, Scope, internal_call, recording_builder
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import within_regions
from opyard_service.ir.rules import Map
from opyard_service.ir.strides import is_whole, span, spelled_out
from opyard_service.ir.value import Value
from opyard_service.ops.creation import blank, blank_array
from opyard_service.ops.joins import update_slice
from opyard_service.ops.views import slice_
from opyard_service.registry.selection import Selector

MAX_CELLS = 32
MAX_MEMBERS = 128
MAX_NODES = 1024
"""Of an expression, counted once for each cell."""
FEWEST_ELEMENTS_TO_CUT = 2**16
"""Each cell is a step, and may be a compile."""


class Run(NamedTuple):
    """Evenly spaced positions along an axis."""

    first: int
    length: int
    step: int = 1

    def within(self, outer: "Run") -> "Run":
        """The same positions, along the axis that `outer` was taken from."""
        return Run(outer.first + self.first * outer.step, self.length, self.step * outer.step)

    def before(self, seam: int) -> int:
        """How many of its positions come before it crosses a seam, if it goes on that far."""
        if self.step > 0:
            return -((self.first - seam) // self.step)
        return (self.first - seam) // -self.step + 1

    def as_slice(self, axis_length: int) -> slice:
        if same(self, (0, axis_length, 1)):
            return slice(None)
        last = self.first + (self.length - 1) * self.step
        stop = last + 1 if self.step > 0 else last - 1 if last else None
        return slice(self.first, stop, self.step)


Box: TypeAlias = Sequence[Run]
Path: TypeAlias = tuple[Node, ...] | None
"""The slices and joins through which an expression's result reads a value. None, if it may read
an element more than once."""


def cut_at_seams(program: Program, selector: Selector) -> Program:
    program = within_regions(program, lambda region: cut_at_seams(region, selector))
    if not any(node.call.op in (slice_, update_slice) for node in program.nodes):
        return program
    builder = Builder(selector.snapshot, poll=selector.poll)
    made: dict[Node, Fragment] = {}
    for root, members in _expressions(program, selector).items():
        expression = _Expression(root, members)
        if (grid := expression.grid()) is not None:
            arguments = expression.code, (), {"grid": grid}
            made[root] = builder.fragment(Scope.of(root), builder.trace, *arguments).named_as(root)
    if not made:
        return program
    nodes: list[Node] = []
    replacements: dict[Value, Value] = {}
    for node in program.nodes:
        new, outputs = made.get(node) or Fragment([node], node.outputs)
        nodes += (each.rewired(replacements) for each in new)
        pairs = zip(node.outputs, outputs, strict=True)
        replacements |= {old: replacements.get(x, x) for old, x in pairs if x is not old}
    return program.rebuilt(nodes, replacements).pruned()


def _expressions(program: Program, selector: Selector) -> dict[Node, list[Node]]:
    """Each result that would gain, with the nodes that only it needs. No element is computed twice,
    and so an elementwise node belongs only if one path leads to it."""
    readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for reader, values in [(None, program.outputs), *((x, x.reads) for x in program.nodes)]:
        for value in values:
            readers[value].append(reader)
    roots: dict[Node | None, Node] = {}
    paths: dict[Node | None, Path] = {}
    members: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in reversed(list(_movable(program, selector))):
        (out,), rule = node.outputs, node.call.loop
        ours = [each for each in readers[out] if each in roots and _takes_pieces(each, out)]
        found = {roots[each] for each in ours}
        ways = {_path_through(each, paths[each], out) for each in ours}
        path = ways.pop() if len(ways) == 1 else None
        root = found.pop() if len(found) == 1 and len(ours) == len(readers[out]) else None
        # A fault must be found in the elements that a slice drops, too.
        may_move = not isinstance(rule, Map) or (path is not None and rule.fault is None)
        if root and may_move and root.tick == node.tick and len(members[root]) < MAX_MEMBERS:
            roots[node], paths[node] = root, path
            members[root].append(node)
        elif node.call.op is not update_slice:
            roots[node], paths[node] = node, ()

    def gains(node: Node) -> bool:
        return node.call.op is update_slice or (node.call.op is not slice_ and bool(paths[node]))

    return {root: nodes[::-1] for root, nodes in members.items() if any(map(gains, nodes))}


def _movable(program: Program, selector: Selector) -> Iterator[Node]:
    """Slices, joins and elementwise nodes, but for those that may be a kernel's epilogue."""
    joins: set[Value | None] = set()
    of_kernels: set[Value] = set()
    for node in program.nodes:
        call, choice = node.call, selector.at(node).choose(node.call)
        rule, kernel = call.loop, choice.kernel
        is_map = isinstance(rule, Map) and not (rule.counts or call.op.internal)
        if (kernel and kernel.takes_epilogue) or (
            is_map and not of_kernels.isdisjoint(node.inputs)
        ):
            of_kernels.update(node.outputs)
        elif call.op is blank:
            joins.update(node.outputs)
        elif choice.claims or not (kernel and kernel.is_built_in) or call.is_empty:
            continue
        elif call.op is update_slice and rule and node.inputs[0] in joins:
            if all(isinstance(x, slice) and x.step is None for x in call.attrs["key"]):
                joins.update(node.outputs)
                yield node
        elif is_map or call.op is slice_:
            yield node


def _is_broadcast(value: Value, shape: Shape) -> bool:
    return value.spec.ndim != len(shape) or not all(map(are_equal, value.spec.shape, shape))


def _takes_pieces(reader: Node | None, value: Value) -> bool:
    """A small join is not worth cutting up the large result that it is broadcast to."""
    is_map = reader is not None and isinstance(reader.call.loop, Map)
    return not (reader and is_map and _is_broadcast(value, reader.call.out.shape))


def _path_through(reader: Any, path: Path, value: Value) -> Path:
    if path is None or isinstance(reader.call.loop, Map):
        return path
    if reader.call.op is update_slice and value is reader.inputs[1]:
        return None if _is_broadcast(value, reader.call.loop.part.shape) else (*path, reader)
    return path if reader.call.op is update_slice else (*path, reader)


def _runs(node: Node) -> Iterator[tuple[Any, Run]]:
    """Each item of its key, with the positions that it takes. None takes them of no axis."""
    lengths = iter(node.call[0].shape)
    for item in spelled_out(node.call.attrs["key"], node.call[0].ndim):
        if item is None:
            yield item, Run(0, 1)
        elif isinstance(item, slice):
            yield item, Run(*span(item, next(lengths)))
        else:
            length = next(lengths)
            yield item, Run(item + length if item < 0 else item, 1)


class _Expression:
    def __init__(self, root: Node, members: Sequence[Node]) -> None:
        (self._result,) = root.outputs
        self._makers = {node.outputs[0]: node for node in (*members, root)}
        self._pieces: dict[Hashable, Any] = {}

    def grid(self) -> list[list[Run]] | None:
        """The runs between seams on each axis. None, if cutting would cost more than it saves."""
        seams: dict[Value, list[list[int]]] = {}
        for value, node in self._makers.items():
            seams[value] = [[] for _ in value.spec.shape]
            for axis, seam in self._seams_of(node, seams):
                if 0 < seam < value.spec.shape[axis] and seam not in seams[value][axis]:
                    seams[value][axis].append(seam)
            if sum(map(len, seams[value])) > MAX_CELLS:
                return None
        grid = [
            [Run(a, b - a) for a, b in itertools.pairwise([0, *sorted(inner), length])]
            for inner, length in zip(seams[self._result], self._result.spec.shape, strict=True)
        ]
        count = math.prod(map(len, grid))
        if count > MAX_CELLS or count * len(self._makers) > MAX_NODES:
            return None
        is_small = hint(self._result.spec.size) < FEWEST_ELEMENTS_TO_CUT
        return None if count > 1 and is_small else grid

    def _seams_of(
        self, node: Node, known: Mapping[Value, list[list[int]]]
    ) -> Iterator[tuple[int, int]]:
        def inherited(value: Value) -> Iterator[tuple[int, int]]:
            axes = enumerate(known.get(value, ()), node.call.out.ndim - value.spec.ndim)
            return ((axis, seam) for axis, seams in axes for seam in seams)

        first, *others = node.reads
        if node.call.op is slice_:
            axes, sources = itertools.count(), iter(known.get(first) or itertools.repeat([]))
            for item, run in _runs(node):
                seams = [] if item is None else next(sources)
                if item is None or isinstance(item, slice):
                    yield from zip(itertools.repeat(next(axes)), map(run.before, seams))
        elif node.call.op is update_slice:
            part = [run for _, run in _runs(node)]
            yield from inherited(first)
            yield from ((axis, part[axis].first + seam) for axis, seam in inherited(others[0]))
            for axis, run in enumerate(part):
                yield from ((axis, run.first), (axis, run.first + run.length))
        else:
            yield from itertools.chain.from_iterable(map(inherited, node.reads))

    def code(self, *, grid: list[list[Run]]) -> Any:
        spec, cells = self._result.spec, list(itertools.product(*grid))
        if len(cells) == 1:
            return self._piece(self._result, cells[0])
        result = blank_array(spec.shape, spec.dtype)
        for cell in cells:
            key = tuple(map(Run.as_slice, cell, spec.shape))
            result = xp.update_slice(result, self._piece(self._result, cell), key)
        return result

    def _piece(self, value: Value, box: Box) -> Any:
        """No seam crosses the box. The value may be one that is broadcast to it."""
        shape = value.spec.shape
        own = box[len(box) - len(shape) :]
        box = [Run(0, 1) if n == 1 else run for n, run in zip(shape, own, strict=True)]
        if (key := (value, structure(box))) not in self._pieces:
            self._pieces[key] = self._made(value, box)
        return self._pieces[key]

    def _made(self, value: Value, box: Box) -> Any:
        if (node := self._makers.get(value)) is None:
            whole = recording_builder().as_arrays(value)
            return _sliced(whole, list(map(Run.as_slice, box, value.spec.shape)))
        first, *others = node.reads
        if node.call.op is slice_:
            wanted, source, key = iter(box), [], []
            for item, run in _runs(node):
                is_axis = item is None or isinstance(item, slice)
                inner = next(wanted).within(run) if is_axis else run
                source += [inner] * (item is not None)
                key.append(None if item is None else slice(None) if is_axis else 0)
            return _sliced(self._piece(first, source), key)
        if node.call.op is update_slice:
            pairs = [(run, part) for run, (_, part) in zip(box, _runs(node), strict=True)]
            if not all(part.first <= run.first < part.first + part.length for run, part in pairs):
                return self._piece(first, box)
            piece = self._piece(others[0], [x._replace(first=x.first - y.first) for x, y in pairs])
            shape = tuple(run.length for run in box)
            return piece if same(piece.shape, shape) else xp.broadcast_to(piece, shape)
        pieces = (self._piece(each, box) for each in node.reads)
        return internal_call(node.call.op, *pieces, **node.call.attrs)[0]


def _sliced(x: Any, key: Sequence[Any]) -> Any:
    is_all = all(isinstance(item, slice) and is_whole(item) for item in key)
    return x if is_all else xp.slice(x, tuple(key))
