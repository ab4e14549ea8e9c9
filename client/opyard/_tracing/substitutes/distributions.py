"""The distributions of NumPy's generators that draw each element by itself."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opyard._array.number import converted
from opyard._array.symbol import Symbol, is_number, shape_of, xp
from opyard._core.dtypes import FLOAT32, FLOAT64, INT64
from opyard._core.errors import InvalidType
from opyard._core.spec import broadcast_shapes
from opyard._tracing.substitutes.samplers import Sampler
from opyard._tracing.substitutes.table import Function
from opyard._tracing.substitutes.values import as_shape, holds_traced, new_array, require

DISTRIBUTIONS: dict[str, Function] = {}
"""By name. Each takes a `Sampler`, and then the method's own arguments."""


class Domain(NamedTuple):
    """Of a parameter."""

    excludes: Callable[[Any], Any]
    complaint: str


NOT_NEGATIVE = Domain(lambda x: x < 0, "< 0")
POSITIVE = Domain(lambda x: x <= 0, "<= 0")
PROBABILITY = Domain(lambda x: ~((x >= 0) & (x <= 1)), "< 0, > 1 or is NaN")
_CHANCE = Domain(lambda x: ~((x > 0) & (x <= 1)), "<= 0, > 1 or is NaN")
_RATE = Domain(lambda x: ~((x >= 0) & (x < 9.2e18)), "< 0, is too large or is NaN")
_OVER_ONE = Domain(lambda x: ~(x > 1), "<= 1 or is NaN")


def parameter(name: str, given: Any, domain: Domain | None = None) -> Any:
    """As a traced float64 array. A plain one is checked now, and any other in each call."""
    if holds_traced([given]):
        checked = array = new_array(given, FLOAT64)
    else:
        checked = np.asarray(given, FLOAT64)
        array = xp.copy(checked if checked.ndim else float(checked))
    if domain:
        require(~domain.excludes(checked), ValueError(f"{name} {domain.complaint}"))
    return array


def shape_for(size: Any, *parameters: Any) -> tuple[Any, ...]:
    if size is not None:
        return as_shape(size)
    return broadcast_shapes(*(() if is_number(x) else _shape(x) for x in parameters))


def _shape(given: Any) -> Any:
    is_list = not isinstance(given, Symbol) and holds_traced([given])
    return shape_of(new_array(given) if is_list else given)


def finished(result: Any, size: Any, shape: tuple[Any, ...]) -> Any:
    """One draw is a Python number. The parameters of several must broadcast to their shape."""
    if size is None and not shape:
        return converted("item", result)
    return xp.copy(xp.broadcast_to(result, shape))


def _distribution(code: Function, name: str | None = None, **domains: Domain) -> None:
    """Its method takes the parameters of `code`, and then `size`."""
    own = list(inspect.signature(code).parameters.values())[1:]
    size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    signature = inspect.Signature([*own, size])

    def method(sampler: Sampler, /, *args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given = dict(bound.arguments)
        shape = shape_for(size := given.pop("size"), *given.values())
        arrays = (parameter(key, value, domains.get(key)) for key, value in given.items())
        return finished(code(sampler.of(*shape), *arrays), size, shape)

    DISTRIBUTIONS[name or code.__name__] = method


def _with_dtype(name: str, count: int) -> None:
    """`Generator` gives it a `dtype` and an `out`, after this many arguments."""
    plain = DISTRIBUTIONS[name]

    def method(sampler: Sampler, /, *args: Any, **kwargs: Any) -> Any:
        others = ["dtype", *["method"] * (name == "standard_exponential"), "out"]
        options = dict(zip(others, args[count:], strict=False))
        options |= {key: kwargs.pop(key) for key in others if key in kwargs}
        dtype, out = np.dtype(options.get("dtype", FLOAT64)), options.get("out")
        if dtype not in (FLOAT32, FLOAT64) or (out is not None and out.dtype != dtype):
            raise InvalidType(f"{name} draws float32 or float64, which `out` must have too.")
        if out is not None and len(args) < count and kwargs.get("size") is None:
            kwargs["size"] = out.shape
        result = plain(sampler, *args[:count], **kwargs)
        if dtype != FLOAT64 and not is_number(result):
            below_one = xp.floor(result * 2**24) / 2**24 if name == "random" else result
            result = xp.astype(below_one, dtype)
        if out is None:
            return result
        writable(out)[...] = result
        return out

    DISTRIBUTIONS[name] = method


def writable(array: Any) -> Any:
    if not isinstance(array, Symbol):
        raise InvalidType("Random numbers of a trace cannot be written to this. Assign the result.")
    return array


def uniform(draw: Sampler, low: Any = 0.0, high: Any = 1.0) -> Any:
    return low + (high - low) * draw.uniform()


def laplace(draw: Sampler, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    u = draw.inner()
    return loc + scale * xp.where(u < 0.5, xp.log(2 * u), -xp.log(2 - 2 * u))


def logistic(draw: Sampler, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * xp.log((u := draw.inner()) / (1 - u))


def triangular(draw: Sampler, left: Any, mode: Any, right: Any) -> Any:
    is_wrong = (left > mode) | (mode > right) | (left == right)
    require(~is_wrong, ValueError("left <= mode <= right and left < right must hold"))
    u, width = draw.uniform(), right - left
    rising = left + xp.sqrt(u * width * (mode - left))
    falling = right - xp.sqrt((1 - u) * width * (right - mode))
    return xp.where(u * width <= mode - left, rising, falling)


def beta(draw: Sampler, a: Any, b: Any) -> Any:
    return xp.sigmoid(draw.log_gamma(a) - draw.log_gamma(b))


def chisquare(draw: Sampler, df: Any) -> Any:
    return 2 * draw.gamma(df / 2)


def noncentral_chisquare(draw: Sampler, df: Any, nonc: Any) -> Any:
    return chisquare(draw, df + 2 * draw.poisson(nonc / 2))


def f(draw: Sampler, dfnum: Any, dfden: Any) -> Any:
    return chisquare(draw, dfnum) * dfden / (chisquare(draw, dfden) * dfnum)


def noncentral_f(draw: Sampler, dfnum: Any, dfden: Any, nonc: Any) -> Any:
    return noncentral_chisquare(draw, dfnum, nonc) * dfden / (chisquare(draw, dfden) * dfnum)


def wald(draw: Sampler, mean: Any, scale: Any) -> Any:
    y = mean * xp.square(draw.normal()) / (2 * scale)
    ratio = 1 + y + xp.sqrt(y * (y + 2))
    return xp.where(draw.uniform() * (1 + ratio) <= ratio, mean / ratio, mean * ratio)


def geometric(draw: Sampler, p: Any) -> Any:
    trials = xp.ceil(draw.exponential() / -xp.log1p(-p))
    return xp.astype(xp.clip(trials, 1.0, math.nextafter(2.0**63, 0)), INT64)


def vonmises(draw: Sampler, mu: Any, kappa: Any) -> Any:
    return (mu + draw.von_mises(kappa) + math.pi) % math.tau - math.pi


_scaled = functools.partial(_distribution, scale=NOT_NEGATIVE)
_distribution(lambda draw: draw.uniform(), "random")
_distribution(lambda draw: draw.normal(), "standard_normal")
_distribution(lambda draw: draw.exponential(), "standard_exponential")
_distribution(lambda draw: xp.tan(math.pi * (draw.inner() - 0.5)), "standard_cauchy")
_distribution(lambda draw, shape: draw.gamma(shape), "standard_gamma", shape=NOT_NEGATIVE)
_distribution(uniform)
_distribution(triangular)
_scaled(laplace)
_scaled(logistic)
_scaled(lambda draw, loc=0.0, scale=1.0: loc + scale * draw.normal(), "normal")
_scaled(lambda draw, loc=0.0, scale=1.0: loc - scale * xp.log(draw.exponential()), "gumbel")
_scaled(lambda draw, scale=1.0: scale * draw.exponential(), "exponential")
_scaled(lambda draw, scale=1.0: scale * xp.sqrt(2 * draw.exponential()), "rayleigh")
_scaled(lambda draw, shape, scale=1.0: scale * draw.gamma(shape), "gamma", shape=NOT_NEGATIVE)
_distribution(
    lambda draw, mean=0.0, sigma=1.0: xp.exp(mean + sigma * draw.normal()),
    "lognormal",
    sigma=NOT_NEGATIVE,
)
_distribution(lambda draw, a: xp.expm1(draw.exponential() / a), "pareto", a=POSITIVE)
_distribution(lambda draw, a: draw.uniform() ** (1 / a), "power", a=POSITIVE)
_distribution(
    lambda draw, a: xp.where(a == 0, 0.0, draw.exponential() ** (1 / a)), "weibull", a=NOT_NEGATIVE
)
_distribution(
    lambda draw, df: draw.normal() * xp.sqrt(df / chisquare(draw, df)), "standard_t", df=POSITIVE
)
_distribution(beta, a=POSITIVE, b=POSITIVE)
_distribution(chisquare, df=POSITIVE)
_distribution(noncentral_chisquare, df=POSITIVE, nonc=NOT_NEGATIVE)
_distribution(f, dfnum=POSITIVE, dfden=POSITIVE)
_distribution(noncentral_f, dfnum=POSITIVE, dfden=POSITIVE, nonc=NOT_NEGATIVE)
_distribution(wald, mean=POSITIVE, scale=POSITIVE)
_distribution(vonmises, kappa=NOT_NEGATIVE)
_distribution(geometric, p=_CHANCE)
_distribution(lambda draw, a: draw.zipf(a), "zipf", a=_OVER_ONE)
_distribution(lambda draw, lam=1.0: draw.poisson(lam), "poisson", lam=_RATE)
_distribution(lambda draw, n, p: draw.binomial(xp.floor(n), p), "binomial", n=_RATE, p=PROBABILITY)
_distribution(
    lambda draw, n, p: draw.poisson(draw.gamma(n) * (1 - p) / p),
    "negative_binomial",
    n=POSITIVE,
    p=_CHANCE,
)
for _name in ("random", "standard_normal", "standard_exponential", "standard_gamma"):
    _with_dtype(_name, 2 if _name == "standard_gamma" else 1)
