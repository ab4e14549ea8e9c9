"""The gamma function of float64 arrays, by Stirling's series and the reflection formula."""

import math
from typing import Any

import numpy as np

from opyard._array.symbol import xp

_SHIFT = 10
"""From here up, the series is exact to a float64."""
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_LARGEST_FACTORIAL = 170


def _shifted(x: Any) -> tuple[Any, Any, Any]:
    """A `z` for the series, the series there, and gamma(z) / gamma(x), for a positive `x`."""
    is_small = x < _SHIFT
    z = xp.where(is_small, x + _SHIFT, x)
    series: Any = 0.0
    for coefficient in reversed(_SERIES):
        series = series / (z * z) + coefficient
    ratio = math.prod((x + at for at in range(1, _SHIFT)), start=x)
    return z, series / z, xp.where(is_small, ratio, 1.0)


def _sin_pi(x: Any) -> Any:
    nearest = xp.round(x)
    return xp.sin(math.pi * (x - nearest)) * (1 - 2 * (nearest % 2))


def positive_log_gamma(x: Any) -> Any:
    z, series, ratio = _shifted(x)
    return (z - 0.5) * (xp.log(z) - 1) + (math.log(math.tau) - 1) / 2 + series - xp.log(ratio)


def log_gamma(x: Any) -> Any:
    """Of the magnitude."""
    found = positive_log_gamma(size := abs(x))
    reflected = math.log(math.pi) - xp.log(abs(_sin_pi(x))) - xp.log(size) - found
    found = xp.where((x == 1) | (x == 2), 0.0, xp.where(x < 0, reflected, found))
    return xp.where(xp.isinf(x), math.inf, found)


def gamma(x: Any) -> Any:
    z, series, ratio = _shifted(size := xp.minimum(abs(x), 200.0))
    half = z ** (z / 2 - 0.25)  # its square would overflow early
    rest = half * xp.exp(-z) * xp.exp(series) * math.sqrt(math.tau) / ratio
    found = xp.where(x < 0, math.pi / _sin_pi(x) / (rest * size) / half, rest * half)
    is_listed = (x == xp.floor(x)) & (x >= 1) & (x <= _LARGEST_FACTORIAL + 1)
    table = np.array([float(math.factorial(n)) for n in range(_LARGEST_FACTORIAL + 1)])
    listed = xp.take(table, xp.astype(xp.where(is_listed, x - 1, 0.0), int), axis=0)
    return xp.where(is_listed, listed, found)
