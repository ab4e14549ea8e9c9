"""What an author learns of a kernel that passed: its speed, and what would be chosen over it."""

import sys
from collections.abc import Iterator
from dataclasses import replace

from opyard._core.errors import KernelFailed, LimitExceeded, NoKernel
from opyard._core.reports import Report
from opyard_service.compiler.pipeline import Target
from opyard_service.publishing.formats import KernelDefinition
from opyard_service.publishing.verification.verifier import Findings
from opyard_service.registry.declarations import EXPERIMENTAL, OPTIMIZED, Kernel, Published
from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Op
from opyard_service.registry.registry import exchanged
from opyard_service.registry.selection import Selector
from opyard_service.runtime.engine import Engine

_TIMINGS = 7


def report_on(
    findings: Findings, op: Op, name: str, definition: KernelDefinition, engine: Engine
) -> Report:
    baseline, took = _today(findings, definition.code.device, engine)
    rivals = dict(_rivals(findings, op, name, definition, engine))
    notes = [*findings.notes, *rivals.values()]
    if definition.code.device != (default := engine.hardware.default).kind:
        notes.append(f"A call runs on {default.name} unless it or its inputs say otherwise.")
    return replace(
        plain_report(findings, op, name),
        baseline=baseline,
        baseline_seconds=took,
        speedup=None if took is None else took / max(findings.seconds, 1e-9),
        shadowed_by=list(rivals),
        notes=notes,
    )


def plain_report(findings: Findings, op: Op, name: str) -> Report:
    """With no comparison against what else could run the op."""
    return Report(
        op=op.key,
        kernel=name,
        version=None,
        trials=len(findings.passed),
        max_error=findings.max_error,
        timed_on=str(findings.largest.call),
        seconds=findings.seconds,
        baseline=None,
        baseline_seconds=None,
        speedup=None,
        shadowed_by=[],
        notes=list(findings.notes),
    )


def _today(findings: Findings, device: str, engine: Engine) -> tuple[str | None, float | None]:
    """The steps that run the largest trial now, and their best time."""
    work, target = engine.work_of(*findings.largest), Target(device)
    try:
        runs = [engine.evaluate(work, target, profile=True)[1:] for _ in range(_TIMINGS)]
    except (NoKernel, LimitExceeded, KernelFailed):
        return None, None
    steps = runs[0][0].placed.plan.steps
    names = (f"{s.node.call.op.name} by {s.choice.kernel.name}" for s in steps if s.choice.kernel)
    return ", ".join(dict.fromkeys(names)), min(sum(seconds or ()) for _, seconds in runs)


def _rivals(
    findings: Findings, op: Op, name: str, definition: KernelDefinition, engine: Engine
) -> Iterator[tuple[str, str]]:
    """Each thing that keeps the kernel from some call that it could take, and how."""
    priority, device, snapshot = (
        definition.priority,
        definition.code.device,
        engine.registry.snapshot,
    )
    ours = Kernel(
        op=op.key,
        origin="",
        when=definition.when,
        name=name,
        device=device,
        build=lambda _: None,
        priority=priority,
        published=Published(0, sys.maxsize, True, findings.forms),
    )
    replaced = [each for each in snapshot.kernels.get(op.key, ()) if each.name == name]
    snapshot = exchanged(snapshot, replaced, [ours])
    if priority >= EXPERIMENTAL:
        yield "experimental", "It is experimental, so only a call that opts in or pins it gets it."
    selector, expander = (
        Selector(snapshot, device, experimental=True),
        snapshot.expanders.get(op.key),
    )
    advice = "Give it the priority optimized, or pin it."
    for call in findings.passed:
        if form_of(call) not in findings.forms:
            continue
        choice = selector.choose(call)
        if (best := choice.kernel) and best is not ours:
            yield best.name, f"{best.name}, at priority {best.priority}, beats it on {call}."
        if priority >= OPTIMIZED or choice.claims:
            continue
        if expander and not expander.condition.first_unmet(selector.facts(call)):
            yield "expander", f"The op's expansion runs in its place. {advice}"
        elif call.loop:
            yield "fusion", f"In a traced function, the op is fused in its place. {advice}"
