"""For a GPU: put each value in one memory, and copy it wherever the other one is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opyard_service.compiler.plan import Argument
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot


def place(
    program: Program, arguments: Sequence[Argument], snapshot: Snapshot, *, keep: bool
) -> Program:
    """An argument that the CPU reads is not uploaded. Results that are kept end on the GPU."""
    read_on_host = {value for n in program.nodes for value, on_host in _reads(n) if on_host}
    homes = {
        value: replace(value, on_host=True)
        for value, each in zip(program.inputs, arguments, strict=True)
        if each.device == "cpu" or (not each.device and value in read_on_host)
    }
    return _placed(program, homes, snapshot, keep=keep)


def _placed(
    program: Program, homes: Mapping[Value, Value], snapshot: Snapshot, *, keep: bool
) -> Program:
    """The inputs and outputs of a region are on the GPU."""
    program = within_regions(program, lambda region: _placed(region, {}, snapshot, keep=True))
    copier = _Copier(snapshot)

    def placed(node: Node) -> Fragment:
        copies: list[Node] = []
        given = [v and copier.get(v, on_host, node.origin, copies) for v, on_host in _reads(node)]
        outputs = [replace(v, on_host=True) for v in node.outputs] if node.on_host else node.outputs
        return Fragment([*copies, replace(node, inputs=given, outputs=outputs)], outputs)

    program = rewrite(program.substituted(homes), placed)
    if not keep:
        return program
    nodes = list(program.nodes)
    outputs = [copier.get(value, False, None, nodes) for value in program.outputs]
    return replace(program, nodes=nodes, outputs=outputs)


def device_inputs(program: Program) -> set[Value | None]:
    """The values that have a say in the choice of a device: all but host-memory inputs."""
    reads = (value for node in program.nodes for value, on_host in _reads(node) if not on_host)
    return {*program.outputs, *reads}


def _reads(node: Node) -> Iterator[tuple[Value | None, bool]]:
    """Each input, and whether it must be in the CPU's memory."""
    host_inputs = node.call.op.host_inputs
    return ((value, node.on_host or at in host_inputs) for at, value in enumerate(node.inputs))


class _Copier:
    def __init__(self, snapshot: Snapshot) -> None:
        self._ops = snapshot.ops
        self._copies: dict[Value, Value] = {}

    def get(self, value: Value, on_host: bool, origin: str | None, nodes: list[Node]) -> Value:
        """The value in that memory. The first call that needs a copy adds it to `nodes`."""
        if value.on_host == on_host:
            return value
        if value not in self._copies:
            copy = self._copies[value] = replace(value, on_host=on_host)
            # A constant is simply held in both memories.
            if value.constant is None:
                op = self._ops["to_host" if on_host else "to_device"]
                copy.name += f".{op.name}"
                nodes.append(Node(origin, Call(op, [value.spec], {}), [value], [copy]))
        return self._copies[value]
