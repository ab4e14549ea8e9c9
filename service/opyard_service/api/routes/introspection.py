"""Routes for looking around: what runs now, how to call it, and how a kernel was verified."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from opyard._core.dtypes import NAMES
from opyard_service.api import replies
from opyard_service.api.requests import Message, OpCall, Options
from opyard_service.api.routes import dataflow, plans
from opyard_service.api.routes.calls import target_of
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.compiler.support import can_run
from opyard_service.ir.binding import Binder
from opyard_service.publishing.examples import examples_of
from opyard_service.publishing.kernels import kernel_versions
from opyard_service.publishing.versions import chosen
from opyard_service.runtime.work import bind

routes = Routes()


class SupportQuery(Message):
    ops: str | None = Field(
        default=None, max_length=16_384, description="Names, with commas between. By default, all."
    )


class Support(BaseModel):
    dtypes: list[str] = Field(description="All that there are.")
    ops: dict[str, dict[str, list[str]]] = Field(description="By op and device, those that run.")


class ExampleCall(BaseModel):
    args: list[Any]
    kwargs: dict[str, Any]


class Example(BaseModel):
    action: Literal["run", "infer"] = Field(description="The route that takes `call` as it is.")
    call: ExampleCall
    large: ExampleCall = Field(description="For explain: specs at which ops fuse, if it has any.")


class Examples(BaseModel):
    example: Example | None = Field(description="Null if the server finds no valid call.")


class Source(BaseModel):
    kind: Literal["input", "step"]
    at: int = Field(description="A position in `inputs` or in `steps`.")
    is_view: bool = Field(description="A view of it is read, such as a slice or a transpose.")
    is_state: bool = Field(description="A loop's state is read, and this gives its first value.")


class Dataflow(replies.Plan):
    inputs: list[str] = Field(description="The tensors of the call, and then any weights.")
    reads: list[list[Source]] = Field(description="For each step.")
    outputs: dict[str, list[Source]] = Field(description="Empty for a constant.")


class DatedReport(replies.Report):
    verified: str


class KeptReport(BaseModel):
    report: DatedReport | None = Field(description="Null if this machine has none.")


@routes.add("GET /v1/support", SupportQuery, Support, follows_registry=True)
def list_support(context: Context, query: SupportQuery) -> Reply:
    """The dtypes on which each op can run now, on each device. An unknown name is left out."""
    snapshot, devices = context.engine.registry.snapshot, list(context.engine.hardware)
    visible = context.visible
    names = visible.public_ops if query.ops is None else query.ops.split(",")
    found = {
        name: {
            device.name: [dtype for dtype in NAMES if can_run(snapshot, op, device.kind, dtype)]
            for device in devices
        }
        for name in dict.fromkeys(names)
        if (op := visible.ops.get(name)) and not op.internal
    }
    return {"dtypes": list(NAMES), "ops": found}


@routes.add("GET /v1/ops/{op}/example", Message, Examples, follows_registry=True)
def get_example(context: Context, _: Message, op: str) -> Reply:
    """A call of the op, to copy."""
    found = context.engine.registry.snapshot.op(op)
    examples = examples_of(context.catalog, found, context.caller.owner)
    if examples is None:
        return {"example": None}
    calls = {"call": examples.small._asdict(), "large": examples.large._asdict()}
    return {"example": {"action": "run" if examples.runs else "infer", **calls}}


@routes.add("POST /v1/ops/{op}/dataflow", OpCall, Dataflow)
def trace_dataflow(context: Context, call: OpCall, op: str) -> Reply:
    """The plan that explain gives, with the edges that join its steps."""
    engine, options = context.engine, call.options or Options()
    inputs = engine.inputs(context.caller.owner, options.device)
    schema = engine.registry.snapshot.op(op).schema
    bound, tensors = bind(schema, call.args, call.kwargs or {}, runs=False)
    work = bound.work(tensors, inputs)
    placed = engine.planner.explain(work, target_of(options), suppose=options.suppose)
    plan = placed.plan
    reads, outputs = dataflow.flow_of(plan)
    # The output of a plan that measures is a length, and not the call's.
    results = [] if plan.measures else outputs[: len(outputs) - len(plan.writes)]
    names = work.output_names(len(results)) if results else []

    arguments = Binder(plan.guards.hints)(plan.lowered.program.inputs)

    def written(sources: list[dataflow.Source]) -> list[Reply]:
        return [source._asdict() for source in sources]

    return {
        **plans.explained(placed, batch=options.batch),
        "inputs": [f"{value.name}: {value.spec}" for value in arguments],
        "reads": list(map(written, reads)),
        "outputs": dict(zip(names, map(written, results), strict=True)),
    }


@routes.add("GET /v1/ops/{op}/kernels/{name}/report", Message, KeptReport)
def get_report(context: Context, _: Message, op: str, name: str) -> Reply:
    """The report of a client's kernel's last verification on this machine."""
    found = context.engine.registry.snapshot.op(op)
    versions = kernel_versions(context.catalog, found, name)
    record = chosen(versions, name, f"for {found.key} a kernel")
    return {"report": context.catalog.kernel_loader.kept.report(record)}
