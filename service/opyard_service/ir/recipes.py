"""A region whose shapes depend on its own data, such as the body of a loop that reads `x[:i]`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opyard._core.spec import Spec
from opyard_service.ir.value import Value


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """It is traced again while the call runs, whenever a length leaves the guards of its plans."""

    inputs: Sequence[Value]
    """The very values that `code` closes over."""
    code: Callable[[], Any]
    """Array code."""
    outputs: Sequence[Spec]
    resolved: Mapping[Any, Value]
    weights: Mapping[str, Value]
    """These two are what the first builder knew."""
    has_effect: bool = False
