"""The route by which a tracer learns the specs of its nodes, in terms of its own symbols."""

from collections.abc import Mapping
from typing import Any

from opyard._core.errors import Error, InvalidType, LimitExceeded
from opyard._core.lengths import Guards, LengthSymbol, supposed_length, symbolic
from opyard._core.limits import require_rank
from opyard._core.spec import Spec
from opyard._core.wire.graphs import decode_graph
from opyard._core.wire.lengths import decode_length, encode_guards
from opyard._core.wire.literals import require_keys
from opyard_service.api import replies
from opyard_service.api.requests import GraphQuestion
from opyard_service.api.routes.calls import encode_specs, name_node, poll_of
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.runtime.work import graph_work

routes = Routes()


@routes.add("POST /v1/infer", GraphQuestion, replies.GraphInference)
def infer_nodes(context: Context, question: GraphQuestion) -> Reply:
    """The specs of every node of a graph, which is not stored. A tracer asks this."""
    graph, engine, poll = decode_graph(question.graph), context.engine, poll_of(context)
    hints = {LengthSymbol(name): value for name, value in question.symbols.items()}
    symbols = {symbol.name: symbolic(symbol) for symbol in hints}
    plain = [0 if _is_symbolic(each) else each for each in question.args]
    work = graph_work(graph, plain, engine.inputs(context.caller.owner))
    with Guards(hints).recording() as guards:
        given: dict[int, Spec | int] = {}
        for at, each in enumerate(question.args):
            if _is_symbolic(each):
                poll()
                given[at] = _decoded(each, symbols)
        try:
            inferred = engine.planner.infer(work, given, guards, poll=poll)
        except Error as error:
            name_node(error)
            raise
        names = work.output_names(len(inferred.results))
        reply = {
            "outputs": encode_specs(dict(zip(names, inferred.results, strict=True))),
            "nodes": {node: encode_specs(specs) for node, specs in inferred.nodes.items()},
        }
        return {**reply, "guards": encode_guards(guards)} if symbols else reply


def _is_symbolic(written: Any) -> bool:
    if type(written) is not dict or "data" in written or "id" in written:
        return False
    shape = written.get("shape")
    return "length" in written or (type(shape) is list and any(type(n) is not int for n in shape))


def _decoded(written: dict[str, Any], symbols: Mapping[str, int]) -> Spec | int:
    if "length" in written:
        require_keys("A length", written, {"length"}, set())
        length = decode_length(written["length"], symbols)
        if not -(2**63) <= length < 2**63:
            raise LimitExceeded("A length must fit in 64 bits.")
        return length
    require_keys("A tensor", written, {"dtype", "shape"}, {"name", "weak"})
    if not isinstance(weak := written.get("weak", False), bool):
        raise InvalidType("A tensor's weak is true or false.")
    require_rank(len(written["shape"]))
    shape = (
        supposed_length() if n is None else decode_length(n, symbols) for n in written["shape"]
    )
    return Spec(list(shape), written["dtype"], weak=weak)
