"""A published kernel as a step that is checked: on the first call of each class, and then now and
again. A check ends within its step, so nothing has yet read a wrong result."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray, kind_of
from opyard._core.errors import InvalidCall, InvalidIndex, LimitExceeded, NoKernel, within
from opyard._core.spec import Spec
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.native.operands import GpuMemory, Memory, SharedMemory, run_fenced
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing.checks.comparison import Agreement, agreement, has_constant
from opyard_service.publishing.checks.references import References
from opyard_service.publishing.checks.usage import Usage
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.judge import Inputs
from opyard_service.registry.call_classes import CallClass, class_of, size_of
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call
from opyard_service.registry.timings import Timings

MOST_CLASSES = 4096
"""For each kernel. One that is forgotten is checked again."""

_RUNS_PER_CHECK = 128  # in time, so checks take under 1% of it

Results: TypeAlias = Sequence[NDArray]


@dataclass(slots=True)
class _Standing:
    """Of one class."""

    due_in: float = 0.0
    """How many seconds the kernel may run before its next check."""
    has_passed: bool = False
    has_failed: bool = False


class _Compared(NamedTuple):
    actual: Results | None
    agreement: Agreement


class Checker:
    """For one version of a kernel. `on_mismatch` gets no data, and must not wait."""

    def __init__(self, uploaded: Uploaded, on_mismatch: Callable[[Call], None]) -> None:
        self.uploaded, self.on_mismatch = uploaded, on_mismatch
        self.usage = Usage()
        self.standings: Cache[tuple[CallClass, int], _Standing] = Cache(MOST_CLASSES)

    def forgive(self) -> None:
        """Every class is checked again, also by the plans that already hold its standing."""
        for each in self.standings.values():
            each.due_in, each.has_passed, each.has_failed = 0.0, False, False

    def plan(self, references: References, timings: Timings, site: Site) -> Launch:
        return Launch(_Checked(self, references, timings, site), takes_context=True)


class _Checked:
    def __init__(
        self, checker: Checker, references: References, timings: Timings, site: Site
    ) -> None:
        self._checker, self._references, self._timings = checker, references, timings
        self._call, self._is_lone = site.node.call, site.is_lone
        uploaded = checker.uploaded
        self._kernel: Any = uploaded.plan(site).run
        self.source, self._on_cpu = uploaded.code.source, uploaded.code.device == "cpu"
        self._memory: Memory = (SharedMemory if self._on_cpu else GpuMemory)(uploaded.sandbox)

    @functools.cached_property
    def _standing(self) -> _Standing:
        """An index that is too narrow wraps at a power of two, which may lie inside a class."""
        key = class_of(self._call), (size_of(self._call) - 1).bit_length()
        return self._checker.standings.setdefault(key, _Standing())

    @functools.cached_property
    def _saving(self) -> float:
        return self._timings.saving(self._call, is_alone=self._is_lone)

    def __call__(self, context: CallContext, *arrays: Any) -> None:
        standing = self._standing
        if standing.due_in > 0 and not standing.has_failed:
            start = perf_counter()
            self._kernel(*arrays)
            standing.due_in -= perf_counter() - start
        elif not self._check(context, arrays):
            return
        if context.owner is not None:  # the server's own runs do not count
            usage = self._checker.usage
            usage.calls += 1
            usage.saved_seconds += self._saving

    def _check(self, context: CallContext, arrays: Sequence[Any]) -> bool:
        """Gives whether the outputs are the kernel's."""
        standing, count = self._standing, len(self._call.inputs)
        try:
            inputs = [
                None if x is None or isinstance(x, Spec) else self._memory.read(x)
                for x in arrays[:count]
            ]
            reference = self._prepared(context, inputs)
            start = perf_counter()  # later checks will not wait for the compiler
            expected = reference()
        except (NoKernel, LimitExceeded) as error:
            self._go_unchecked(arrays, error)
            return True
        except InvalidCall as error:
            if not standing.has_failed:
                self._fenced(arrays[:count])  # which should fail too
                if isinstance(error, InvalidIndex):
                    self._note_mismatch()
            raise
        actual = self._judged(context, arrays[:count], inputs, expected)
        for output, result in zip(arrays[count:], actual or expected, strict=True):
            self._memory.write(output, result)
        if actual:
            standing.has_passed = True
            standing.due_in = _RUNS_PER_CHECK * (perf_counter() - start)
        return bool(actual)

    def _go_unchecked(self, arrays: Sequence[Any], why: NoKernel | LimitExceeded) -> None:
        """If there is no reference, or no room for one now that the class has passed."""
        if isinstance(why, LimitExceeded) and not self._standing.has_passed:
            raise within(f"The check of the kernel {self._checker.uploaded.label}", why) from None
        start = perf_counter()
        self._kernel(*arrays)
        until_room = _RUNS_PER_CHECK * (perf_counter() - start)
        self._standing.due_in = math.inf if isinstance(why, NoKernel) else until_room

    def _judged(
        self, context: CallContext, given: Sequence[Any], inputs: Inputs, expected: Results
    ) -> Results | None:
        """The kernel's results, if they are right. Drawn values judge it too where the caller's
        would hide a fault, as the zeros of a warm-up do."""

        def reference(others: Inputs) -> Results | None:
            with contextlib.suppress(InvalidCall, NoKernel):
                return self._prepared(context, others)()
            return None

        def compared(given: Sequence[Any], inputs: Inputs, expected: Results) -> _Compared:
            if (actual := self._fenced(given)) is None:
                return _Compared(None, Agreement.NONE)
            return _Compared(
                actual, agreement(self._call, actual, expected, inputs, reference, pool)
            )

        standing, pool = self._standing, self._references.cpu.pool
        if standing.has_failed:
            return None
        try:
            actual, found = compared(given, inputs, expected)
            self._checker.usage.checks += 1
            if found and not standing.has_passed:
                shows_little = found is Agreement.LOOSE or has_constant(inputs, expected)
                for drawn in _drawn_like(inputs, pool) if shows_little else ():
                    if (wanted := reference(drawn)) and self._has_specs(wanted):
                        found = compared(self._placed(drawn, given), drawn, wanted).agreement
                        break
        except LimitExceeded:
            return None
        if not found:
            self._note_mismatch()
        return actual if found else None

    def _has_specs(self, results: Results) -> bool:
        return [each.shape for each in results] == [each.shape for each in self._call.outputs]

    def _placed(self, drawn: Inputs, given: Sequence[Any]) -> list[Any]:
        pairs = zip(drawn, given, strict=True)
        return [old if new is None else self._memory.placed(new, like=old) for new, old in pairs]

    def _prepared(self, context: CallContext, inputs: Inputs) -> Callable[[], Results]:
        return self._references.prepared(self._call, inputs, context, on_cpu=self._on_cpu)

    def _fenced(self, given: Sequence[Any]) -> Results | None:
        return run_fenced(self._kernel, given, self._call.outputs, self._memory)

    def _note_mismatch(self) -> None:
        """From now on the reference serves this class, until the plan is replaced."""
        is_news, self._standing.has_failed = not self._standing.has_failed, True
        self._checker.usage.mismatches += 1
        if is_news:
            self._checker.on_mismatch(self._call)


def _drawn_like(inputs: Inputs, pool: HostPool) -> Iterator[Inputs]:
    """Integers stay the second time, since not every one may be valid. So do single numbers."""
    rng = np.random.default_rng(0)
    for kinds in ("biufc", "fc"):
        yield [
            x
            if x is None or x.size < 2 or kind_of(x.dtype) not in kinds
            else values.repeating(values.ordinary, rng, pool.empty(x.shape, x.dtype))
            for x in inputs
        ]
