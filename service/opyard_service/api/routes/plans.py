"""A plan, as `explain` and `profile` tell it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from opyard._core.lengths import Guard
from opyard._core.sbp import CLUSTER
from opyard_service.api.routing import Reply
from opyard_service.compiler.plan import Plan, Step
from opyard_service.compiler.transforms.merging import Batching, batching_of
from opyard_service.compiler.transforms.shard.boxing import name_of_boxing
from opyard_service.compiler.transforms.shard.plan import ShardedPlan
from opyard_service.compiler.transforms.shard.tasks import Boxing
from opyard_service.ir.binding import Binder, symbols_of
from opyard_service.ir.printer import ops_of, shown
from opyard_service.ir.value import Value
from opyard_service.runtime.loaded import Loaded, Placed

_BEYOND_MEMORY = 2**34  # elements
_REPEATED_SOURCES = 2**22  # characters
_OPTED_OUT = Batching("Calls never merge. The option batch is false.")


def profiled(loaded: Loaded, seconds: Sequence[float]) -> list[Reply]:
    timed = zip(_steps(loaded.placed, loaded.binder), seconds, strict=True)
    return [{**step, "seconds": took, "batch_size": loaded.batch_size} for step, took in timed]


def explained(placed: Placed, *, batch: bool) -> Reply:
    plan, _, runnable = placed
    binder = Binder(plan.guards.hints)
    steps = _steps(placed, binder)
    for described, step in zip(steps, plan.steps, strict=True):
        described["source"] = step.launch.source
        described["candidates"] = [
            {"kernel": kernel.name, "chosen": kernel is step.choice.kernel, "reason": reason}
            for kernel, reason, _ in step.choice.verdicts
        ]
    sharded: Reply = {}
    if isinstance(plan, ShardedPlan):
        for at, boxing in reversed(plan.boxings):
            steps.insert(at, _boxing(boxing))
        sbps = {name: str(each.sbp) for name, each in plan.shardings.items()}
        sharded = {"sbp": sbps, "tasks": len(plan.tasks)}
    batching = batching_of(plan, plan.guards.with_hints(binder.values)) if batch else _OPTED_OUT
    return {
        "steps": list(_without_repeats(steps)),
        "notes": plan.notes,
        "guards": _guards(plan),
        "peak_bytes": binder(plan.peak_bytes),
        "runnable": runnable,
        "batching": {
            "max_size": max(batching.sizes, default=1),
            "node": batching.node,
            "note": batching.note,
        },
        **sharded,
    }


def _guards(plan: Plan) -> list[str]:
    """What a call must meet to use the plan."""
    given = plan.lowered.program.inputs[: len(plan.arguments) - len(plan.weights)]
    symbols = sorted(symbols_of(given), key=lambda each: each.serial)
    return [
        *(f"{value.name.removesuffix('/out')} is {value.spec}" for value in given),
        *(f"{each} >= 2" for each in symbols),
        *(str(each) for each in plan.guards if not _only_fits_memory(each)),
    ]


def _only_fits_memory(guard: Guard) -> bool:
    low, high = guard.bounds
    return low == -math.inf and not guard.excluded and high >= _BEYOND_MEMORY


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
        "depth": 0,
        "source": None,
        "candidates": [],
    }


def _steps(placed: Placed, binder: Binder) -> list[Reply]:
    steps = [_step(placed, step, binder) for step in placed.plan.steps]
    for at, outer in enumerate(placed.plan.steps):
        regions = placed.plan.regions_of(at) if outer.inner_steps else ()
        for name, indices in zip(outer.node.regions, regions, strict=False):
            for inner in map(steps.__getitem__, indices):
                inner |= {"depth": inner["depth"] + 1, "region": name}
    if isinstance(placed.plan, ShardedPlan):
        for step, each in zip(steps, placed.plan.shown, strict=True):
            step["workers"] = each.workers
    return steps


def _step(placed: Placed, step: Step, binder: Binder) -> dict[str, Any]:
    node, kernel = step.node, step.choice.kernel
    assert kernel is not None

    def bound(value: Value) -> Value:
        """A length that depends on data keeps its name."""
        return binder(value) if symbols_of(value) <= binder.values.keys() else value

    return {
        "op": node.call.op.name,
        "ops": ops_of(node),
        "kernel": kernel.name,
        "kernel_version": kernel.published and kernel.published.version,
        "device": placed.device_of(step),
        "inputs": [shown(bound(value)) for value in node.reads],
        "outputs": [f"{value.name}: {bound(value).spec}" for value in node.outputs],
        "depth": 0,
    }
