"""For a GPU: put each value in one memory, and copy it wherever the other one is read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opyard_service.compiler.plan import Argument
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot


def place(
    program: Program, arguments: Sequence[Argument], snapshot: Snapshot, *, keep: bool
) -> Program:
    """An argument that the CPU reads is not uploaded. Results that are kept end on the GPU."""
    read_on_host = {value for n in program.nodes for value, on_host in _reads(n) if on_host}
    placing = _Placing(snapshot)
    inputs = [
        placing.put(value, each.device == "cpu" or (not each.device and value in read_on_host))
        for value, each in zip(program.inputs, arguments, strict=True)
    ]
    for node in program.nodes:
        given = [value and placing.get(value, host, node.origin) for value, host in _reads(node)]
        outputs = [placing.put(value, node.on_host) for value in node.outputs]
        placing.nodes.append(replace(node, inputs=given, outputs=outputs))
    results = [
        placing.get(value, False, None) if keep else placing.homes.get(value, value)
        for value in program.outputs
    ]
    return Program(inputs, placing.nodes, results, program.notes, program.writes)


def device_inputs(program: Program) -> set[Value | None]:
    """The values that have a say in the choice of a device: all but host-memory inputs."""
    reads = (value for node in program.nodes for value, on_host in _reads(node) if not on_host)
    return {*program.outputs, *reads}


def _reads(node: Node) -> Iterator[tuple[Value | None, bool]]:
    """Each input, and whether it must be in the CPU's memory."""
    host_inputs = node.call.op.host_inputs
    return ((value, node.on_host or at in host_inputs) for at, value in enumerate(node.inputs))


class _Placing:
    def __init__(self, snapshot: Snapshot) -> None:
        self._ops = snapshot.ops
        self.nodes: list[Node] = []
        self.homes: dict[Value, Value] = {}
        """Each value, in the memory where it is made."""
        self._copies: dict[Value, Value] = {}

    def put(self, value: Value, on_host: bool) -> Value:
        self.homes[value] = replace(value, on_host=True) if on_host else value
        return self.homes[value]

    def get(self, value: Value, on_host: bool, origin: str | None) -> Value:
        home = self.homes.get(value, value)
        if home.on_host == on_host:
            return home
        if value not in self._copies:
            copy = self._copies[value] = replace(home, on_host=on_host)
            # A constant is simply held in both memories.
            if home.constant is None:
                op = self._ops["to_host" if on_host else "to_device"]
                copy.name += f".{op.name}"
                self.nodes.append(Node(origin, Call(op, [home.spec], {}), [home], [copy]))
        return self._copies[value]
