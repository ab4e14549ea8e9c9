"""Choose each node's kernel, follow the layouts through views, and insert the copies needed."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opyard._core.errors import Error
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Argument
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.declarations import Kernel
from opyard_service.registry.launch import (
    VECTOR_BYTES,
    Launch,
    Site,
    Strides,
    View,
    contiguous_strides,
)
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Choice, Selector


class Layout(NamedTuple):
    """A value, as elements of the value that owns its memory."""

    owner: Value
    offset: int
    strides: Strides


class Selected(NamedTuple):
    node: Node
    choice: Choice
    launch: Launch


@dataclass
class Selection:
    arguments: dict[Value, Argument]
    keep: bool
    steps: list[Selected] = field(default_factory=list)
    layouts: dict[Value, Layout] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def layout(self, value: Value) -> Layout:
        if value not in self.layouts:
            argument = self.arguments.get(value)
            strides = argument.strides if argument else contiguous_strides(value.spec)
            self.layouts[value] = Layout(value, 0, strides)
        return self.layouts[value]

    def is_contiguous(self, value: Value) -> bool:
        return self.layout(value).strides == contiguous_strides(value.spec)

    def alignment(self, value: Value) -> int:
        owner, offset, _ = self.layout(value)
        of_owner = self.arguments[owner].alignment if owner in self.arguments else VECTOR_BYTES
        return math.gcd(of_owner, offset * value.spec.dtype.itemsize)

    def is_whole(self, value: Value) -> bool:
        """Whether a value is all of its owner's memory, in order."""
        return self.is_contiguous(value) and value.spec.size == self.layout(value).owner.spec.size


def select(
    program: Program, arguments: Sequence[Argument], selector: Selector, *, keep: bool
) -> Selection:
    """`keep` says that the results stay resident."""
    given = dict(zip(program.inputs, arguments, strict=True))
    selection = Selection(given, keep, notes=[*program.notes])
    selecting = _Selecting(selection, selector, set(program.outputs))
    for node in program.nodes:
        try:
            selecting.add(node, selector.at(node))
        except Error as error:
            error.context.setdefault("node", node.origin or "")
            raise

    taken: set[Value] = set()
    for value in program.outputs:
        owner = selection.layout(value).owner
        if argument := selection.arguments.get(owner):
            # A kept view of a resident array shares its storage, as a NumPy view does.
            stands = argument.device is not None if keep else selection.is_contiguous(value)
        else:
            stands = owner.constant is None and owner not in taken and selection.is_whole(value)
        selection.outputs.append(value if stands else selecting.copy(value, None))
        taken.add(selection.layout(selection.outputs[-1]).owner)
    return selection


class _Selecting:
    def __init__(self, selection: Selection, selector: Selector, results: set[Value]) -> None:
        self._selection = selection
        self._selector = selector
        self._results = results
        self._launches: dict[Hashable, Launch] = {}
        self._copies: dict[Value, Value] = {}

    def add(self, node: Node, selector: Selector) -> None:
        selection = self._selection
        choice = selector.require(node.call, selection.notes)
        assert choice.kernel is not None
        launch = None
        if node.call.op.non_contiguous and not choice.kernel.published:
            launch = self._build(choice.kernel, node)
        if launch is None:
            alignment = VECTOR_BYTES if choice.kernel.published else 1
            node = node.rewired({v: self._plain(v, alignment, node.origin) for v in node.reads})
            launch = self._build(choice.kernel, node)
        assert launch is not None, "a kernel must take contiguous inputs"
        if choice.tied:
            others = ", ".join(kernel.name for kernel in choice.tied)
            selection.notes.append(f"A tie for {node.call}: {choice.kernel.name} beat {others}.")
        if isinstance(launch.run, View):
            owner, offset, _ = selection.layout(next(node.reads))
            view = Layout(owner, offset + launch.run.offset, launch.run.strides)
            selection.layouts[node.outputs[0]] = view
            # A view is no work, so it is listed as a step only where it is the result, or enters
            # a micro-batch.
            if node.outputs[0] not in self._results and not node.call.op.internal:
                return
        selection.steps.append(Selected(node, choice, launch))

    def copy(self, value: Value, origin: str | None) -> Value:
        spec = Spec.of(value.spec)
        copied = Value(f"{value.name}.copy", spec, on_host=value.on_host)
        call = Call(self._selector.snapshot.ops["copy"], [spec], {})
        node = Node(origin, call, [value], [copied], value.on_host)
        selector = self._selector.at(node)
        # The caller did not ask for this copy, so their pin must not make it fail. A published
        # kernel would need such a copy itself.
        kernel = selector.choose(call).kernel
        if kernel is None or kernel.published:
            selector = selector.for_copies()
        self.add(node, selector)
        return copied

    def _plain(self, value: Value, alignment: int, origin: str | None) -> Value:
        """The value, contiguous and aligned: itself or a copy."""
        selection = self._selection
        if selection.is_contiguous(value) and selection.alignment(value) >= alignment:
            return value
        if value not in self._copies:
            self._copies[value] = self.copy(value, origin)
        return self._copies[value]

    def _build(self, kernel: Kernel, node: Node) -> Launch | None:
        """Equal nodes on equal layouts share a launch, unless it names its node in a fault."""
        selection, inputs = self._selection, node.inputs
        strides = tuple([selection.layout(value).strides if value else () for value in inputs])
        alignments = tuple([selection.alignment(value) if value else 0 for value in inputs])
        repeats = map({value: index for index, value in enumerate(inputs)}.get, inputs)
        key = (kernel, node.call, strides, alignments, *repeats)
        site = Site(node, strides, alignments, self._selector.is_merged)
        launch = self._launches.get(key) or kernel.build(site)
        if launch and not launch.faults:
            self._launches[key] = launch
        return launch
