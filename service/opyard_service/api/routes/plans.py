"""A plan, as `explain` and `profile` tell it."""

from collections.abc import Iterator, Sequence
from typing import Any

from opyard._core.sbp import CLUSTER
from opyard_service.api.routing import Reply
from opyard_service.compiler.plan import Step
from opyard_service.compiler.transforms.merging import Batching, batching_of
from opyard_service.compiler.transforms.shard.boxing import name_of_boxing
from opyard_service.compiler.transforms.shard.plan import ShardedPlan
from opyard_service.compiler.transforms.shard.tasks import Boxing
from opyard_service.ir.printer import ops_of, shown
from opyard_service.runtime.loaded import Loaded, Placed

_REPEATED_SOURCES = 2**22  # characters
_OPTED_OUT = Batching("Calls never merge. The option batch is false.")


def profiled(loaded: Loaded, seconds: Sequence[float]) -> list[Reply]:
    timed = zip(_steps(loaded.placed), seconds, strict=True)
    return [{**step, "seconds": took, "batch_size": loaded.batch_size} for step, took in timed]


def explained(placed: Placed, *, batch: bool) -> Reply:
    plan, _, runnable = placed
    steps = _steps(placed)
    for described, step in zip(steps, plan.steps, strict=True):
        described["source"] = step.launch.source
        described["candidates"] = [
            {"kernel": kernel.name, "chosen": kernel is step.choice.kernel, "reason": reason}
            for kernel, reason in step.choice.verdicts
        ]
    sharded: Reply = {}
    if isinstance(plan, ShardedPlan):
        for at, boxing in reversed(plan.boxings):
            steps.insert(at, _boxing(boxing))
        sbps = {name: str(each.sbp) for name, each in plan.shardings.items()}
        sharded = {"sbp": sbps, "tasks": len(plan.tasks)}
    batching = batching_of(plan) if batch else _OPTED_OUT
    return {
        "steps": list(_without_repeats(steps)),
        "notes": plan.notes,
        "peak_bytes": plan.peak_bytes,
        "runnable": runnable,
        "batching": {
            "max_size": max(batching.sizes, default=1),
            "node": batching.node,
            "note": batching.note,
        },
        **sharded,
    }


def _without_repeats(steps: Sequence[Reply]) -> Iterator[Reply]:
    """The layers of a deep model run the same code, which a long reply does not repeat."""
    first: dict[str, int] = {}
    length = 0
    for at, step in enumerate(steps):
        source = step["source"]
        if source and first.setdefault(source, at) < at and length > _REPEATED_SOURCES:
            yield {**step, "source": None, "same_source_as": first[source]}
        else:
            length += len(source or "")
            yield step


def _boxing(boxing: Boxing) -> Reply:
    value, source, goal, nbytes, _ = boxing
    return {
        "op": "boxing",
        "ops": ["boxing"],
        "kernel": name_of_boxing(source, goal),
        "kernel_version": None,
        "device": CLUSTER,
        "inputs": [f"{value.name}: {value.spec} {source}"],
        "outputs": [f"{value.name}:{goal.sbp}: {value.spec} {goal}"],
        "workers": sorted({*source.placement, *goal.placement}),
        "bytes_moved": nbytes,
        "source": None,
        "candidates": [],
    }


def _steps(placed: Placed) -> list[Reply]:
    steps = [_step(placed, step) for step in placed.plan.steps]
    if isinstance(placed.plan, ShardedPlan):
        for step, each in zip(steps, placed.plan.shown, strict=True):
            step["workers"] = each.workers
    return steps


def _step(placed: Placed, step: Step) -> dict[str, Any]:
    node, kernel = step.node, step.choice.kernel
    assert kernel is not None
    return {
        "op": node.call.op.name,
        "ops": ops_of(node),
        "kernel": kernel.name,
        "kernel_version": kernel.published and kernel.published.version,
        "device": placed.device_of(step),
        "inputs": list(map(shown, node.reads)),
        "outputs": [f"{value.name}: {value.spec}" for value in node.outputs],
    }
