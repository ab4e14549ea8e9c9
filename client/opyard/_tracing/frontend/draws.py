"""Random numbers. A generator that the function seeds itself runs natively, and keeps NumPy's
numbers. Any other gives a new seed on each call, from which the server draws."""

import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._core.spec import Spec
from opyard._tracing.frontend import native
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.libraries import GENERATORS, owner_of
from opyard._tracing.frontend.values import Refusal, holds_traced
from opyard._tracing.substitutes.random import drawn

_SEED = Spec((), np.int64)
_BITS = 63
_MAKERS = (np.random.default_rng, np.random.RandomState, random.Random)
_REARRANGING = ("shuffle", "permutation", "choice")
_OF_NUMPY = np.random.rand.__self__  # type: ignore[attr-defined]


def is_random(function: Any) -> bool:
    is_maker = any(function is each for each in (*_MAKERS, np.random.seed))
    return is_maker or isinstance(owner_of(function), GENERATORS)


def call_random(
    context: Context, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    generator = _OF_NUMPY if function is np.random.seed else owner_of(function)
    seeds = [each for each in (*args, *kwargs.values()) if each is not None]
    if generator is None:
        made = native.run(context, function, args, kwargs)
        if not seeds:
            context.generators[id(made)] = made, _seed(context, lambda: secrets.randbits(_BITS))
        return made
    is_seeding = function.__name__ == "seed"
    if is_seeding and seeds:
        context.generators[id(generator)] = generator, None
    elif id(generator) not in context.generators and context.outside.has(generator):
        context.generators[id(generator)] = generator, _seed(context, _seeding(generator))
    _, seed = context.generators.get(id(generator), (None, None))
    if seed is not None:
        return (
            None
            if is_seeding
            else _drawn(context, seed, generator, function.__name__, args, kwargs)
        )
    if context.journal.depth and context.journal.is_old(generator):
        raise Refusal(
            "A generator that the function seeds keeps NumPy's numbers, so it cannot draw in a "
            "loop or a branch on the server. Draw before that, or seed it outside the function."
        )
    first = native.current(context, args[0]) if args else None
    if isinstance(first, Array) and first.ndim and function.__name__ in _REARRANGING:
        return _rearranged(function, first, native.current(context, args[1:]), kwargs)
    if holds_traced(native.current(context, [args, kwargs])):
        raise Refusal(
            "A generator that the function seeds keeps NumPy's numbers, so it cannot take traced "
            "values. Draw standard numbers and scale them, or seed it outside the function."
        )
    return native.run_library(context, function, args, kwargs)


def _rearranged(method: Any, x: Array, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The generator does the same to the places along the axis, which takes the same numbers."""
    options = dict(kwargs)
    axis = options.pop("axis", 0) if method.__name__ == "choice" or not args else args[0]
    places = np.arange(x.shape[axis])
    picked = method(places, *args, **options) if method.__name__ == "choice" else method(places)
    if method.__name__ != "shuffle":
        return np.take(x, picked, axis)
    x[...] = np.take(x, places, axis)
    return None


def _drawn(
    context: Context,
    seed: Array,
    generator: Any,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    source = next(kind for kind in GENERATORS if isinstance(generator, kind))
    written = [*args[: name == "shuffle"], kwargs.get("out")]

    def draw(*args: Any, **kwargs: Any) -> Any:
        return drawn(seed, source, name, args, kwargs)

    traced = [context.promotion.traced(x) if isinstance(x, np.ndarray) else x for x in written]
    args = [*traced[:-1], *args[len(traced) - 1 :]]
    return native.run(
        context, draw, args, {**kwargs, "out": traced[-1]} if "out" in kwargs else kwargs
    )


def _seed(context: Context, source: Callable[[], int]) -> Array:
    return Array(context.trace, context.trace.fresh_input(_SEED, lambda: np.int64(source())))


def _seeding(generator: Any) -> Callable[[], int]:
    if isinstance(generator, random.Random):
        return lambda: generator.getrandbits(_BITS)
    return lambda: int.from_bytes(generator.bytes(8)) >> (64 - _BITS)
