"""Telling where a reference overflowed on the way to a result that is itself of a modest size."""

from collections.abc import Callable, Sequence

import numpy as np

from opyard._core.dtypes import NDArray, kind_of

_BOUNDS = [2.0**power for power in range(14, 3, -1)]
"""float32's `exp` overflows at an eighth of float64's argument, so some of these lie between."""


def overflowed(
    actual: Sequence[NDArray],
    exact: Sequence[NDArray],
    inputs: Sequence[NDArray | None],
    reference: Callable[[Sequence[NDArray | None]], Sequence[NDArray] | None],
) -> list[NDArray]:
    """For each output, the elements that even float64 cannot judge, as `log(1 + exp(1000))`.

    With the inputs clipped just so far that float64 gives a number there, that number is modest,
    and float32 still gives none. At a pole or outside a domain the two would agree, and where the
    result itself overflows it would be huge. An infinity stands for no less than that number.
    """
    unsettled = [np.isfinite(x) & ~np.isfinite(y) for x, y in zip(actual, exact, strict=True)]
    found = [np.zeros_like(each) for each in unsettled]
    for bound in _BOUNDS:
        if not any(each.any() for each in unsettled):
            break
        wide, narrow = (reference([_clipped(x, bound, d) for x in inputs]) for d in ("f8", "f4"))
        if wide is None or narrow is None:
            break
        for at in (at for at, each in enumerate(unsettled) if each.any()):
            is_modest = abs(wide[at]) <= np.finfo(np.float32).max
            is_beyond = np.isnan(exact[at]) | (actual[at].astype(wide[at].dtype) / wide[at] >= 0.99)
            found[at] = found[at] | (
                unsettled[at] & is_modest & is_beyond & ~np.isfinite(narrow[at])
            )
            unsettled[at] = unsettled[at] & ~np.isfinite(wide[at])
    return found


def _clipped(x: NDArray | None, bound: float, dtype: str) -> NDArray | None:
    if x is None or kind_of(x.dtype) != "f":
        return x
    return np.asarray(np.clip(x, -bound, bound)).astype(dtype)
