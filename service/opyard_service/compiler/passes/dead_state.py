"""Drop what a loop carries, or a branch gives, that nothing needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call


def without_dead_state(program: Program) -> Program:
    if not any(node.call.op.region_rule for node in program.nodes):
        return program
    return _Trimming().giving(program, range(len(program.outputs)))


class _Trimming:
    def __init__(self) -> None:
        self._done: dict[tuple[object, ...], Program] = {}
        """Or else an inner loop would be trimmed again for each try at each loop around it."""

    def giving(self, program: Program, outputs: Sequence[int]) -> Program:
        """With only these outputs, and what they need."""
        if (key := (program, *outputs)) not in self._done:
            values = [program.outputs[at] for at in outputs]
            self._done[key] = replace(program, nodes=self._needed(program, values), outputs=values)
        return self._done[key]

    def _needed(self, program: Program, values: Sequence[Value]) -> list[Node]:
        needed: set[Value | None] = set(values)
        nodes: list[Node] = []
        for node in reversed(program.nodes):
            live = [at for at, value in enumerate(node.outputs) if value in needed]
            if live or node.has_effect:
                trim = {"while_loop": self._loop, "cond": self._branch}.get(node.call.op.name)
                nodes.append(trim(node, live or [0]) if trim else node)
                needed.update(nodes[-1].inputs)
        return nodes[::-1]

    def _loop(self, node: Node, live: Sequence[int]) -> Node:
        """State is also needed if the condition reads it, or the next value of needed state."""
        (condition, body), carried = node.regions.values(), len(node.outputs)
        condition = self.giving(condition, [0])
        read, state = _inputs_read(condition).union(live), None
        while state != (state := sorted(at for at in read if at < carried)):
            read |= _inputs_read(step := self.giving(body, state))
        kept = sorted(read)
        attrs = {"condition": _taking(condition, kept), "body": _taking(step, kept)}
        return _remade(node, kept, state, {**attrs, "carried": len(state)})

    def _branch(self, node: Node, live: Sequence[int]) -> Node:
        regions = {name: self.giving(each, live) for name, each in node.regions.items()}
        kept = sorted({at for each in regions.values() for at in _inputs_read(each)})
        attrs = {name: _taking(each, kept) for name, each in regions.items()}
        return _remade(node, [0, *(at + 1 for at in kept)], live, attrs)


def _taking(region: Program, inputs: Sequence[int]) -> Program:
    return replace(region, inputs=[region.inputs[at] for at in inputs])


def _inputs_read(region: Program) -> set[int]:
    read = {*region.outputs, *(value for node in region.nodes for value in node.reads)}
    return {at for at, value in enumerate(region.inputs) if value in read}


def _remade(
    node: Node, inputs: Sequence[int], outputs: Sequence[int], attrs: Mapping[str, object]
) -> Node:
    old = node.call
    specs, scalars = [old.inputs[at] for at in inputs], [old.scalars[at] for at in inputs]
    call = Call(
        old.op, specs, {**old.attrs, **attrs}, scalars, tuple(old.outputs[at] for at in outputs)
    )
    return replace(
        node,
        call=call,
        inputs=[node.inputs[at] for at in inputs],
        outputs=[node.outputs[at] for at in outputs],
    )
