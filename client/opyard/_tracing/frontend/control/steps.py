"""What a `for` loop can go through by counting, and so can do on the server."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opyard._array.number import Number
from opyard._array.symbol import xp
from opyard._core.lengths import least, most
from opyard._tracing.frontend.state.values import Refusal, holds_traced, is_traced

ENDLESS = 2**62


@dataclass(frozen=True, eq=False)
class Range:
    """A `range` whose bounds may be traced or symbolic."""

    start: Any
    stop: Any
    step: int = 1

    @property
    def is_traced(self) -> bool:
        return holds_traced((self.start, self.stop))

    @property
    def is_endless(self) -> bool:
        return type(self.stop) is int and self.stop > ENDLESS // 2

    @property
    def count(self) -> Any:
        span = self.stop - self.start if self.step > 0 else self.start - self.stop
        count = span if abs(self.step) == 1 else (span + (abs(self.step) - 1)) // abs(self.step)
        return _extreme(xp.maximum, most, count, 0)

    def nth(self, k: Any) -> Any:
        offset = k if self.step == 1 else k * self.step
        return offset if type(self.start) is int and not self.start else self.start + offset

    def plain(self) -> range:
        """It fixes a symbolic bound."""
        if self.is_traced:
            raise Refusal(
                "The count of these items depends on data, so only a for loop or a comprehension "
                "can go through them. Or keep them in an array, as np.arange gives."
            )
        return range(self.start, self.stop, self.step)


class Steps:
    """An iterator that gives `item(i)` for each `i` of a range."""

    def __init__(
        self, indices: Range, item: Callable[[Any], Any], growing: Iterator[Any] | None = None
    ) -> None:
        """`growing` goes through a list, to which a loop that is not rolled may append."""
        self.indices, self.item, self.growing = indices, item, growing
        self._rest: Iterator[Any] | None = None

    @property
    def has_begun(self) -> bool:
        return self._rest is not None

    def nth(self, k: Any) -> Any:
        return self.item(self.indices.nth(k))

    def spend(self) -> None:
        """A loop on the server has gone through it, for all that Python knows to any point."""
        self._rest = spent()

    def __iter__(self) -> "Steps":
        return self

    def __next__(self) -> Any:
        self._rest = self._rest or self.growing or map(self.item, self.indices.plain())
        return next(self._rest)


def enumerated(steps: Steps, start: Any) -> Steps:
    first = Range(start, ENDLESS)
    return Steps(Range(0, steps.indices.count), lambda k: (first.nth(k), steps.nth(k)))


def zipped(parts: list[Steps]) -> Steps:
    count = parts[0].indices.count
    for each in parts[1:]:
        count = _extreme(xp.minimum, least, count, each.indices.count)
    return Steps(Range(0, count), lambda k: tuple([each.nth(k) for each in parts]))


def backwards(steps: Steps) -> Steps:
    indices = steps.indices
    last = indices.nth(indices.count - 1)
    return Steps(
        Range(last, indices.start - (1 if indices.step > 0 else -1), -indices.step), steps.item
    )


def _extreme(of_arrays: Any, of_lengths: Any, a: Any, b: Any) -> Any:
    if not (is_traced(a) or is_traced(b)):
        return of_lengths(a, b)
    return as_python_int(of_arrays(a, b))


def as_python_int(scalar: Any) -> Any:
    weak = xp.as_weak(scalar)
    return Number(weak._backend, weak._value, python_type=int)


def spent() -> Iterator[Any]:
    raise Refusal("A loop has already gone through this iterator. Make it anew for each loop.")
    yield
