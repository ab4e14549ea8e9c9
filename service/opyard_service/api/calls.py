"""Routes that run, infer and explain ops and graphs."""

import functools
import time
from collections.abc import Callable
from typing import Any

from opyard._dtypes import name_of
from opyard._errors import Error, InvalidType
from opyard._graph import Graph
from opyard._sbp import CLUSTER, checked_placement
from opyard._spec import Spec
from opyard._wire.graphs import decode_graph
from opyard._wire.tensors import encode_spec
from opyard_service.api import plans, replies
from opyard_service.api.requests import GraphCall, GraphQuestion, GraphUpload, OpCall, Options
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.api.tensors import kept
from opyard_service.compiler.micro_batch import MicroBatches
from opyard_service.compiler.pipeline import Target
from opyard_service.devices.meters import OTHER
from opyard_service.devices.queue import Waiter
from opyard_service.runtime.work import GRAPH, Inputs, Work, graph_work, op_work

_DEFAULTS = Options()

routes = Routes()


def run(context: Context, call: GraphCall, work: Work) -> Reply:
    """Run it."""
    engine, options = context.engine, call.options or _DEFAULTS
    deadline = options.timeout and time.monotonic() + options.timeout
    is_early = not (options.wait or deadline or options.profile)
    owner, has_left = context.caller.owner, context.has_left
    waiter = Waiter(deadline, has_left, owner, call.lease or has_left, is_early)
    if call.request_id is not None and not call.is_replayable:
        work.request = (owner, call.lease, call.request_id, work.key)
    outputs, loaded, seconds = engine.run(
        work, target_of(options), waiter, profile=options.profile, batch=options.batch
    )
    names = work.output_names(len(outputs))
    if options.keep:
        described = kept(context, call, outputs, has_written=bool(loaded.placed.plan.writes))
        results = [{"name": name, **each} for name, each in zip(names, described, strict=True)]
    else:
        results = [
            {"name": name, "dtype": name_of(array.dtype), "shape": array.shape, "data": array}
            for name, array in zip(names, outputs, strict=True)
        ]
    reply: Reply = {"op": work.schema.pinned_name} if work.schema else {}
    reply["devices"], reply["outputs"] = loaded.devices, results
    if seconds is not None:
        reply["steps"] = plans.profiled(loaded, seconds)
    return reply


def infer(context: Context, _: object, work: Work) -> Reply:
    """The specs of its outputs."""
    outputs = context.engine.planner.infer(work).results
    return {"outputs": _specs(dict(zip(work.output_names(len(outputs)), outputs, strict=True)))}


def explain(context: Context, call: GraphCall, work: Work) -> Reply:
    """Its plan, with why each kernel won or lost. Nothing is compiled or run."""
    options = call.options or _DEFAULTS
    placed = context.engine.planner.explain(work, target_of(options), suppose=options.suppose)
    return plans.explained(placed, batch=options.batch)


def _add_routes(
    action: Callable[[Context, GraphCall, Work], Reply], gives: type[Any], scope: str
) -> None:
    def on_op(context: Context, call: OpCall, op: str) -> Reply:
        schema = work = None
        try:
            schema = context.engine.registry.snapshot.op(op).schema
            work = op_work(schema, call.args, call.kwargs or {}, _inputs(context, call))
            return action(context, call, work)
        except Exception as error:
            count(context, schema.name if schema else OTHER, work, error)
            if isinstance(error, Error):
                error.context.pop("node", None)  # the caller sent no graph
            raise

    def on_graph(context: Context, call: GraphCall, id: str) -> Reply:
        if call.kwargs:
            raise InvalidType("A graph takes no kwargs. Give args in the order of its input nodes.")
        work = None
        try:
            work = graph_work(context.engine.planner.graph(id), call.args, _inputs(context, call))
            return _naming_nodes(functools.partial(action, context, call, work))
        except Exception as error:
            count(context, GRAPH, work, error)
            raise

    def count(context: Context, op: str, work: Work | None, error: Exception) -> None:
        if action is run:
            device = work.planned_for if work else ""
            codes = context.engine.failures.of((op,), device, is_built_in="." not in op)
            codes[error.code if isinstance(error, Error) else Error.code] += 1

    for handler, subject in ((on_op, "op"), (on_graph, "graph")):
        handler.__name__, handler.__doc__ = f"{action.__name__}_{subject}", action.__doc__
    routes.add(f"POST /v1/ops/{{op}}/{action.__name__}", OpCall, gives, scope)(on_op)
    routes.add(f"POST /v1/graphs/{{id}}/{action.__name__}", GraphCall, gives, scope)(on_graph)


_add_routes(run, replies.Result, "run")
_add_routes(infer, replies.Inference, "read")
_add_routes(explain, replies.Plan, "read")


@routes.add("POST /v1/graphs", GraphUpload, replies.Graph)
def add_graph(context: Context, upload: GraphUpload) -> Reply:
    """Store a graph under its hash. The server may forget it, so be ready to send it again."""
    graph = decode_graph({"version": upload.version, "nodes": upload.nodes})
    return {"id": context.engine.planner.add_graph(Graph(graph.nodes, upload.assumes))}


@routes.add("POST /v1/infer", GraphQuestion, replies.GraphInference)
def infer_nodes(context: Context, question: GraphQuestion) -> Reply:
    """The specs of every node of a graph, which is not stored. A tracer asks this."""
    work = graph_work(
        decode_graph(question.graph), question.args, context.engine.inputs(context.caller.owner)
    )

    def answer() -> Reply:
        _, results, nodes = context.engine.planner.infer(work)
        outputs = dict(zip(work.output_names(len(results)), results, strict=True))
        return {"outputs": _specs(outputs), "nodes": {n: _specs(v) for n, v in nodes.items()}}

    return _naming_nodes(answer)


def _naming_nodes(answer: Callable[[], Reply]) -> Reply:
    try:
        return answer()
    except Error as error:
        if node := error.context.get("node"):
            error.within(f"Node {node!r}")
        raise


def _inputs(context: Context, call: GraphCall) -> Inputs:
    return context.engine.inputs(context.caller.owner, (call.options or _DEFAULTS).device)


def target_of(options: Options) -> Target:
    target = Target(
        options.device, options.kernel, options.fuse, options.experimental, options.keep
    )
    if options.sbp is not None or options.placement is not None:
        placement = None if options.placement is None else checked_placement(options.placement)
        target = target._replace(
            device=options.device or CLUSTER, sbp=options.sbp, placement=placement
        )
    if options.micro_batches == 1:
        return target
    cut = MicroBatches(options.micro_batches, tuple(options.batch_inputs))
    return target._replace(micro_batches=cut)


def _specs(specs: dict[str, Spec]) -> list[dict[str, Any]]:
    return [{"name": name, **encode_spec(spec)} for name, spec in specs.items()]
