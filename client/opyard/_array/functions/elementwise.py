"""NumPy's functions of single elements that are not ufuncs."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements
from opyard._array.namespace import dtypes, elementwise
from opyard._array.operands import (
    as_arrays,
    as_operand,
    cast,
    decides_dtype,
    inexact_dtype,
    is_empty,
)
from opyard._array.symbol import (
    as_array,
    as_variable,
    copied_from,
    is_number,
    is_scalar,
    shape_of,
    xp,
)
from opyard._array.writes import write
from opyard._core.dtypes import FLOAT64, kind_of
from opyard._core.errors import InvalidType, InvalidValue

_BESSEL_POINTS, _BESSEL_DECAY = 24, 40


@implements(np.where)
def _where(condition: Any, /, *choices: Any) -> Any:
    return as_variable(xp.where(condition, *choices)) if choices else xp.nonzero(condition)


@implements(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    where: Any = True,
) -> Any:
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    if dtype is not None:
        a, *bounds = (  # type: ignore[assignment]
            x if x is None else np.positive(x, dtype=dtype, casting=casting) for x in (a, *bounds)
        )
    return xp.clip(a, *elementwise.effective_bounds(a, *bounds))


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if decimals == 0 or (decimals > 0 and kind_of(a.dtype) in "iu"):
        return xp.round(a)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return xp.round(a * scale) / scale
    return xp.astype(xp.round(a / scale) * scale, a.dtype)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = (b if isinstance(b, int | float | complex) else as_array(b)) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return xp.all(_isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if np.shape(a1) != np.shape(a2):
        return False
    same = xp.equal(a1, a2)
    return xp.all(same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    def finite(part: Any) -> Any:
        largest = dtypes.finfo(part).max
        result = xp.where(xp.isnan(part), nan, part)
        result = xp.where(part == math.inf, largest if posinf is None else posinf, result)
        result = xp.where(part == -math.inf, -largest if neginf is None else neginf, result)
        return cast(result, part.dtype)

    if kind_of(x.dtype) not in "fc":
        return xp.copy(x) if copy else x
    result = finite(x) if kind_of(x.dtype) == "f" else finite(x.real) + 1j * finite(x.imag)
    if copy or is_scalar(x):
        return result
    write(x, result)
    return x


@implements(np.array_equiv)
def _array_equiv(a1: Any, a2: Any) -> Any:
    pairs = zip(shape_of(a1)[::-1], shape_of(a2)[::-1], strict=False)
    return all(1 in pair or pair[0] == pair[1] for pair in pairs) and xp.all(xp.equal(a1, a2))


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if not 0 < len(condlist) == len(choicelist):
        raise InvalidValue("select takes one condition or more, and a choice for each.")
    conditions = list(map(as_operand, condlist))
    if any(each.dtype != bool for each in conditions):
        raise InvalidType("The conditions of select are of bools.")
    choices = [x if is_number(x) else as_operand(x) for x in (*choicelist, default)]
    result = cast(as_array(choices[-1]), dtypes.result_type(*choices))
    for condition, choice in zip(conditions[::-1], choices[-2::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


@implements(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x, conditions = as_arrays(x, condlist)
    conditions = cast(conditions if conditions.ndim > x.ndim else conditions[None], bool)
    masks, y = list(np.unstack(conditions)), np.zeros_like(x)
    if len(funclist) == len(masks) + 1:
        masks.append(~conditions.any(axis=0))
    if len(funclist) != len(masks):
        raise InvalidValue(f"With {len(masks)} conditions, give as many functions, or one more.")
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            y[mask] = piece
        elif not is_empty((chosen := x[mask]).size):
            y[mask] = piece(chosen, *args, **kw)
    return y


@implements(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    angle = xp.atan2(z.imag, z.real) if kind_of(z.dtype) == "c" else xp.atan2(0, z)
    return angle * (180 / math.pi) if deg else angle


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    is_zero = (x := math.pi * x) == 0
    safe = xp.where(is_zero, 1, x)
    return xp.where(is_zero, 1, xp.sin(safe) / safe)


@implements(np.i0)
def _i0(x: Any) -> Any:
    """The mean of exp(x cos t) from 0 to pi. The midpoint rule is exact to rounding with few
    points, if they stop where the integrand has fallen below that."""
    if kind_of(x.dtype) == "c":
        raise InvalidType("i0 takes real numbers.")
    size = abs(cast(x, FLOAT64))
    end = xp.asin(xp.sqrt(xp.minimum(_BESSEL_DECAY / 2 / size, 1)))  # half of the last t
    sines = xp.sin(end[..., None] * ((np.arange(_BESSEL_POINTS) + 0.5) / _BESSEL_POINTS))
    mean = xp.mean(xp.exp(-2 * size[..., None] * sines * sines), axis=-1) * end * (2 / math.pi)
    return cast(xp.exp(size) * mean, inexact_dtype(x.dtype))


@implements(np.real_if_close)
def _real_if_close(a: Any, tol: float = 100) -> Any:
    if kind_of(a.dtype) != "c":
        return a
    is_far = ~(abs(a.imag) < (tol * dtypes.finfo(a).eps if tol > 1 else tol))
    return a if decides_dtype(is_far, "real_if_close", "Take .real.") else a.real


def _is_infinity(sign: int, x: Any) -> Any:
    if kind_of(x.dtype) == "c":
        raise InvalidType("A complex infinity has no sign.")
    return x == sign * math.inf


def _continued(x: Any, is_outside: Any) -> Any:
    """For `np.emath`: complex, if any element is outside the domain of the real function."""
    if kind_of((x := as_operand(x)).dtype) == "c":
        return x
    if not decides_dtype(is_outside(x), "an emath function", "Cast to a complex dtype first."):
        return x
    return cast(x, np.complex64 if x.dtype.char in "fbBhH" else np.complex128)


def _of_any_sign(x: Any) -> Any:
    return _continued(x, lambda x: x < 0)


@implements(np.emath.power)
def _power(x: Any, p: Any) -> Any:
    is_integer = kind_of((p := as_operand(p)).dtype) == "i"
    if is_integer and decides_dtype(p < 0, "emath.power", "Give it a float exponent."):
        p = p * 1.0
    return np.power(_of_any_sign(x), p)


def _of_signed(ufunc: np.ufunc, x: Any) -> Any:
    return ufunc(_of_any_sign(x))


def _of_large(ufunc: np.ufunc, x: Any) -> Any:
    return ufunc(_continued(x, lambda x: abs(x) > 1))


for _shared, _names in ((_of_signed, "sqrt log log2 log10"), (_of_large, "arccos arcsin arctanh")):
    for _name in _names.split():
        FUNCTIONS[getattr(np.emath, _name)] = functools.partial(_shared, getattr(np, _name))


@functools.wraps(dtypes.astype)
def _astype(x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return copied_from(x, dtypes.astype(x, *args, **kwargs))


FUNCTIONS.update(
    {
        np.astype: _astype,
        np.real: lambda val: elementwise.real(val),
        np.imag: lambda val: elementwise.imag(val),
        np.iscomplex: lambda x: xp.imag(x) != 0,
        np.isreal: lambda x: xp.imag(x) == 0,
        np.isposinf: functools.partial(_is_infinity, 1),
        np.isneginf: functools.partial(_is_infinity, -1),
        np.fix: lambda x: xp.trunc(x),
        np.emath.logn: lambda n, x: np.log(_of_any_sign(x)) / np.log(_of_any_sign(n)),
    }
)
