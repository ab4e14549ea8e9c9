"""The methods of NumPy's and Python's generators, as draws on the server."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.number import converted, type_of
from opyard._array.symbol import as_variable, is_number, stacked, xp
from opyard._core.dtypes import INT64, as_dtype, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import fixed
from opyard._tracing.control_nodes import scan
from opyard._tracing.substitutes.distributions import (
    DISTRIBUTIONS,
    NOT_NEGATIVE,
    PROBABILITY,
    finished,
    parameter,
    shape_for,
    writable,
)
from opyard._tracing.substitutes.samplers import Sampler
from opyard._tracing.substitutes.table import Function
from opyard._tracing.substitutes.values import (
    as_integer,
    as_length,
    as_shape,
    holds_traced,
    new_array,
    require,
    sample_of,
)

_UINT64 = np.dtype("uint64")


def drawn(
    seed: Any, source: type, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """What the method `name` of a `source` gives, from a traced integer `seed`. `source` is
    `np.random.Generator`, `np.random.RandomState` or `random.Random`."""
    if (method := _METHODS[source].get(name)) is None:
        raise InvalidType(
            f"A traced function cannot call {source.__name__}.{name}. Call it outside, and pass "
            "its result in."
        )
    result = method(Sampler(seed), *args, **kwargs)
    is_array = isinstance(result, Array) and not is_number(result) and result.ndim
    return as_variable(result) if is_array else result


def _integers(
    draw: Sampler,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = INT64,
    endpoint: bool = False,
) -> Any:
    low, high = (0, low) if high is None else (low, high)
    is_pythons, dtype = dtype in (int, bool) and isinstance(dtype, type), as_dtype(np.dtype(dtype))
    if kind_of(dtype) not in "biu":
        raise InvalidType(f"Random integers cannot be {dtype}.")
    least, most = (0, 1) if kind_of(dtype) == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    shape = shape_for(size, low, high)
    low, high = map(_as_bound, (low, high))
    last = high - (not endpoint)
    require(low <= last, ValueError("low > high" if endpoint else "low >= high"))
    require((low >= least) & (last <= most), ValueError(f"A bound lies outside {dtype}."))
    first = low % 2**64 if type(low) is int else xp.astype(low, _UINT64)
    are_plain = type(low) is type(last) is int
    span = last - low if are_plain else xp.astype(last, _UINT64) - first
    result = xp.astype(draw.of(*shape).up_to(span) + first, dtype)
    return (
        result if size is None and not shape and not is_pythons else finished(result, size, shape)
    )


def _as_bound(given: Any) -> Any:
    if not holds_traced([given]) and not np.ndim(given):
        return int(given)
    array = new_array(given)
    return array if array.dtype == _UINT64 else xp.astype(array, INT64)


def _below(draw: Sampler, count: Any, shape: Sequence[Any]) -> Any:
    return _integers(draw, 0, count, tuple(shape))


def _is_count(x: Any) -> bool:
    return not isinstance(x, list | tuple | range) and not np.ndim(sample_of(x))


def _choice(
    draw: Sampler,
    a: Any,
    size: Any = None,
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    shuffle: bool = True,
) -> Any:
    population = None if _is_count(a) else _population(a)
    count = as_length(a) if population is None else population.shape[axis]
    shape = () if size is None else tuple(map(as_length, as_shape(size)))
    if p is not None:
        loose = np.dtype(getattr(p, "dtype", float)) != np.float64
        p = parameter("A probability", p, PROBABILITY)
        require(p.ndim == 1 and p.shape[0] == count, ValueError("a and p must have same size"))
        tolerance = math.sqrt(np.finfo(np.float32 if loose else np.float64).eps)
        require(abs(xp.sum(p) - 1) <= tolerance, ValueError("Probabilities do not sum to 1"))
    picks = (_with_replacement if replace else _without_replacement)(draw, count, shape, p)
    if population is None:
        return finished(picks, size, shape)
    return xp.take(population, picks, axis=axis)


def _population(given: Any) -> Any:
    if not holds_traced([given]) and np.asarray(given).dtype.kind not in "biufc":
        raise InvalidType("A traced function can pick only among numbers. Pick an index instead.")
    return stacked(given)


def _with_replacement(draw: Sampler, count: Any, shape: Sequence[Any], weights: Any) -> Any:
    if weights is None:
        return _below(draw, count, shape)
    totals = xp.cumulative_sum(weights)
    return xp.searchsorted(totals / totals[-1], draw.of(*shape).uniform(), side="right")


def _without_replacement(draw: Sampler, count: Any, shape: Sequence[Any], weights: Any) -> Any:
    """The first to arrive, if each comes at the rate of its weight."""
    wanted = math.prod(shape)
    enough = (count if weights is None else xp.sum(weights > 0)) >= wanted
    require(enough, ValueError("Cannot take a larger sample than the population"))
    times = draw.of(count).exponential() / (1.0 if weights is None else weights)
    return xp.reshape(xp.argsort(times)[:wanted], shape)


def _permutation(draw: Sampler, x: Any, axis: int = 0) -> Any:
    if _is_count(x):
        return draw.of(as_length(x)).order()
    x = _population(x)
    return xp.take(x, draw.of(x.shape[axis]).order(), axis=axis)


def _permuted(draw: Sampler, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
    x = _population(x)
    if axis is None:
        result = xp.reshape(_permutation(draw, xp.reshape(x, -1)), x.shape)
    else:
        result = xp.take_along_axis(x, draw.of(*x.shape).order(axis), axis=axis)
    if out is None:
        return result
    writable(out)[...] = result
    return out


def _shuffle(draw: Sampler, x: Any, axis: int = 0) -> None:
    if isinstance(x, list):
        x[:] = _items(x, draw.of(len(x)).order(), len(x))
    else:
        writable(x)[...] = _permutation(draw, x, axis)


def _multivariate_normal(
    draw: Sampler,
    mean: Any,
    cov: Any,
    size: Any = None,
    check_valid: str = "warn",
    tol: float = 1e-8,
    *,
    method: str = "svd",
) -> Any:
    mean, cov = parameter("mean", mean), parameter("cov", cov)
    if mean.ndim != 1 or cov.shape != mean.shape * 2:
        raise InvalidValue("mean must be a vector, and cov a square matrix of its length.")
    variances, axes = np.linalg.eigh(cov)
    if check_valid == "raise" or method == "cholesky":
        is_valid = xp.all(variances >= -tol) & xp.all(abs(cov - cov.T) <= tol * (1 + abs(cov)))
        require(is_valid, ValueError("covariance is not symmetric positive-semidefinite."))
    normal = draw.of(*shape_for(size), *mean.shape).normal()
    return mean + (normal * xp.sqrt(abs(variances))) @ axes.T


def _dirichlet(draw: Sampler, alpha: Any, size: Any = None) -> Any:
    alpha = parameter("alpha", alpha, NOT_NEGATIVE)
    return xp.softmax(draw.of(*shape_for(size), *alpha.shape).log_gamma(alpha), axis=-1)


def _multinomial(draw: Sampler, n: Any, pvals: Any, size: Any = None) -> Any:
    """Each outcome in turn takes its share of the trials that are left, and the last takes all."""
    n, p = (
        parameter("n", n, NOT_NEGATIVE),
        np.moveaxis(parameter("pvals", pvals, PROBABILITY), -1, 0),
    )
    shape = shape_for(size, n, p[0])
    before = xp.cumulative_sum(p, axis=0) - p
    require(before[-1] <= 1 + 1e-12, ValueError("sum(pvals[:-1]) > 1.0"))
    shares = xp.where(before < 1, xp.minimum(p / (1 - before), 1.0), 1.0)
    shares[-1] = 1.0

    def step(left: Any, share: Any) -> Any:
        count = draw.of(*shape).binomial(left, share)
        return left - count, count

    return np.moveaxis(scan(step, xp.zeros(shape) + xp.floor(n), shares)[1], 0, -1).copy()


def _items(population: Any, picks: Any, count: int) -> list[Any]:
    return [_item(population, picks[at]) for at in range(count)]


def _item(population: Any, at: Any) -> Any:
    """As `population[at]` in Python, for numbers of one type, or tuples of those."""
    if isinstance(population, range):
        return population.start + population.step * converted("item", at)
    if isinstance(population, Array | np.ndarray):
        return stacked(population)[at]
    if all(type(each) is tuple for each in population):
        return tuple(_item(column, at) for column in zip(*population, strict=True))
    are_pythons = all(map(is_number, population))
    if len({type_of(x) if are_pythons else type(sample_of(x)) for x in population}) > 1:
        raise InvalidType("A traced function can pick only among numbers of one type.")
    found = xp.take(_population(list(population)), at, axis=0)
    return converted("item", found) if are_pythons else found


def _length(population: Any) -> Any:
    return population.shape[0] if isinstance(population, Array) else len(population)


def _python_choice(draw: Sampler, seq: Any) -> Any:
    require(_length(seq) > 0, IndexError("Cannot choose from an empty sequence"))
    return _item(seq, _below(draw, _length(seq), ()))


def _choices(
    draw: Sampler, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1
) -> Any:
    if cum_weights is not None:
        weights = np.diff(parameter("cum_weights", cum_weights), prepend=0.0)
    if weights is not None:
        weights = parameter("weights", weights)
        require(weights.shape[0] == _length(population), ValueError("The weights do not match."))
        require(xp.sum(weights) > 0, ValueError("Total of weights must be greater than zero"))
    return _items(population, _with_replacement(draw, _length(population), (k,), weights), k)


def _sample(draw: Sampler, population: Any, k: int) -> Any:
    return _items(population, _without_replacement(draw, _length(population), (k,), None), fixed(k))


def _randrange(draw: Sampler, start: Any, stop: Any = None, step: Any = 1) -> Any:
    start, stop, step = map(as_integer, (0, start, step) if stop is None else (start, stop, step))
    require(step != 0, ValueError("zero step for randrange()"))
    return start + step * _integers(draw, 0, -((start - stop) // step), dtype=int)


def _triangular(draw: Sampler, low: Any = 0.0, high: Any = 1.0, mode: Any = None) -> Any:
    peak = 0.5 if mode is None else (mode - low) / (high - low)
    return low + (high - low) * DISTRIBUTIONS["triangular"](draw, 0.0, peak, 1.0)


def _one(name: str, draw: Sampler, *parameters: Any) -> Any:
    return DISTRIBUTIONS[name](draw, *parameters)


def _gauss(draw: Sampler, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + _one("standard_normal", draw) * sigma


_BOTH: dict[str, Function] = {
    **DISTRIBUTIONS,
    "choice": _choice,
    "permutation": _permutation,
    "shuffle": _shuffle,
    "multivariate_normal": _multivariate_normal,
    "dirichlet": _dirichlet,
    "multinomial": _multinomial,
}
_LEGACY: dict[str, Function] = {
    **dict.fromkeys(("random_sample", "ranf", "sample"), DISTRIBUTIONS["random"]),
    "rand": lambda draw, *shape: _one("random", draw, shape or None),
    "randn": lambda draw, *shape: _one("standard_normal", draw, shape or None),
    "randint": lambda draw, low, high=None, size=None, dtype=int: _integers(
        draw, low, high, size, dtype
    ),
}
_PYTHONS: dict[str, Function] = {
    "random": lambda draw: _one("random", draw),
    "uniform": lambda draw, a, b: a + (b - a) * _one("random", draw),
    "gauss": _gauss,
    "normalvariate": _gauss,
    "lognormvariate": lambda draw, mu, sigma: converted("float", xp.exp(_gauss(draw, mu, sigma))),
    "expovariate": lambda draw, lambd=1.0: _one("standard_exponential", draw) / lambd,
    "gammavariate": lambda draw, alpha, beta: _one("gamma", draw, alpha, beta),
    "betavariate": lambda draw, alpha, beta: _one("beta", draw, alpha, beta),
    "paretovariate": lambda draw, alpha: 1 + _one("pareto", draw, alpha),
    "weibullvariate": lambda draw, alpha, beta: alpha * _one("weibull", draw, beta),
    "vonmisesvariate": lambda draw, mu, kappa: _one("vonmises", draw, mu, kappa) % math.tau,
    "binomialvariate": lambda draw, n=1, p=0.5: _one("binomial", draw, n, p),
    "triangular": _triangular,
    "randint": lambda draw, a, b: _randrange(draw, a, b + 1),
    "randrange": _randrange,
    "getrandbits": lambda draw, k: _integers(draw, 1 << k, dtype=int),
    "choice": _python_choice,
    "choices": _choices,
    "sample": _sample,
    "shuffle": lambda draw, x: _shuffle(draw, x),
}
_METHODS: dict[type, dict[str, Function]] = {
    np.random.Generator: {**_BOTH, "integers": _integers, "permuted": _permuted},
    np.random.RandomState: _BOTH | _LEGACY,
    random.Random: _PYTHONS,
}
