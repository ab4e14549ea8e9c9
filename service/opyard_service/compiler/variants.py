"""Choosing among the plans of one graph, which differ in their guards."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from opyard._core.errors import LimitExceeded
from opyard_service.compiler.plan import Plan
from opyard_service.ir.measures import MAX_MEASURES

MAX_VARIANTS = 32
"""That a call tries."""


class HasPlan(Protocol):
    @property
    def plan(self) -> Plan: ...


T = TypeVar("T", bound=HasPlan)


def best_of(variants: Sequence[T], admits: Callable[[T], object]) -> T | None:
    """The first whole plan that admits the call, or else the part that gets furthest."""
    parts = []
    for each in variants:
        if each.plan.measures:
            parts.append(each)
        elif admits(each):
            return each
    return max(filter(admits, parts), key=lambda each: len(each.plan.data_symbols), default=None)


def attempts() -> Iterator[int]:
    """Each run that ends early has measured one more length, or found another value for one."""
    yield from range(2 * MAX_MEASURES)
    raise LimitExceeded("The lengths that depend on this call's data differ from plan to plan.")
