"""Calls of random generators. One that the function seeds itself keeps NumPy's numbers. Any other
gives a new seed on each call, from which the server draws."""

import functools
import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._core.spec import Spec
from opyard._tracing.frontend.calls import native
from opyard._tracing.frontend.calls.libraries import GENERATORS, GLOBAL_GENERATORS, owner_of
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control import seeded
from opyard._tracing.frontend.state.values import Refusal, holds_traced
from opyard._tracing.substitutes.random import drawn

_SEED = Spec((), np.int64)
_BITS = 63
_SOURCES = (*GENERATORS, np.random.BitGenerator, np.random.SeedSequence)
_REARRANGING = ("shuffle", "permutation", "choice")


def is_random(function: Any) -> bool:
    if isinstance(function, type):
        return issubclass(function, _SOURCES)
    is_plain = function is np.random.default_rng or function is np.random.seed
    return is_plain or isinstance(owner_of(function), GENERATORS)


def call_random(
    context: Context, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    generator = GLOBAL_GENERATORS[0] if function is np.random.seed else owner_of(function)
    given = [each for each in (*args, *kwargs.values()) if each is not None]
    if generator is None:
        return _made(context, function, args, kwargs, given)
    if function.__name__ == "seed":
        if context.undo_log.depth or holds_traced(given):
            raise Refusal("A generator cannot be seeded by data, or in a loop or a branch on data.")
        if given:
            context.generators[id(generator)] = generator, None
            function(*args, **kwargs)
        return None
    if (seed := _seed_of(context, generator)) is None:
        return _natively(context, generator, function.__name__, args, kwargs)
    return _on_the_server(context, seed, generator, function.__name__, args, kwargs)


def _made(
    context: Context, maker: Any, args: Sequence[Any], kwargs: Mapping[str, Any], seeds: list[Any]
) -> Any:
    """A new generator, which is as fresh as what it is made from."""
    first = seeds[0] if seeds else None
    if holds_traced(first):
        raise Refusal("A generator cannot be seeded by data. Seed it with an int, or not at all.")
    if isinstance(first, _SOURCES):
        seed = _seed_of(context, first)
    else:
        seed = None if seeds else _fresh(context, functools.partial(secrets.randbits, _BITS))
    made = native.run(context, maker, args, kwargs)
    context.generators[id(made)] = made, seed
    return made


def _seed_of(context: Context, generator: Any) -> Array | None:
    """None, if the function has seeded it."""
    if id(generator) not in context.generators and context.outside.has(generator):
        context.generators[id(generator)] = generator, _fresh(context, _seeding(generator))
    return context.generators.get(id(generator), (None, None))[1]  # type: ignore[no-any-return]


def _fresh(context: Context, source: Callable[[], int]) -> Array:
    return Array(context.trace, context.trace.fresh_input(_SEED, lambda: np.int64(source())))


def _seeding(generator: Any) -> Callable[[], int]:
    if isinstance(generator, random.Random):
        return lambda: generator.getrandbits(_BITS)
    if isinstance(generator, np.random.SeedSequence):
        return lambda: int(generator.generate_state(1, np.uint64)[0]) >> (64 - _BITS)
    source = generator if isinstance(generator, GENERATORS) else np.random.Generator(generator)
    return lambda: int.from_bytes(source.bytes(8)) >> (64 - _BITS)  # type: ignore[union-attr]


def _on_the_server(
    context: Context,
    seed: Array,
    generator: Any,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    source = next(kind for kind in GENERATORS if isinstance(generator, kind))

    def written(x: Any) -> Any:
        return context.promotion.traced(x) if isinstance(x, np.ndarray) else x

    def draw(*args: Any, **kwargs: Any) -> Any:
        return drawn(seed, source, name, args, kwargs)

    args = [written(x) if name == "shuffle" else x for x in args]
    return native.run(
        context, draw, args, {k: written(x) if k == "out" else x for k, x in kwargs.items()}
    )


def _natively(
    context: Context, generator: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    given, named = native.current_arguments(context, args, kwargs)
    is_in_loop = bool(context.undo_log.depth) and context.undo_log.is_old(generator)

    def draw(name: str, *args: Any, **kwargs: Any) -> Any:
        key = name, repr(args), repr(kwargs), *(x.tobytes() for x in args if type(x) is np.ndarray)
        call = functools.partial(_called, name, args, kwargs)
        return context.undo_log.made(seeded.drawn(context, seeded.Draw(generator, call, key))[0])

    is_array = bool(args) and isinstance(given[0], Array | np.ndarray) and given[0].ndim
    if name in _REARRANGING and is_array and not isinstance(generator, random.Random):
        return _rearranged(context, draw, name, args[0], given[1:], named)
    if holds_traced([given, named]):
        if name not in _SCALED or isinstance(generator, random.Random):
            raise Refusal(
                "A generator that the function seeds keeps NumPy's numbers, so only its normal, "
                "uniform and exponential take traced values. Seed it outside the function."
            )
        return _SCALED[name](draw, *given, **named)
    if is_in_loop and name != "shuffle" and "out" not in kwargs:
        return draw(name, *given, **named)
    seeded.require_at_hand(context, generator)
    return native.run_library(context, getattr(generator, name), args, kwargs)


def _called(name: str, args: Any, kwargs: Any, generator: Any) -> list[Any]:
    result = getattr(generator, name)(*args, **kwargs)
    if not isinstance(result, int | float | np.ndarray | np.number):
        raise Refusal(f"In a loop on the server, {name} must give numbers.")
    return [result]


def _rearranged(
    context: Context, draw: Any, name: str, x: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The generator does the same to the places along the axis, which takes the same numbers."""
    options = dict(kwargs)
    axis = options.pop("axis", 0) if name == "choice" or not args else args[0]
    count = int(native.current(context, x).shape[axis])
    places = draw(name, count, *args, **options) if name == "choice" else draw("permutation", count)
    taken = context.call(np.take, x, places, axis)
    return context.call(np.copyto, x, taken) if name == "shuffle" else taken


def _shape(size: Any, *parameters: Any) -> Any:
    return (np.broadcast_shapes(*map(np.shape, parameters)) or None) if size is None else size


def _normal(draw: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return loc + scale * draw("standard_normal", _shape(size, loc, scale))


def _uniform(draw: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return low + (high - low) * draw("random", _shape(size, low, high))


def _exponential(draw: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return scale * draw("standard_exponential", _shape(size, scale))


_SCALED: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "uniform": _uniform,
    "exponential": _exponential,
}
"""NumPy computes these from its standard numbers in just this way."""
