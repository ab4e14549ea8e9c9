"""Choose each node's kernel, follow the layouts through views, and insert the copies needed.

The steps of a loop's or a branch's regions follow its own, in the one list and the one memory.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from opyard._core.errors import Error
from opyard._core.lengths import structure
from opyard._core.spec import Spec
from opyard_service.compiler.passes.late import launch_at
from opyard_service.compiler.passes.outliving import outliving_views
from opyard_service.compiler.passes.own_elements import reads_before_writing
from opyard_service.compiler.passes.selection import Layout, Selected, Selection
from opyard_service.compiler.plan import Argument
from opyard_service.ir.program import Node, Program, updated_input
from opyard_service.ir.strides import Strided
from opyard_service.ir.value import Value
from opyard_service.registry.declarations import Kernel
from opyard_service.registry.launch import VECTOR_BYTES, Control, Launch, Site, View
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector


def select(
    program: Program, arguments: Sequence[Argument], selector: Selector, *, keep: bool
) -> Selection:
    """`keep` says that the results stay resident."""
    given = dict(zip(program.inputs, arguments, strict=True))
    selection = Selection(given, keep, notes=[*program.notes])
    selecting = _Selecting(selection, selector, set(program.outputs))
    outputs = selecting.add_all(program.nodes, program.outputs)

    taken: set[Value] = set()
    # Where a result is also a written argument's new value, the result is the copy.
    count = len(program.results)
    for value in (*outputs[count:], *outputs[:count]):
        owner = selection.layout(value).owner
        if argument := selection.arguments.get(owner):
            # A kept view of a resident array shares its storage, as a NumPy view does.
            stands = argument.device is not None if keep else selection.is_contiguous(value)
        else:
            stands = owner.constant is None and owner not in taken and selection.is_whole(value)
        selection.outputs.append(value if stands else selecting.copy(value, None))
        taken.add(selection.layout(selection.outputs[-1]).owner)
    selection.notes += selector.remarks()
    writes = len(program.writes)
    selection.outputs = selection.outputs[writes:] + selection.outputs[:writes]
    return selection


class _Selecting:
    def __init__(self, selection: Selection, selector: Selector, results: set[Value]) -> None:
        self._selection = selection
        self._selector = selector
        self._results = results
        self._launches: dict[Hashable, Launch] = {}
        self._copies: dict[Value, Value] = {}
        self._loops = 0

    def add_all(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Value]:
        """Gives the values that stand for `outputs`."""
        outliving, copies = outliving_views(nodes, outputs), dict[Value, Value]()
        for at, node in enumerate(nodes):
            try:
                for view in outliving.get(at, ()):
                    copies[view] = self.copy(view, node.origin)
                self._add(node.rewired(copies) if copies else node, self._selector.at(node))
            except Error as error:
                error.context.setdefault("node", node.origin or "")
                raise
        return [copies.get(value, value) for value in outputs]

    def _add(self, node: Node, selector: Selector) -> None:
        selection = self._selection
        choice = selector.require(node.call, selection.notes)
        assert choice.kernel is not None
        launch = None
        if choice.kernel.is_built_in and (at := updated_input(node)) is not None:
            node = self._updating(node, at)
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
        if isinstance(launch.run, Control):
            (self._loop if launch.run.is_loop else self._branch)(Selected(node, choice, launch))
            return
        if isinstance(launch.run, View):
            owner, offset, _ = selection.layout(next(node.reads))
            view = Layout(owner, offset + launch.run.offset, launch.run.strides)
            selection.layouts[node.outputs[0]] = view
            # A view is no work, so it is listed as a step only where it is the result, or enters
            # a micro-batch.
            if node.outputs[0] not in self._results and not node.call.op.internal:
                return
        at = selection.append(Selected(node, choice, launch))
        if node.call.op.name == "copy" and choice.kernel.is_built_in:
            selection.moves[at] = self._loops

    def _updating(self, node: Node, at: int) -> Node:
        """It writes into a copy of that input, which is left out if nothing else needs the input.
        So another input that views the same memory is copied first, or else views the copy."""
        selection, inputs = self._selection, list(node.inputs)
        old = inputs[at]
        assert old is not None
        new, (owner, start, _) = replace(old, constant=None), selection.layout(old)
        for other, value in enumerate(inputs):
            if value is None or other == at or selection.layout(value).owner is not owner:
                continue
            _, offset, strides = selection.layout(value)
            elements = Strided(value.spec.shape, strides, offset - start)
            if selection.is_contiguous(old) and reads_before_writing(node, other, elements):
                inputs[other] = view = replace(value, constant=None)
                selection.layouts[view] = Layout(new, elements.offset, strides)
            else:
                inputs[other] = self.copy(value, node.origin)
        inputs[at] = self.copy(old, node.origin, new)
        selection.layouts[node.outputs[0]] = selection.layout(new)
        return replace(node, inputs=inputs)

    def _loop(self, step: Selected) -> None:
        """The state lives in the node's outputs, from before the first step to after the last."""
        selection, node = self._selection, step.node
        state, operands = node.outputs, list(node.reads)
        for target, first in zip(state, operands, strict=False):
            self.copy(first, node.origin, target)
        inputs, start = [*state, *operands[len(state) :]], selection.append(step)
        condition, body = node.regions.values()
        self._loops += 1
        (flag,) = self._region(condition, inputs, node, targets=())
        middle = len(selection.steps)
        self._region(body, inputs, node, targets=state)
        self._close(start, middle, flag)
        self._loops -= 1
        selection.note_invariants(start, state)

    def _branch(self, step: Selected) -> None:
        node = step.node
        (flag, *operands), (if_true, if_false) = node.reads, node.regions.values()
        start = self._selection.append(step)
        self._region(if_true, operands, node, targets=node.outputs)
        middle = len(self._selection.steps)
        self._region(if_false, operands, node, targets=node.outputs)
        self._close(start, middle, flag)

    def _close(self, start: int, middle: int, flag: Value) -> None:
        steps = self._selection.steps
        node, choice, launch = steps[start]
        assert isinstance(launch.run, Control)
        control = launch.run._replace(first=middle - start - 1, second=len(steps) - middle)
        steps[start] = Selected(replace(node, inputs=[flag]), choice, Launch(control))

    def _region(
        self, region: Program, inputs: Sequence[Value], node: Node, targets: Sequence[Value]
    ) -> Sequence[Value]:
        """Its steps, which end with its results in the memory of `targets`."""
        selection, outer_copies = self._selection, dict(self._copies)
        results = self.add_all(*region.on(inputs))
        moves = [
            (x, y) for x, y in zip(targets, results, strict=False) if not selection.is_all(x, y)
        ]
        # One that lies in a target, as in a swap, would be overwritten before it is read.
        moves = [
            (target, self.copy(x, node.origin) if selection.layout(x).owner in targets else x)
            for target, x in moves
        ]
        for target, result in moves:
            written = Value(target.name, target.spec, on_host=target.on_host)
            selection.layouts[written] = selection.layout(target)
            self.copy(result, node.origin, written)
        self._copies = outer_copies  # since the region may not run
        return results

    def copy(self, value: Value, origin: str | None, copied: Value | None = None) -> Value:
        spec = Spec.of(value.spec)
        copied = copied or Value(f"{value.name}.copy", spec, on_host=value.on_host)
        call = Call(self._selector.snapshot.ops["copy"], [spec], {})
        node = Node(origin, call, [value], [copied], value.on_host)
        selector = self._selector.at(node)
        # The caller did not ask for this copy, so their pin must not make it fail. A published
        # kernel would need such a copy itself.
        kernel = selector.choose(call).kernel
        if kernel is None or kernel.published:
            selector = selector.for_copies()
        self._add(node, selector)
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
        key = (kernel, node.call, structure(strides), alignments, *repeats)
        site = Site(node, strides, alignments, self._selector.is_merged, self._selector.lone)
        launch = self._launches.get(key) or launch_at(kernel, site)
        if launch and not launch.faults:
            self._launches[key] = launch
        return launch
