"""The graphs inside an `If`, a `Loop`, a `Scan` or a `SequenceMap`, as a model loads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opyard._core.errors import InvalidValue
from opyard._core.graph import INPUT, Graph, Node, Ref
from opyard._core.onnx import onnx


class Form(NamedTuple):
    """How the graphs of an op type go with its node."""

    attributes: tuple[str, ...] = ("body",)
    least_inputs: int = 1
    """Of the node, with those that it may leave out."""
    unseen_inputs: int = 0
    """The node's first ones, for which its graphs have none."""
    unseen_outputs: int = 0
    """The graphs' first ones, for which the node has none."""


FORMS = {
    "If": Form(("else_branch", "then_branch"), unseen_inputs=1),
    "Loop": Form(least_inputs=2, unseen_outputs=1),
    "Scan": Form(),
    "SequenceMap": Form(),
}


def form_of(op_type: str, version: int) -> Form:
    has_lengths = op_type == "Scan" and version < 9
    return Form(least_inputs=2, unseen_inputs=1) if has_lengths else FORMS[op_type]


def declared_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among them."""
    stored = {tensor.name for tensor in graph.initializer}
    return [each for each in graph.input if each.name not in stored]


def graphs_of(node: onnx.NodeProto, form: Form, name: str) -> dict[str, onnx.GraphProto]:
    """By attribute, once they are known to suit the node."""
    given, what = {x.name: x.g for x in node.attribute if x.HasField("g")}, node.op_type
    if given.keys() != set(form.attributes):
        raise InvalidValue(f"The {what} {name[:100]!r} needs {' and '.join(form.attributes)}.")
    inputs = max(len(node.input), form.least_inputs) - form.unseen_inputs
    wanted = inputs, len(node.output) + form.unseen_outputs
    for key, graph in given.items():
        if (found := (len(declared_inputs(graph)), len(graph.output))) != wanted:
            raise InvalidValue(
                "The {} {!r} needs its {} to have {} inputs and {} outputs, not {} and {}.".format(
                    what, name[:100], key, *wanted, *found
                )
            )
    return {key: given[key] for key in form.attributes}


def closed(nodes: Sequence[Node], captured: Mapping[Ref, Ref]) -> Graph:
    """A graph that reads the outside only through last inputs of its own."""
    own = [each for each in nodes if each.op == INPUT]
    others = (each for each in nodes if each.op != INPUT)
    rewired = (Node(n.name, n.op, *n.substituted(lambda r: captured.get(r, r))) for n in others)
    return Graph((*own, *(Node(ref.node, INPUT) for ref in captured.values()), *rewired))
