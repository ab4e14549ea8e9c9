"""The table from a library's functions to their substitutes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from opyard._tracing.substitutes.values import holds_traced

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

SUBSTITUTES: dict[int, Function] = {}
"""By the id of the original, which each keeps alive."""


def substitutes(
    *originals: Any, when: Callable[[Iterable[Any]], bool] = holds_traced
) -> Callable[[F], F]:
    """Decorates the code for the calls whose arguments pass `when`. It takes the original first."""

    def register(code: F) -> F:
        for original in originals:
            SUBSTITUTES[id(original)] = functools.partial(_call, original, code, when)
        return code

    return register


def _call(original: Function, code: Function, when: Function, /, *args: Any, **kwargs: Any) -> Any:
    if when([*args, *kwargs.values()]):
        return code(original, *args, **kwargs)
    return original(*args, **kwargs)
