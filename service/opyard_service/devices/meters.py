"""What calls and kernels count for the metrics: plain numbers, which a plan finds as it loads."""

import array
import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from opyard_service.compiler.plan import Step

T = TypeVar("T")

OTHER = "other"
MAX_NAMED_SERIES = 500
CALL_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
RUNS, SECONDS, FAILURES = range(3)
"""The numbers of a kernel's meter, which launcher.c knows too."""


class Series(Generic[T]):
    """A meter for each set of labels. Clients can make up names without end, so once there are
    enough series with such names, the others share one."""

    def __init__(self, new: Callable[[], T]) -> None:
        self._new = new
        self._meters: dict[tuple[str, ...], T] = {}
        self._named = 0

    def of(self, names: tuple[str, ...], *labels: str, is_built_in: bool) -> T:
        if (meter := self._meters.get((*names, *labels))) is not None:
            return meter
        self._named += not is_built_in
        if not is_built_in and self._named > MAX_NAMED_SERIES:
            names = (OTHER,) * len(names)
        return self._meters.setdefault((*names, *labels), self._new())

    def items(self) -> list[tuple[tuple[str, ...], T]]:
        return sorted(self._meters.copy().items(), key=lambda each: each[0])


@dataclass(slots=True)
class CallMeter:
    """Of one op on one device."""

    seconds: float = 0.0
    lengths: list[int] = field(default_factory=lambda: [0] * (len(CALL_SECONDS) + 1))
    """How many calls fell in each bucket of `CALL_SECONDS`, and how many took longer."""
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0


@dataclass(eq=False, slots=True)
class PlanMeter:
    total: CallMeter = field(default_factory=CallMeter)
    bytes_in: int = 0
    bytes_out: int = 0
    estimate: Callable[[], float] = float
    """Of a turn's seconds, from the plan alone."""
    last_turn: float = 0.0
    _turn_before: float = 0.0

    def note_turn(self, seconds: float) -> None:
        self._turn_before, self.last_turn = self.last_turn, seconds
        self.total.compute_seconds += seconds

    @property
    def expected_seconds(self) -> float:
        """Of the next turn. One slow turn, as the first often is, does not make a plan long."""
        if not self._turn_before:
            self._turn_before = self.estimate()
        return min(self._turn_before, self.last_turn or self._turn_before)

    def count(self, seconds: float) -> None:
        """A call that has succeeded."""
        total = self.total
        total.lengths[bisect.bisect_left(CALL_SECONDS, seconds)] += 1
        total.seconds += seconds
        total.bytes_in += self.bytes_in
        total.bytes_out += self.bytes_out


class KernelMeters(Series["array.array[float]"]):
    """One device's, by op and kernel. launcher.c adds to them atomically."""

    def __init__(self) -> None:
        super().__init__(lambda: array.array("d", [0, 0, 0]))

    def of_step(self, step: Step, part: str = "") -> "array.array[float]":
        op, kernel = step.node.call.op.name, step.choice.kernel
        assert kernel is not None
        is_built_in = "." not in op and not kernel.published
        return self.of((op, kernel.name + part), is_built_in=is_built_in)
