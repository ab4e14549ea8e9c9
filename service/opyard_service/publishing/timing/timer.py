"""Timing one call in several ways, all alike: by the steps of its whole plan, on the same data."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidCall, KernelFailed, LimitExceeded, NoKernel, Timeout
from opyard._core.graph import INPUT, OUTPUT, Graph, Node, Ref
from opyard._core.spec import Spec
from opyard_service.compiler.pipeline import Target
from opyard_service.devices.device import Device
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing.verification import values
from opyard_service.registry.call_classes import size_of
from opyard_service.registry.declarations import EXPERIMENTAL, Kernel
from opyard_service.registry.op import Call
from opyard_service.registry.registry import exchanged
from opyard_service.registry.snapshot import Snapshot
from opyard_service.registry.timings import FAR_SLOWER, Timing
from opyard_service.runtime.engine import Engine
from opyard_service.runtime.planner import Planner
from opyard_service.runtime.standalone import Standalone, work_of
from opyard_service.runtime.work import Work

MOST_BYTES = 2**28
"""Of the tensors of a call that is timed."""

_MOST_SECONDS = 10.0  # for all ways of one call
_ROUNDS, _ROUND_SECONDS, _MOST_RUNS = 3, 0.004, 12
_LEAST_PATIENCE = 0.25  # seconds, since a busy machine may keep a quick kernel waiting


class Time(NamedTuple):
    steps: str
    seconds: float


class Times(NamedTuple):
    seconds: float
    """The kernel's. If it failed or was stopped, as long as it was allowed."""
    rivals: list[Time | None]
    """None where nothing can run the call."""

    def timing(self, call: Call) -> Timing:
        """Beside the first rival."""
        rival, seconds = self.rivals[0] or (None, 0.0)
        return Timing(str(call), size_of(call), self.seconds, rival, seconds)


def time_call(
    call: Call,
    kernel: Kernel,
    uploaded: Uploaded,
    rivals: Sequence[Snapshot],
    engine: Engine,
    *,
    is_alone: bool,
    waits_for_idle: bool,
) -> Times | None:
    """The kernel runs with the first of `rivals` around it. Gives None for a call that takes too
    much memory or time, or that no drawn values suit."""
    if sum(spec.nbytes for spec in (*call.given, *call.outputs)) > MOST_BYTES:
        return None
    device = engine.hardware.matching(kernel.device)[0]
    target = Target(device.name, keep=True)
    for draw in (values.ordinary, values.positive):
        context = CallContext(time.monotonic() + _MOST_SECONDS, runs_alone=waits_for_idle)
        try:
            work = _work(call, draw, device, engine, is_alone=is_alone)
            way = functools.partial(_Way, engine.planner, target, work, context)
            return _timed(way, kernel, uploaded, rivals)
        except InvalidCall:
            continue
        except (LimitExceeded, Timeout, NoKernel):
            break
    return None


class _Way:
    """One way to run some work. Its first run builds, loads and packs all that later ones share."""

    def __init__(
        self, planner: Planner, target: Target, work: Work, context: CallContext, snapshot: Snapshot
    ) -> None:
        self._work, self._context, self.seconds = work, context, math.inf
        self._plan = Standalone(planner, snapshot, target, work, context)
        steps = self._plan.run(work, context)[1].placed.plan.steps
        names = (f"{x.node.call.op.name} by {k.name}" for x in steps if (k := x.choice.kernel))
        self.steps = ", ".join(dict.fromkeys(names))
        self.time_a_round()

    def time_a_round(self) -> None:
        """At least two runs, since the first shares the cores with another way's idle threads."""
        end = time.monotonic() + _ROUND_SECONDS
        for count in range(1, _MOST_RUNS + 1):
            self._context.check()
            seconds = self._plan.run(self._work, self._context, profile=True)[2]
            self.seconds = min(self.seconds, sum(seconds or ()))
            if count > 1 and time.monotonic() > end:
                break


def _timed(
    way_on: Callable[[Snapshot], _Way],
    kernel: Kernel,
    uploaded: Uploaded,
    snapshots: Sequence[Snapshot],
) -> Times:
    def rival(snapshot: Snapshot) -> _Way | None:
        try:
            return way_on(snapshot)
        except (NoKernel, KernelFailed):
            return None

    rivals = list(map(rival, snapshots))
    others = [each for each in rivals if each]
    patience = uploaded.sandbox.seconds
    if rivals[0] and kernel.device == "cpu":  # a kernel on a GPU cannot be stopped
        patience = min(patience, _LEAST_PATIENCE + 2 * FAR_SLOWER * rivals[0].seconds)
    trial = uploaded.on_trial(patience)
    assert kernel.published is not None
    forced = replace(
        kernel,
        build=trial.plan,
        priority=EXPERIMENTAL - 1,
        unavailable=None,
        published=kernel.published._replace(is_current=True, is_measured=False, failed=frozenset()),
    )
    try:
        ours = way_on(exchanged(snapshots[0], (), [forced]))
        for _ in range(_ROUNDS - 1):
            if all(ours.seconds > 2 * FAR_SLOWER * each.seconds for each in others):
                break
            for way in (*others, ours):
                way.time_a_round()
        seconds = ours.seconds
    except KernelFailed:
        seconds = patience
    finally:
        trial.retire()
    return Times(seconds, [Time(each.steps, each.seconds) if each else None for each in rivals])


def _work(call: Call, draw: values.Draw, device: Device, engine: Engine, *, is_alone: bool) -> Work:
    """The inputs are resident, so that a rival packs a weight only once."""
    rng = np.random.default_rng(0)

    def given(at: int, spec: Spec | None) -> Any:
        if spec is None or at in call.op.headers:
            return None
        if call.scalars[at] is not None and not spec.ndim:
            return call.scalars[at]
        return device.upload(
            values.repeating(draw, rng, engine.host_pool.empty(spec.shape, spec.dtype))
        )

    work = work_of(call, [given(at, spec) for at, spec in enumerate(call.inputs)])
    if is_alone:
        return work
    graph = functools.cache(lambda: _among_others(work.graph(), work.inputs.arguments(), call))
    return replace(work, graph=graph)


def _among_others(graph: Graph, arguments: Sequence[Any], call: Call) -> Graph:
    """With a cheap op before the call and one after, which a rival may fuse and a kernel cannot."""
    *inputs, node, _ = graph.nodes
    if inputs and kind_of(arguments[0].spec.dtype) in "fc":
        inputs[0] = Node("given", INPUT)
        inputs.append(Node(graph.nodes[0].name, "negative", [Ref("given")]))
    first, *rest = (Ref(node.name, name) for name, _ in call.named_outputs)
    after = Node("after", "logical_not" if kind_of(call.out.dtype) == "b" else "negative", [first])
    results = [Node(f"result{at}", OUTPUT, [x]) for at, x in enumerate([Ref("after"), *rest])]
    return Graph((*inputs, node, after, *results))
