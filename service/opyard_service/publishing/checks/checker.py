"""A published kernel as a step that is checked: on the first call of each class, and then now and
again. A check ends within its step, so nothing has yet read a wrong result."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray, bytes_of, kind_of
from opyard._core.errors import InvalidCall, InvalidIndex, LimitExceeded, NoKernel
from opyard._core.spec import Spec
from opyard_service.devices.memory.pool import Reservation
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.native.operands import GpuMemory, Memory, SharedMemory, run_fenced
from opyard_service.native.uploaded import Uploaded
from opyard_service.publishing.checks.comparison import Agreement, agreement, shows_little
from opyard_service.publishing.checks.references import References
from opyard_service.publishing.checks.usage import Usage
from opyard_service.publishing.verification.judge import Inputs
from opyard_service.publishing.verification.values import ordinary
from opyard_service.registry.call_classes import CallClass, class_of, size_of
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call
from opyard_service.registry.timings import Timings

MOST_CLASSES = 4096
"""For each kernel. One that is forgotten is checked again."""

_RUNS_PER_CHECK = 128  # in time, so checks take under 1% of it
_MOST_EMPTY_CHECKS = 16
_DRAWN_BYTES = 40  # for each element, while it is drawn; a complex one takes that much


@dataclass(slots=True)
class _Standing:
    """Of one class."""

    due_in: float = 0.0
    """How many seconds the kernel may run before its next check."""
    checks: int = 0
    has_passed: bool = False
    has_failed: bool = False


class Checker:
    """For one version of a kernel. `on_mismatch` gets no data, and must not wait."""

    def __init__(self, uploaded: Uploaded, on_mismatch: Callable[[Call], None]) -> None:
        self.uploaded, self.on_mismatch = uploaded, on_mismatch
        self.usage = Usage()
        self.standings: Cache[tuple[CallClass, int], _Standing] = Cache(MOST_CLASSES)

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
        if standing.due_in > 0:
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
        standing, count, start = self._standing, len(self._call.inputs), perf_counter()
        try:
            inputs = [
                None if x is None or isinstance(x, Spec) else self._memory.read(x)
                for x in arrays[:count]
            ]
            reference = self._prepared(context, inputs)
            if not standing.checks:  # later checks will not wait for the compiler
                start = perf_counter()
            expected = reference()
        except (NoKernel, LimitExceeded) as error:
            if isinstance(error, LimitExceeded) and not standing.has_passed:
                raise
            self._kernel(*arrays)
            standing.due_in = math.inf if isinstance(error, NoKernel) else _after(start)
            return True
        except InvalidCall as error:
            if not standing.has_failed:
                self._fenced(arrays)  # which should fail too
                if isinstance(error, InvalidIndex):
                    self._note_mismatch()
            raise
        actual = None if standing.has_failed else self._judged(context, arrays, inputs, expected)
        for output, result in zip(arrays[count:], actual or expected, strict=True):
            self._memory.write(output, result)
        if actual and (standing.checks >= _MOST_EMPTY_CHECKS or not shows_little(expected)):
            standing.has_passed = True
        if standing.has_passed and not standing.has_failed:
            standing.due_in = _after(start)
        return bool(actual)

    def _judged(
        self,
        context: CallContext,
        arrays: Sequence[Any],
        inputs: Inputs,
        expected: Sequence[NDArray],
    ) -> Sequence[NDArray] | None:
        """The kernel's results, if they are right."""
        standing = self._standing
        try:
            actual = self._fenced(arrays)
            found = self._agreement(context, actual, expected, inputs)
            if found is Agreement.LOOSE and not standing.has_passed:
                found = self._agreement_on_drawn(context, arrays, inputs)
        except LimitExceeded:
            return None
        standing.checks += 1
        self._checker.usage.checks += 1
        if found is not Agreement.NONE:
            return actual
        self._note_mismatch()
        return None

    def _agreement(
        self,
        context: CallContext,
        actual: Sequence[NDArray] | None,
        expected: Sequence[NDArray],
        inputs: Inputs,
    ) -> Agreement:
        if not actual:
            return Agreement.NONE
        reference, pool = functools.partial(self._reference, context), self._references.cpu.pool
        return agreement(self._call, actual, expected, inputs, reference, pool)

    def _agreement_on_drawn(
        self, context: CallContext, arrays: Sequence[Any], inputs: Inputs
    ) -> Agreement:
        """With normal values for the floats. Single numbers stay, since a condition may ask."""
        rng, operands, drawn = np.random.default_rng(0), list(arrays), list(inputs)
        with Reservation(self._references.cpu.pool) as workspace:
            for at, x in enumerate(inputs):
                if x is not None and x.size > 1 and kind_of(x.dtype) in "fc":
                    workspace.grow(_DRAWN_BYTES * x.size)
                    drawn[at] = values = ordinary(rng, Spec.of(x))
                    operands[at] = self._memory.empty(x.nbytes)
                    self._memory.write(operands[at], bytes_of(values))
            if (expected := self._reference(context, drawn)) is None:
                return Agreement.LOOSE
            return self._agreement(context, self._fenced(operands), expected, drawn)

    def _reference(self, context: CallContext, inputs: Inputs) -> Sequence[NDArray] | None:
        with contextlib.suppress(InvalidCall, NoKernel, LimitExceeded):
            return self._prepared(context, inputs)()
        return None

    def _prepared(self, context: CallContext, inputs: Inputs) -> Callable[[], Sequence[NDArray]]:
        return self._references.prepared(self._call, inputs, context, on_cpu=self._on_cpu)

    def _fenced(self, arrays: Sequence[Any]) -> Sequence[NDArray] | None:
        inputs = arrays[: len(self._call.inputs)]
        return run_fenced(self._kernel, inputs, self._call.outputs, self._memory)

    def _note_mismatch(self) -> None:
        self._standing.has_failed, self._standing.due_in = True, -math.inf
        self._checker.usage.mismatches += 1
        self._checker.on_mismatch(self._call)


def _after(start: float) -> float:
    return _RUNS_PER_CHECK * (perf_counter() - start)
