"""Routes that run, infer and explain ops and graphs."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._core.dtypes import NDArray, name_of
from opyard._core.errors import Error, InvalidType, within
from opyard._core.graph import Graph
from opyard._core.schema import Schema
from opyard._core.spec import Spec
from opyard._core.wire.frames import Template
from opyard._core.wire.graphs import decode_graph
from opyard._core.wire.lengths import encode_length
from opyard._core.wire.tensors import encode_spec
from opyard_service.api import replies
from opyard_service.api.requests import GraphCall, GraphUpload, OpCall, Options
from opyard_service.api.routes import batches, plans
from opyard_service.api.routes.running import count_failure, slicing_of
from opyard_service.api.routes.running import target_of as target_of
from opyard_service.api.routes.tensors import kept
from opyard_service.api.routing import Context, Outcome, Prepared, Reply, Routes, Run, is_tensor
from opyard_service.compiler.certainty import is_certain
from opyard_service.devices.meters import OTHER
from opyard_service.devices.queue.call_context import SLICE_SECONDS, CallContext
from opyard_service.ir.polling import Poll
from opyard_service.registry.launch import Native
from opyard_service.runtime.loaded import Loaded
from opyard_service.runtime.planner import Planner
from opyard_service.runtime.work import GRAPH, BoundOp, Inputs, Work, bind, graph_work, output_names

_DEFAULTS = Options()

routes = Routes()


class _StoredGraph(NamedTuple):
    """It is looked up for each call, since the server may have forgotten it."""

    planner: Planner
    id: str
    label: str = GRAPH

    def work(self, written: Sequence[Any], inputs: Inputs) -> Work:
        return graph_work(self.planner.graph(self.id, inputs.owner), written, inputs)


Subject: TypeAlias = BoundOp | _StoredGraph
Action: TypeAlias = Callable[[Context, "_Call", Work], Outcome]


class _Call:
    """What a request asks for, less its tensors, its id and what it frees."""

    def __init__(
        self, action: Action, request: GraphCall, subject: Subject, written: list[Any]
    ) -> None:
        """`written` are the inputs, as the request wrote them."""
        self._action, self._subject = action, subject
        self._written = written = written.copy()
        self.places = [at for at, each in enumerate(written) if is_tensor(each)]
        for at in self.places:
            written[at] = None
        self.options = options = request.options or _DEFAULTS
        self.target = target_of(options)
        self.slicing = slicing_of(subject.label, request.args, request.kwargs, options)
        self.lease, self.ttl = request.lease, request.ttl

    def answer(self, context: Context, tensors: Sequence[Any]) -> Outcome:
        written, work = self._written.copy(), None
        for index, at in enumerate(self.places):
            written[at] = tensors[index]
        try:
            inputs = context.engine.inputs(context.caller.owner, self.options.device)
            work = self._subject.work(written, inputs)
            return self._action(context, self, work)
        except Exception as error:
            _blame(context, self._action, self._subject.label, work, error)
            raise


def run(context: Context, call: _Call, work: Work) -> Outcome:
    """Run it."""
    options = call.options
    if call.slicing and (view := call.slicing.take(work.inputs.tensors, context.engine.planner)):
        described = kept(context, [view], call.lease, call.ttl)
        return _reply(work.schema, [described[0]["device"]], described) | {"may_queue": True}
    deadline = options.timeout and time.monotonic() + options.timeout
    is_early = not (options.wait or deadline or options.profile)
    owner, has_left = context.caller.owner, context.has_left
    call_context = CallContext(deadline, has_left, owner, call.lease or has_left, is_early)
    if context.write_id is not None:
        work.request = (owner, call.lease, context.write_id, work.key)
    outputs, loaded, seconds = context.engine.run(
        work, call.target, call_context, profile=options.profile, batch=options.batch
    )
    if context.runs is not None:
        context.runs.append(Run(call_context.queue_seconds, loaded.batch_size))
    if options.keep:
        has_written = bool(loaded.placed.plan.writes)
        described = kept(context, outputs, call.lease, call.ttl, has_written=has_written)
        reply = _reply(work.schema, loaded.devices, described)
        if work.schema and not work.schema.version and _may_queue(loaded):
            reply["may_queue"] = True
    else:
        if (template := loaded.replies.template) is None:
            write = functools.partial(_with_data, work.schema, loaded.devices)
            template = loaded.replies.template = Template(write)
        if seconds is None:
            return template, outputs
        reply = template.write(outputs)
    return reply if seconds is None else {**reply, "steps": plans.profiled(loaded, seconds)}


def _may_queue(loaded: Loaded) -> bool:
    """A long call gains nothing in a client's queue, and would hold up that client's threads."""
    plan = loaded.placed.plan
    if not is_certain(plan):
        return False
    runs = [step.launch.run for step in plan.steps if isinstance(step.launch.run, Native)]
    expected = sum(loaded.binder(each.work) / loaded.binder(each.threads) for each in runs) / 1e9
    return bool(max(expected, loaded.meter.last_turn) < SLICE_SECONDS)


def _with_data(schema: Schema | None, devices: list[str], arrays: Sequence[NDArray]) -> Reply:
    described = [{"dtype": name_of(x.dtype), "shape": x.shape, "data": x} for x in arrays]
    return _reply(schema, devices, described)


def _reply(schema: Schema | None, devices: list[str], described: list[Reply]) -> Reply:
    names = output_names(schema, len(described))
    outputs = [{"name": names[at], **each} for at, each in enumerate(described)]
    reply: Reply = {"op": schema.pinned_name} if schema else {}
    reply["devices"], reply["outputs"] = devices, outputs
    return reply


def infer(context: Context, call: object, work: Work) -> Reply:
    """The specs of its outputs."""
    _, specs, _, guards = context.engine.planner.infer(work, poll=poll_of(context))
    with guards.recording():
        return {
            "outputs": encode_specs(dict(zip(work.output_names(len(specs)), specs, strict=True)))
        }


def explain(context: Context, call: _Call, work: Work) -> Reply:
    """Its plan, with why each kernel won or lost. Nothing is compiled or run."""
    planner, suppose = context.engine.planner, call.options.suppose
    placed = planner.explain(work, call.target, suppose=suppose, poll=poll_of(context))
    return plans.explained(placed, batch=call.options.batch)


def poll_of(context: Context) -> Poll:
    """For planning on the caller's own thread. One that is quick never looks at the connection."""
    return CallContext(has_left=context.has_left, next_look=time.monotonic() + SLICE_SECONDS).poll


def _blame(
    context: Context, action: Action, label: str, work: Work | None, error: Exception
) -> None:
    if action is run:
        count_failure(context, label, work, error)
    if isinstance(error, Error) and label == GRAPH:
        name_node(error)
    elif isinstance(error, Error):
        error.context.pop("node", None)  # the caller sent no graph


def _add_routes(action: Action, gives: type[Any], scope: str) -> None:
    def prepared(request: GraphCall, subject: Subject, written: list[Any]) -> Prepared:
        call = _Call(action, request, subject, written)
        return Prepared(call.answer, [written[at] for at in call.places], action is run)

    def on_op(context: Context, request: OpCall, op: str) -> Prepared:
        schema = None
        try:
            schema = context.engine.registry.snapshot.op(op).schema
            bound = bind(schema, request.args, request.kwargs or {}, runs=action is run)
            return prepared(request, *bound)
        except Exception as error:
            _blame(context, action, schema.name if schema else OTHER, None, error)
            raise

    def on_graph(context: Context, request: GraphCall, id: str) -> Prepared:
        if request.kwargs:
            raise InvalidType("A graph takes no kwargs. Give args in the order of its input nodes.")
        try:
            return prepared(request, _StoredGraph(context.engine.planner, id), request.args)
        except Exception as error:
            _blame(context, action, GRAPH, None, error)
            raise

    for handler, subject in ((on_op, "op"), (on_graph, "graph")):
        handler.__name__, handler.__doc__ = f"{action.__name__}_{subject}", action.__doc__
    routes.add(f"POST /v1/ops/{{op}}/{action.__name__}", OpCall, gives, scope)(on_op)
    routes.add(f"POST /v1/graphs/{{id}}/{action.__name__}", GraphCall, gives, scope)(on_graph)


_add_routes(run, replies.Result, "run")
_add_routes(infer, replies.Inference, "read")
_add_routes(explain, replies.Plan, "read")
routes += batches.routes


@routes.add("POST /v1/graphs", GraphUpload, replies.Graph)
def add_graph(context: Context, upload: GraphUpload) -> Reply:
    """Store a graph under its hash. The server may forget it, so be ready to send it again."""
    planner = context.engine.planner
    graph = decode_graph({"version": upload.version, "nodes": upload.nodes}, known=planner.nodes)
    graph = Graph(graph.nodes, upload.assumes, upload.open_axes[: len(graph.inputs)])
    return {"id": planner.add_graph(graph, context.caller.owner)}


def name_node(error: Error) -> None:
    if node := error.context.get("node"):
        within(f"Node {node!r}", error)


def encode_specs(specs: dict[str, Spec]) -> list[dict[str, Any]]:
    return [{"name": name, **encode_spec(spec, encode_length)} for name, spec in specs.items()]
