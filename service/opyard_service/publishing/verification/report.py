"""What an author learns of a kernel that passed: its speed, and what would be chosen over it."""

import time
from collections.abc import Iterator, Sequence

from opyard._core.reports import Report, Timed
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing.timing.real_calls import RealCall
from opyard_service.publishing.timing.timer import time_call
from opyard_service.publishing.verification.verifier import Findings
from opyard_service.registry.call_classes import class_of
from opyard_service.registry.declarations import EXPERIMENTAL, OPTIMIZED, Kernel
from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Call, Op
from opyard_service.registry.registry import exchanged
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot
from opyard_service.registry.timings import FAR_SLOWER, Key, Table, Timings
from opyard_service.runtime.engine import Engine

_TIMING_SECONDS = 20.0  # after which no further call is timed


def report_on(
    findings: Findings,
    op: Op,
    kernel: Kernel,
    uploaded: Uploaded,
    calls: Sequence[RealCall],
    otherwise: Snapshot,
    engine: Engine,
) -> tuple[Report, Table]:
    """`otherwise` has what would run without the kernel. That is not what runs today, if today
    has an earlier version of it. The table adds to the kernel's timings, and changes none."""
    assert kernel.published is not None
    today, is_measured = engine.registry.snapshot, kernel.published.is_measured
    has_version = any(x.name == kernel.name for x in today.kernels.get(op.key, ()))
    snapshots = [otherwise, *[today] * has_version]
    with_it = exchanged(otherwise, (), [kernel])
    trial = [RealCall(findings.largest.call, alone) for alone in (True, False)[: 1 + is_measured]]
    table, rows, end = dict(kernel.published.timings.table), [], time.monotonic() + _TIMING_SECONDS
    for key, (call, is_alone) in _by_key([*calls, *trial]).items():
        if time.monotonic() > end:
            break
        times = time_call(
            call, kernel, uploaded, snapshots, engine, is_alone=is_alone, waits_for_idle=True
        )
        if times:
            timing = table.get(key) or times.timing(call)
            table[key] = timing
            is_chosen = _claims(Selector(with_it, kernel.device, lone=is_alone), call, kernel)
            takes = is_chosen and (timing.is_win or not is_measured)
            baseline, took = times.rivals[-1] or (None, None)
            rows.append(Timed(str(call), is_alone, times.seconds, baseline, took, takes))
    rivals = dict(_rivals(findings, op, kernel, with_it))
    notes = [*findings.notes, *rivals.values()]
    if is_measured and Timings(table).is_hopeless:
        notes.append(
            f"It is over {FAR_SLOWER} times slower on the longest call, so it gets no others of "
            "those dtypes either. If it suits other shapes, make such calls, and push it again."
        )
    if kernel.device != (default := engine.hardware.default).kind:
        notes.append(f"A call runs on {default.name} unless it or its inputs say otherwise.")
    untimed = Timed(str(findings.largest.call), True, findings.seconds, None, None, False)
    first = rows[0] if rows else untimed
    report = Report(
        op=op.key,
        kernel=kernel.name,
        version=None,
        trials=len(findings.passed),
        max_error=findings.max_error,
        timed_on=first.call,
        seconds=first.seconds,
        baseline=first.baseline,
        baseline_seconds=first.baseline_seconds,
        speedup=first.speedup,
        shadowed_by=list(rivals),
        notes=notes,
        timings=rows,
    )
    return report, table


def _by_key(calls: Sequence[RealCall]) -> dict[Key, RealCall]:
    found: dict[Key, RealCall] = {}
    for each in calls:
        found.setdefault(Key(class_of(each.call), each.is_alone), each)
    return found


def _claims(selector: Selector, call: Call, kernel: Kernel) -> bool:
    choice = selector.choose(call)
    is_rewritten = call.op.key in selector.snapshot.expanders or (call.loop and not selector.lone)
    return choice.kernel is kernel and (choice.claims or not is_rewritten)


def _rivals(
    findings: Findings, op: Op, ours: Kernel, snapshot: Snapshot
) -> Iterator[tuple[str, str]]:
    """Each thing that keeps the kernel from some call that it could take, and how."""
    if ours.priority >= EXPERIMENTAL:
        yield "experimental", "It is experimental, so only a call that opts in or pins it gets it."
    selector = Selector(snapshot, ours.device, experimental=True)
    expander = snapshot.expanders.get(op.key)
    advice = "Give it the priority optimized, or pin it."
    for call in findings.passed:
        if form_of(call) not in findings.forms:
            continue
        choice = selector.choose(call)
        if (best := choice.kernel) and best is not ours:
            yield best.name, f"{best.name}, at priority {best.priority}, beats it on {call}."
        if ours.priority >= OPTIMIZED or choice.claims:
            continue
        if expander and not expander.condition.first_unmet(selector.facts(call)):
            yield "expander", f"The op's expansion runs in its place. {advice}"
        elif call.loop:
            yield "fusion", f"In a traced function, the op is fused in its place. {advice}"
