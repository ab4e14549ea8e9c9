"""`grad` and `value_and_grad`. The client only asks: the server's compiler differentiates."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.layout_inference import with_layout
from opyard._array.symbol import RECORDING, Symbol, xp
from opyard._core.dlpack import imported
from opyard._core.errors import InvalidType, InvalidValue
from opyard._tracing.frontend.calls.native import Evaluated
from opyard._tracing.jit import Jitted, caller_among
from opyard._tracing.trees import flatten, unflatten

_NEEDS_A_SERVER = "A gradient needs a server. Wrap it in yard.jit, or pass a resident array."
_IS_READ_ONLY = "An argument that is being differentiated cannot be written to. Write to a copy."


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that gives the number that `function` does, and its gradients.

    They are with respect to the positional arguments at `argnums`, and are nested as those are.
    With `has_aux`, `function` gives a pair, of which the first is the number. Call the result
    inside `jit`, or on resident arrays.
    """
    wanted = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        if RECORDING.get() is None:
            if (caller := caller_among((args, kwargs))) is None:
                raise InvalidType(_NEEDS_A_SERVER)
            return Jitted(caller, both, "resident")(*args, **kwargs)
        if kwargs:  # argnums counts the parameters, however they are passed
            bound = inspect.signature(function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        positions = _positions(wanted, len(args))
        leaves: list[Any] = []
        structure = flatten([args[at] for at in positions], leaves)
        sources = [_watched(imported(each)) for each in leaves]
        watched = dict(zip(positions, unflatten(structure, iter(sources)), strict=True))
        result = Evaluated(function)(
            *(watched.get(at, each) for at, each in enumerate(args)), **kwargs
        )
        asked = [each for each in sources if each is not None]
        found = iter(xp.gradient(_number(result, has_aux), asked) if asked else ())
        trees = unflatten(structure, (None if each is None else next(found) for each in sources))
        return result, trees[0] if isinstance(argnums, int) else tuple(trees)

    return both


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, without the number. With `has_aux`, it gives `(gradients, aux)`."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradients(*args: Any, **kwargs: Any) -> Any:
        result, found = both(*args, **kwargs)
        return (found, result[1]) if has_aux else found

    return gradients


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    positions = [at % count for at in argnums if -count <= at < count]
    if len(set(positions)) != len(argnums):
        raise InvalidValue(f"argnums is {argnums}, and there are {count} positional arguments.")
    return positions


def _watched(leaf: Any) -> Array | None:
    if leaf is None:
        return None
    if not isinstance(leaf, Symbol | np.ndarray | np.generic | float):
        raise InvalidType(f"A gradient is taken with respect to floats, not {leaf!r:.40}.")
    source: Array = with_layout(xp.watch(leaf), np.copy, (leaf,), {})
    source._read_only = _IS_READ_ONLY
    return source


def _number(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise InvalidType("With has_aux=True, the function returns a pair: (number, anything).")
    number = result[0] if has_aux else result
    if not isinstance(number, Symbol | np.ndarray | np.generic | float):
        raise InvalidType(
            f"A gradient is taken of one number, not of a {type(number).__name__}. "
            "To return more, pass has_aux=True."
        )
    return number
