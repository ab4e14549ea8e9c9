"""Choosing among an op's kernels, with a reason for every one that loses."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from opyard._core.errors import NoKernel
from opyard_service.ir.binding import guarded
from opyard_service.ir.polling import Poll, go_on
from opyard_service.ir.program import Node
from opyard_service.registry.call_classes import class_of
from opyard_service.registry.conditions import Lookup, Unknown
from opyard_service.registry.declarations import (
    EXPERIMENTAL,
    OPTIMIZED,
    Kernel,
    Precision,
    Published,
)
from opyard_service.registry.facts import CALL, FORM, facts_of
from opyard_service.registry.op import Call, Op
from opyard_service.registry.snapshot import Snapshot

_PRECISIONS = get_args(Precision)
_WAS_WRONG = "it has given a wrong result on a call of this class"


class KernelPending(NoKernel):
    """A kernel that is still being verified may be able to take the call."""


class Verdict(NamedTuple):
    kernel: Kernel
    reason: str
    is_remarkable: bool = False
    """Its condition admits the call, and it lost by its timing or by a wrong result."""


@dataclass(frozen=True)
class Choice:
    kernel: Kernel | None
    verdicts: Sequence[Verdict]
    pinned: bool
    tied: Sequence[Kernel] = ()

    @property
    def claims(self) -> bool:
        """Whether the node stays as it is: neither adapted, expanded nor fused."""
        return self.pinned or (self.kernel is not None and self.kernel.priority >= OPTIMIZED)


@dataclass
class Selector:
    """Chooses for one compilation: one snapshot, one kind of device, one set of options."""

    snapshot: Snapshot
    device: str
    pin: str | None = None
    experimental: bool = False
    lone: bool = False
    reference: bool = False
    """Choose only kernels that are trusted, and that need no compile."""
    supposing: bool = False
    """Choose as if this machine had the device, whose kernels are unavailable."""
    is_merged: bool = False
    """The plan is for several calls at once."""
    compiler_failure: str | None = None
    """Why no kernel that needs the C compiler may be chosen."""
    poll: Poll = go_on
    measures: bool = False
    """Go by the timings of kernels whose priority is measured. Otherwise each counts as faster."""
    precision: Precision = "exact"

    def __post_init__(self) -> None:
        self._choices: dict[Call, Choice] = {}

    def at(self, node: Node) -> "Selector":
        """The selector for where `node` runs. Passes ask for each node, so this also polls."""
        self.poll()
        return self._on_host if node.on_host else self

    @functools.cached_property
    def _on_host(self) -> "Selector":
        return replace(self, device="cpu", supposing=False)

    def for_copies(self) -> "Selector":
        return replace(self, pin=None, reference=True)

    def facts(self, call: Call) -> Lookup:
        return facts_of(call, lone=self.lone)

    def choose(self, call: Call) -> Choice:
        choice = self._choices.get(call)
        if choice is None:
            choice = self._choices[call] = self.rank(call.op, self.facts(call))
        return choice

    def expanded_calls(self) -> list[Call]:
        """Those that it has been asked about, of ops that a plan may hold only as expansions."""
        return [call for call in self._choices if call.op.key in self.snapshot.expanders]

    def remarks(self) -> list[str]:
        """For `explain`, whose steps may not show an op that has been expanded or fused."""
        verdicts = ((call, x) for call, each in self._choices.items() for x in each.verdicts)
        lost = (
            f"{x.kernel.name} lost {call}: {x.reason}." for call, x in verdicts if x.is_remarkable
        )
        return list(dict.fromkeys(lost))

    def require(self, call: Call, notes: Sequence[str]) -> Choice:
        """The error repeats those of `notes` that say why the call was not rewritten."""
        choice = self.choose(call)
        if choice.kernel is not None:
            return choice
        lines = [
            f"No kernel matched {call} on {self.device}."
            if choice.verdicts
            else f"The op {call.op.name} has no kernels, so nothing can run {call}.",
            *(f"{kernel.name} ({kernel.device}): {why}" for kernel, why, _ in choice.verdicts),
            *dict.fromkeys(note for note in notes if note.startswith(f"{call} ")),
        ]
        local = (x.kernel.published for x in choice.verdicts if x.kernel.device == self.device)
        is_pending = any(each and each.is_pending for each in local)
        raise (KernelPending if is_pending else NoKernel)("\n  ".join(lines))

    def rank(self, op: Op, facts: Lookup) -> Choice:
        kernels = [
            kernel
            for kernel in self.snapshot.kernels.get(op.key, ())
            if kernel.is_current or kernel.is_named(self.pin)
        ]
        pinned = any(kernel.is_named(self.pin) for kernel in kernels)
        refusals = {kernel: self._refusal(kernel, facts, pinned) for kernel in kernels}
        matches = [kernel for kernel, refusal in refusals.items() if refusal is None]
        timed: dict[Kernel, Verdict] = {}
        while (best := max(matches, key=_precedence, default=None)) and not pinned:
            has_rival = len(matches) > 1 or op.key in self.snapshot.expanders
            if not (self.measures and has_rival and best.published and best.published.is_measured):
                break
            timed[best] = verdict = self._timed(best, best.published, facts(CALL))
            if not verdict.is_remarkable:
                break
            matches.remove(best)
        verdicts = [
            timed.get(k) or Verdict(k, why or _standing(k, best, pinned), why is _WAS_WRONG)
            for k, why in refusals.items()
        ]
        tied = [k for k in matches if best and k is not best and k.priority == best.priority]
        return Choice(best, verdicts, pinned, tied)

    def _timed(self, kernel: Kernel, published: Published, call: Call) -> Verdict:
        timing = published.timings.of(call, is_alone=self.lone)
        if timing and timing.is_win:
            return Verdict(kernel, f"it is faster: {timing}")
        why = f"it is not clearly faster: {timing}" if timing else "no such call could be timed"
        return Verdict(kernel, why, is_remarkable=True)

    def _refusal(self, kernel: Kernel, facts: Lookup, pinned: bool) -> str | None:
        if kernel.device != self.device:
            return f"it is for {kernel.device}, not {self.device}"
        if pinned and not kernel.is_named(self.pin):
            return f"the call pins {self.pin}"
        if kernel.unavailable and not self.supposing:
            return f"it is unavailable: {kernel.unavailable}"
        if kernel.compiles and self.compiler_failure:
            return f"it is unavailable: {self.compiler_failure}"
        if kernel.priority >= EXPERIMENTAL and not (self.experimental or pinned):
            return "it is experimental, and the call did not opt in"
        if _PRECISIONS.index(kernel.precision) > _PRECISIONS.index(self.precision) and not pinned:
            return f"it rounds to {kernel.precision}, and the call's precision is {self.precision}"
        if self.reference and (kernel.published or kernel.compiles):
            return "it is not a reference"
        if unmet := kernel.condition.first_unmet(facts):
            return f"it needs {unmet}"
        return kernel.published and _untrusted(kernel.published, facts)


def _untrusted(published: Published, facts: Lookup) -> str | None:
    def was_wrong(call: Call) -> bool:
        return class_of(call) in published.failed

    forms = published.forms
    with contextlib.suppress(Unknown):
        if not any(facts("dtype") in form.dtypes for form in forms):
            return f"it was not verified on {facts('dtype')}"
        if (form := facts(FORM)) not in forms:
            return f"it was not verified on {form}"
        if len(published.failed) > 0 and guarded(was_wrong, facts(CALL)):
            return _WAS_WRONG
    return None


def _precedence(kernel: Kernel) -> tuple[int, int]:
    """max gives the first of equals, so among built-ins the earliest declaration wins a tie."""
    return kernel.priority, kernel.published.revision if kernel.published else 0


def _standing(kernel: Kernel, best: Kernel | None, pinned: bool) -> str:
    if kernel is best:
        return "the call pins it" if pinned else f"the best match, at priority {kernel.priority}"
    assert best is not None
    if kernel.priority == best.priority:
        order = "published last" if best.published else "declared first"
        return f"it ties with {best.name}, which was {order}"
    return f"it matches, but its priority {kernel.priority} is below that of {best.name}"
