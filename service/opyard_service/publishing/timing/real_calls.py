"""The calls that a new kernel would be offered by recent plans and by stored models."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opyard._core.errors import Error
from opyard._core.lengths import Binding, LengthSymbol
from opyard._core.schema import Operand
from opyard_service.compiler.passes.match_patterns import match_patterns
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.plan import Plan
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.ir.binding import Binder, symbols_of
from opyard_service.publishing.contents import Contents
from opyard_service.registry.call_classes import class_of, size_of
from opyard_service.registry.declarations import OPTIMIZED, Kernel
from opyard_service.registry.op import Call, Op
from opyard_service.registry.registry import exchanged
from opyard_service.registry.selection import Selector
from opyard_service.registry.timings import Key
from opyard_service.runtime.residents import Owner
from opyard_service.runtime.work import op_work

_MOST_MODELS = 8
_MOST_SECONDS = 5.0  # for the models, and as long for the plans
_USUAL_LENGTH = 128  # of a model's free axis, but for its first, which is taken to be the batch


class RealCall(NamedTuple):
    call: Call
    is_alone: bool


def real_calls(op: Op, kernel: Kernel, catalog: Contents) -> list[RealCall]:
    """One of each class that the kernel's condition admits, the largest first."""
    snapshot = catalog.engine.registry.snapshot
    unverified = replace(kernel, published=None, priority=OPTIMIZED)
    offering = exchanged(snapshot, snapshot.kernels.get(op.key, ()), [unverified])
    models = list(_plans_of_models(catalog, kernel.device))
    context = CallContext(time.monotonic() + _MOST_SECONDS)
    found: dict[Key, RealCall] = {}
    for plan, binder in itertools.chain(models, catalog.engine.planner.recent_plans()):
        is_alone = plan.lowered.selector.lone
        selector = Selector(offering, kernel.device, lone=is_alone, poll=context.poll)
        with contextlib.suppress(Error):
            for call in _calls_in(plan, binder, op, selector):
                if selector.choose(call).kernel and not call.is_empty:
                    found.setdefault(Key(class_of(call), is_alone), RealCall(call, is_alone))
    return sorted(found.values(), key=lambda each: -size_of(each.call))


def _calls_in(plan: Plan, binder: Binder, op: Op, selector: Selector) -> list[Call]:
    """Those that it runs, expands, or spells out. A length that depends on data is as it was when
    the plan was made."""
    program, lengths = (
        plan.lowered.program,
        Binder(_symbols(plan.guards.hints) | _symbols(binder.values)),
    )
    if op.patterns and plan.lowered.fuse:
        with plan.guards.with_hints(lengths.values).recording():
            program = match_patterns(program, selector)
    calls = dict.fromkeys([*plan.expanded, *(node.call for node in program.all_nodes())])
    ours = (call for call in calls if call.op.key == op.key)
    return [lengths(call) for call in ours if symbols_of(call) <= lengths.values.keys()]


def _symbols(binding: Binding) -> dict[LengthSymbol, int]:
    return {each: n for each, n in binding.items() if isinstance(each, LengthSymbol)}


def _plans_of_models(catalog: Contents, device: str) -> Iterator[tuple[Plan, Binder]]:
    engine, context = catalog.engine, CallContext(time.monotonic() + _MOST_SECONDS)
    models = [
        x.op for x in list(catalog.defined.values()) if x.op.described and x.record.is_current
    ]
    for model in models[::-1][:_MOST_MODELS]:
        with contextlib.suppress(Error):
            specs = list(map(_usual_spec, model.schema.inputs))
            work = op_work(model.schema, specs, {}, engine.inputs(Owner("", "")))
            plan = engine.planner.explain(work, Target(device), poll=context.poll).plan
            yield plan, Binder(plan.guards.hints)


def _usual_spec(operand: Operand) -> dict[str, object]:
    lengths = enumerate(operand.shape or ())
    shape = [n if isinstance(n, int) else _USUAL_LENGTH if axis else 1 for axis, n in lengths]
    return {"dtype": operand.dtype, "shape": shape}
