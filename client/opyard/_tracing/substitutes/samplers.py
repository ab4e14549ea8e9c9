"""Array code that turns uniform and normal numbers into those of other distributions.

Parameters are float64 arrays that broadcast to the shape. The server gives each draw its stream.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, INT64
from opyard._tracing.control_nodes import while_loop
from opyard._tracing.substitutes.special import positive_log_gamma

_LEAST_MEAN_FOR_REJECTION = 10
"""Of a count. Below it, a search of the cumulative distribution is short."""
_UINT64 = np.dtype("uint64")


class Sampler:
    def __init__(self, seed: Any, shape: tuple[Any, ...] = ()) -> None:
        self.seed, self.shape = seed, shape

    def of(self, *shape: Any) -> "Sampler":
        return Sampler(self.seed, shape)

    def uniform(self, dtype: Any = FLOAT64) -> Any:
        """From 0 up to 1."""
        return xp.random_uniform(self.seed, self.shape, dtype)

    def inner(self) -> Any:
        """Uniform, and neither 0 nor 1."""
        return xp.maximum(self.uniform(), 2.0**-54)

    def normal(self) -> Any:
        return xp.random_normal(self.seed, self.shape)

    def exponential(self) -> Any:
        return -xp.log(self.inner())

    def order(self, axis: int = 0) -> Any:
        """A permutation of each line along the axis."""
        return xp.argsort(self.uniform(), axis=axis)

    def _accepted(self, attempt: Callable[[], tuple[Any, Any]], dtype: Any = FLOAT64) -> Any:
        """`attempt` gives values and which of them are rejected. A NaN must not be."""

        def step(state: Any) -> Any:
            (old, is_open), (new, is_rejected) = state, attempt()
            return xp.where(is_open, new, old), is_open & is_rejected

        start = xp.zeros(self.shape, dtype), xp.ones(self.shape, bool)
        return while_loop(lambda state: xp.any(state[1]), step, start)[0]

    def up_to(self, largest: Any) -> Any:
        """uint64s from 0 to `largest`, which is a Python int or an array of uint64."""
        if type(largest) is int and largest < 2**64 - 1:
            return xp.random_integers(self.seed, self.shape, 0, largest + 1, _UINT64)
        count = xp.astype(largest, _UINT64) + 1

        def attempt() -> tuple[Any, Any]:
            signed = xp.random_integers(self.seed, self.shape, -(2**63), 2**63)
            bits = xp.astype(signed, _UINT64)
            return xp.where(count == 0, bits, bits % count), bits < -count % count

        return self._accepted(attempt, _UINT64)

    def log_gamma(self, alpha: Any) -> Any:
        """The logarithms of gamma numbers, which for a small `alpha` would themselves underflow.
        By the method of Marsaglia and Tsang."""
        d = xp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

        def attempt() -> tuple[Any, Any]:
            root = 1 + (z := self.normal()) / xp.sqrt(9 * d)
            log_cube = 3 * xp.log(root)
            bound = z * z / 2 + d * (1 - root**3 + log_cube)
            return log_cube, (root <= 0) | (-self.exponential() >= bound)

        boost = xp.where(alpha < 1, -self.exponential() / alpha, 0.0)
        return self._accepted(attempt) + xp.log(d) + boost

    def gamma(self, alpha: Any) -> Any:
        return xp.exp(self.log_gamma(alpha))

    def poisson(self, mean: Any) -> Any:
        is_small = mean < _LEAST_MEAN_FOR_REJECTION
        small = xp.where(is_small, mean, 0.0)
        large = xp.maximum(mean, _LEAST_MEAN_FOR_REJECTION)
        b = 0.931 + 2.53 * xp.sqrt(large)
        hat = (-0.059 + 0.02483 * b, b, large + 0.43, 1.1239 + 1.1328 / (b - 3.4))
        rejecting = self._transformed_rejection(
            hat, lambda k: k * xp.log(large) - large - positive_log_gamma(k + 1), math.inf, is_small
        )
        searched = self._searched(xp.exp(-small), lambda k: small / k)
        return xp.astype(xp.where(is_small, searched, rejecting), INT64)

    def binomial(self, n: Any, p: Any) -> Any:
        rare = xp.minimum(p, 1 - p)
        odds, mode = rare / (1 - rare), xp.floor((n + 1) * rare)
        is_small = n * rare < _LEAST_MEAN_FOR_REJECTION
        b = 1.15 + 2.53 * (deviation := xp.sqrt(n * rare * (1 - rare)))
        hat = (-0.0873 + 0.0248 * b + 0.01 * rare, b, n * rare + 0.5, (2.83 + 5.1 / b) * deviation)

        def log_mass(k: Any) -> Any:
            return k * xp.log(odds) - positive_log_gamma(k + 1) - positive_log_gamma(n - k + 1)

        peak = log_mass(mode)
        rejecting = self._transformed_rejection(hat, lambda k: log_mass(k) - peak, n, is_small)
        at_zero = xp.where(is_small, xp.exp(n * xp.log1p(-rare)), 1.0)
        searched = xp.minimum(self._searched(at_zero, lambda k: odds * (n - k + 1) / k), n)
        count = xp.where(is_small, searched, rejecting)
        return xp.astype(xp.where(p > 0.5, n - count, count), INT64)

    def _searched(self, at_zero: Any, ratio: Callable[[Any], Any]) -> Any:
        """A count by inversion, given the mass at 0 and that at each `k` over the one before."""

        def goes_on(state: Any) -> Any:
            return (state[2] > state[1]) & (state[1] > 0)

        def step(state: Any) -> Any:
            k, mass, left = state
            new = (k + 1, mass * ratio(k + 1), left - mass)
            return tuple(xp.where(goes_on(state), *pair) for pair in zip(new, state, strict=True))

        start = (zeros := xp.zeros(self.shape), zeros + at_zero, self.uniform())
        return while_loop(lambda state: xp.any(goes_on(state)), step, start)[0]

    def _transformed_rejection(
        self, hat: tuple[Any, ...], log_mass: Callable[[Any], Any], largest: Any, is_unused: Any
    ) -> Any:
        """Hörmann's method for a count, whose hat function has these constants."""
        a, b, centre, height = hat

        def attempt() -> tuple[Any, Any]:
            margin = 0.5 - abs(u := self.inner() - 0.5)
            k = xp.floor((2 * a / margin + b) * u + centre)
            level = xp.log(self.inner() * height / (a / (margin * margin) + b))
            return k, ((k < 0) | (k > largest) | (level > log_mass(k))) & ~is_unused

        return self._accepted(attempt)

    def von_mises(self, kappa: Any) -> Any:
        """Angles around 0, by rejection from a wrapped Cauchy distribution."""
        kappa = xp.maximum(kappa, 1e-12)
        s = 0.5 / kappa + xp.sqrt(1 + 0.25 / (kappa * kappa))

        def attempt() -> tuple[Any, Any]:
            z = xp.cos(math.pi * self.uniform())
            cosine = xp.clip((1 + s * z) / (s + z), -1.0, 1.0)
            gap = kappa * (s - cosine)
            return xp.acos(cosine), xp.log(gap) + self.exponential() + 1 < gap

        angle = xp.where(kappa > 1e6, self.normal() / xp.sqrt(kappa), self._accepted(attempt))
        return xp.copysign(angle, self.uniform() - 0.5)

    def zipf(self, a: Any) -> Any:
        """By rejection from a Pareto distribution."""
        b = xp.exp2(excess := xp.minimum(a, 1000.0) - 1)

        def attempt() -> tuple[Any, Any]:
            k = xp.floor(xp.exp(self.exponential() / excess))
            growth = xp.expm1(excess * xp.log1p(1 / k))
            is_above = self.uniform() * k * growth / (b - 1) > (growth + 1) / b
            return k, is_above | (k >= 2.0**63)

        return xp.astype(self._accepted(attempt), INT64)
