"""A tensor in a program."""

from dataclasses import dataclass
from typing import Any

from opyard._core.dtypes import NDArray
from opyard._core.spec import Spec


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. A constant has no node; it is a number or a few, known when planning. If some are
    symbolic lengths, its array holds objects."""

    name: str
    spec: Spec
    constant: NDArray | None = None
    on_host: bool = False
    """In a plan for a GPU: it lies in the CPU's memory."""

    @property
    def scalar(self) -> Any:
        """The number that it is known to hold, or None."""
        return None if self.constant is None or self.spec.shape else self.constant.item()


class Region:
    """The base of `Program`, for code that is itself needed to define one."""


class Known(Spec):
    """What a shape rule is given for a static input."""

    __slots__ = ("constant",)

    def __init__(self, constant: NDArray, *, weak: bool) -> None:
        super().__init__(constant.shape, constant.dtype, weak=weak)
        self.constant = constant
