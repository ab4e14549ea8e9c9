"""The namespace that reference kernels get on a GPU: CuPy, mended where it differs from NumPy."""

import functools
from typing import Any

import cupy
import numpy as np

from opyard._core.dtypes import FLOAT32, FLOAT64, DType, kind_of, name_of, widened
from opyard_service.codegen.cuda import PRELUDE
from opyard_service.codegen.scalars import headers
from opyard_service.devices.cuda import fft as fft
from opyard_service.devices.cuda import linalg as linalg
from opyard_service.devices.cuda import reductions

SUMMED_AT_ONCE = 2**19
"""Of a long sum in doubles. Threads share it, and each part costs several launches."""
SCANNED_AT_ONCE = 2**29

_HELPERS = f"""
#undef NAN
#undef INFINITY
namespace opyard {{
{PRELUDE}
FLOOR_DIVISION(float, f)
FLOOR_DIVISION(double, )
{headers("complex.h")}
}}
"""
# CuPy builds these from several real functions, whose errors in float32 add up.
_IN_DOUBLES = ["exp", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
_IN_DOUBLES += ["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"]


def __getattr__(name: str) -> Any:
    if name in _IN_DOUBLES:
        return _widening(name)
    return reductions.BY_NAME.get(name) or getattr(cupy, name)


@functools.cache
def _widening(name: str) -> Any:
    return _ufunc(name, "T x", c=f"T({name.replace('arc', 'a')}(complex<double>(x)))")


def _kernel(name: str, inputs: str, code: str, result: str = "T") -> Any:
    return cupy.ElementwiseKernel(
        inputs, f"{result} z", f"z = {code}", f"opyard_{name}", preamble=_HELPERS
    )


def _ufunc(name: str, inputs: str = "T x, T y", result: str = "T", **code: str) -> Any:
    """`code` is by dtype kind, such as `iu`. CuPy's function of that name serves the rest."""
    kernels = {kind: _kernel(name, inputs, code[key], result) for key in code for kind in key}

    def function(*arrays: Any, out: Any = None, **options: Any) -> Any:
        dtype = cupy.result_type(*arrays)
        if (kernel := kernels.get(kind_of(dtype))) is None:
            return getattr(cupy, name)(*arrays, out=out, **options)
        values = kernel(*(cupy.asarray(each, widened(dtype)) for each in arrays))
        return _delivered(values, out, dtype if result == "T" else values.dtype)

    return function


def _delivered(values: Any, out: Any, dtype: DType) -> Any:
    if out is None and values.dtype == dtype:
        return values
    out = cupy.empty(values.shape, dtype) if out is None else out
    copyto(out, values)
    return out


def _by_width(function: str) -> str:
    return f"sizeof(T) == 4 ? opyard::{function}f(x, y) : opyard::{function}(x, y)"


_SHIFTS_LESS_THAN_ALL = "(unsigned long long)y < 8 * sizeof(T)"
left_shift = _ufunc("left_shift", iu=f"{_SHIFTS_LESS_THAN_ALL} ? (unsigned long long)x << y : 0")
right_shift = _ufunc("right_shift", iu=f"{_SHIFTS_LESS_THAN_ALL} ? x >> y : x < 0 ? -1 : 0")
floor_divide = _ufunc(
    "floor_divide",
    i="y == -1 ? 0ull - x : _floor_divide(x, y)",
    f=_by_width("floor_divide"),
)
remainder = _ufunc(
    "remainder",
    i="y == 0 || y == -1 ? 0 : x % y + (x % y && (x < 0) != (y < 0)) * y",
    f=_by_width("floor_remainder"),
)
divide = _ufunc("divide", c="opyard::quotient(x, y)")
reciprocal = _ufunc("reciprocal", "T x", c="x == T(0) ? T(NAN, NAN) : opyard::quotient(T(1), x)")
power = _ufunc("power", c="opyard::complex_power(x, y)")
sign = _ufunc("sign", "T x", c="opyard::direction(x)")
maximum = _ufunc("maximum", c="isnan(x) || (!isnan(y) && x >= y) ? x : y")
minimum = _ufunc("minimum", c="isnan(x) || (!isnan(y) && x <= y) ? x : y")
_ORDERS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
less, less_equal, greater, greater_equal = (
    _ufunc(name, result="bool", c=f"x {symbol} y && !isnan(x) && !isnan(y)")
    for name, symbol in _ORDERS.items()
)
exp2 = _ufunc("exp2", "T x", f="exp2(x)", c="T(pow(2.0, complex<double>(x)))")
expm1 = _ufunc("expm1", "T x", c="T(opyard::complex_expm1(x))")
log = _ufunc("log", "T x", c="T(opyard::natural_log(x))")
log2 = _ufunc("log2", "T x", c="T(opyard::complex_log(x, 2))")
log10 = _ufunc("log10", "T x", c="T(opyard::complex_log(x, 10))")
log1p = _ufunc(
    "log1p", "T x", c="T(opyard::natural_log(complex<double>(1.0 + x.real(), x.imag())))"
)
erf = _ufunc("erf", "T x", f="erf(x)")
erfc = _ufunc("erfc", "T x", f="erfc(x)")

# A double lacks an integer's last 11 bits, so they are first folded into the bit above them.
_FOLDED = "fabs((double)x) < 9007199254740992.0 ? x : (x | ((x & 0x7ff) + 0x7ff)) & ~0x7ffll"
_float_to_odd = _kernel("float_to_odd", "T x", "opyard::to_odd_float(x)", "float32")
_integer_to_odd = _kernel("integer_to_odd", "T x", f"opyard::to_odd_float({_FOLDED})", "float32")


def copyto(dst: Any, src: Any, casting: str = "unsafe") -> None:
    """CuPy rounds twice on the way to bfloat16, by way of float32."""
    src = cupy.asarray(src)
    if name_of(dst.dtype) == "bfloat16" and src.itemsize >= 4 and src.dtype != FLOAT32:
        src = (_float_to_odd if src.dtype.kind == "f" else _integer_to_odd)(src)
    dst[...] = src != 0 if src.dtype.kind == "c" and dst.dtype.kind == "b" else src


_next_bits = _kernel(
    "next_bits",
    "float32 x, float32 y, int16 bits",
    "x != x || y != y ? 0x7fff : x == y ? bits"
    " : x == 0 ? (y < 0 ? -0x7fff : 1) : bits + ((x < y) == (x > 0) ? 1 : -1)",
    "int16",
)


def nextafter(x1: Any, x2: Any, out: Any) -> None:
    """CuPy steps wrongly between 16-bit floats."""
    if out.itemsize > 2:
        cupy.nextafter(x1, x2, out=out)
        return
    bits = x1.view(np.int16)
    zero = out.dtype.type(0)
    if np.signbit(np.nextafter(zero, -zero)):  # NumPy's float16 keeps the sign of x1, until 2.5
        bits = cupy.where(x1.astype(FLOAT32) == x2.astype(FLOAT32), x2.view(np.int16), bits)
    _next_bits(x1.astype(FLOAT32), x2.astype(FLOAT32), bits, out.view(np.int16))


def matmul(x1: Any, x2: Any, out: Any = None, casting: str = "unsafe") -> Any:
    """In doubles, since cuBLAS may add every term to one running sum."""
    dtype = cupy.result_type(x1, x2)
    wide = np.promote_types(dtype, FLOAT64) if kind_of(dtype) in "fc" else dtype
    product = cupy.matmul(x1.astype(wide, copy=False), x2.astype(wide, copy=False))
    return _delivered(product, out, dtype)


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "wrap") -> Any:
    """CuPy always wraps."""
    return cupy.take(a, indices, axis, out)


def put(a: Any, indices: Any, values: Any) -> None:
    """Writes to one place race, so each of them writes the value that comes last."""
    places = indices.ravel() % a.size
    order = cupy.argsort(places)
    last = order[cupy.searchsorted(places[order], places, "right") - 1]
    cupy.put(a, places, values.ravel()[last])


def _with_at(function: Any, name: str, code: str) -> Any:
    """Give a ufunc NumPy's `at`, for flat arrays. CuPy's is atomic, so its order is left to chance.

    Here one thread takes all the values for a place, in their order. `code` combines `x` and `y`.
    """
    kernel = cupy.ElementwiseKernel(
        "raw int64 places, raw T values",
        "raw T totals",
        f"""
        const long long place = places[i];
        if (i == 0 || places[i - 1] != place) {{
          T x = totals[place];
          for (ptrdiff_t at = i; at < _ind.size() && places[at] == place; at++) {{
            const T y = values[at];
            x = {code};
          }}
          totals[place] = x;
        }}""",
        f"opyard_{name}_at",
    )

    def at(totals: Any, places: Any, values: Any) -> None:
        order = cupy.argsort(places)
        kernel(places[order], values[order], totals, size=places.size)

    ufunc: Any = functools.partial(function)
    ufunc.at = at
    return ufunc


add = _with_at(cupy.add, "add", "x + y")
multiply = _with_at(cupy.multiply, "multiply", "x * y")
maximum = _with_at(maximum, "maximum", "x > y || x != x ? x : y")
minimum = _with_at(minimum, "minimum", "x < y || x != x ? x : y")


def _scan(scan: Any, x: Any, axis: int, dtype: Any = None) -> Any:
    """Given an axis, CuPy counts elements in 32 bits, so it gets a few rows at a time."""
    rows = cupy.moveaxis(x, axis, -1)
    if x.size <= SCANNED_AT_ONCE:
        return scan(x, axis=axis, dtype=dtype)
    flat, count = rows.reshape(-1, x.shape[axis]), SCANNED_AT_ONCE // x.shape[axis]
    if count:
        parts = [scan(flat[at : at + count], 1, dtype) for at in range(0, len(flat), count)]
    else:
        parts = [scan(row, dtype=dtype)[None] for row in flat]
    whole = cupy.concatenate(parts) if len(parts) > 1 else parts[0]
    return cupy.moveaxis(whole.reshape(rows.shape), -1, axis)


cumsum = functools.partial(_scan, cupy.cumsum)
cumprod = functools.partial(_scan, cupy.cumprod)


def _sortable(x: Any) -> Any:
    """A radix sort would put a NaN whose sign bit is set before everything."""
    return cupy.where(x != x, np.nan, x) if x.dtype.kind == "f" else x


def sort(x: Any, axis: int = -1, stable: bool = True) -> Any:
    return cupy.sort(_sortable(x), axis)


def argsort(x: Any, axis: int = -1, stable: bool = True) -> Any:
    """It is always stable. Adding zero makes -0 the same key as 0."""
    return cupy.argsort(_sortable(x + 0 if x.dtype.kind == "f" else x), axis)


def partition(x: Any, kth: int, axis: int = -1) -> Any:
    """CuPy's own loses its way at a NaN."""
    return sort(x, axis)
