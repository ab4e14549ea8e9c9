"""Op types that work on each element by itself."""

import functools
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, INT64, DType, kind_of, widened
from opyard._core.errors import InvalidType
from opyard_service.onnx.table.common import Header, adapts
from opyard_service.ops.common import cast, in_wide_floats

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log1p "
    "Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
_UNARY = {name: name.lower() for name in _SAME_NAME.split()} | {
    "Neg": "negative",
    "Not": "logical_not",
    "BitwiseNot": "bitwise_invert",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _rename(op_type: str, op: str) -> None:
    def unary(x: Array) -> Any:
        result = xp[op](x)
        return result if op == "isnan" else cast(result, x.dtype)

    def binary(a: Array, b: Array) -> Any:
        return xp[op](a, b)

    def variadic(inputs: list[Array]) -> Any:
        return functools.reduce(xp[op], inputs)

    adapts(op_type, to=op)(
        unary if op_type in _UNARY else binary if op_type in _BINARY else variadic
    )


for _names in (_UNARY | _BINARY | _VARIADIC).items():
    _rename(*_names)


@adapts("Identity")
def identity(x: Array) -> Any:
    return x


@adapts("Cast", to="astype")
def cast_to(x: Array, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Any:
    """The other attributes are for 8-bit floats."""
    return cast(x, to)


@adapts("CastLike", to="astype")
def cast_like(x: Array, like: Header, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, like.dtype)


@adapts("BitCast")
def bit_cast(x: Array, *, to: DType) -> Any:
    if x.dtype.itemsize != to.itemsize:
        raise InvalidType(f"{x.dtype} and {to} differ in width.")
    return xp.bitcast(x, to)


@adapts("Where", to="where")
def where(condition: Array, x: Array, y: Array) -> Any:
    return xp.where(condition, x, y)


@adapts("Mean")
def mean(inputs: list[Array]) -> Any:
    dtype = inputs[0].dtype
    total = functools.reduce(xp.add, [cast(each, widened(dtype)) for each in inputs])
    return cast(total / len(inputs), dtype)


def truncated_quotient(a: Any, b: Any) -> Any:
    quotient = a // b
    return quotient + cast((a % b != 0) & ((a < 0) != (b < 0)), quotient.dtype)


@adapts("Div", to="divide")
def div(a: Array, b: Array) -> Any:
    return truncated_quotient(a, b) if kind_of(a.dtype) in "iu" else a / b


@adapts("Mod", to="remainder")
def mod(a: Array, b: Array, *, fmod: int = 0) -> Any:
    """With `fmod`, the result has the sign of `a`."""
    if not fmod:
        return a % b
    if kind_of(a.dtype) in "iu":
        return xp.where(b == 0, 0, a - truncated_quotient(a, b) * b)
    return xp.copysign(abs(a) % abs(b), a)


@adapts("Pow", to="pow")
def power(x: Array, y: Array) -> Any:
    if kind_of(x.dtype) == "f":
        dtype = FLOAT64 if y.dtype == FLOAT64 else widened(x.dtype)
        return cast(cast(x, dtype) ** cast(y, dtype), x.dtype)
    if kind_of(y.dtype) == "f":
        return cast(cast(x, FLOAT64) ** cast(y, FLOAT64), x.dtype)
    # A negative power of an integer is a fraction, cut to 0, unless that is 1 or -1.
    base, exponent = cast(x, INT64), cast(y, INT64)
    return cast(xp.where((exponent < 0) & (abs(base) != 1), 0, base ** abs(exponent)), x.dtype)


@adapts("BitShift", when="direction in ('LEFT', 'RIGHT')")
def bit_shift(x: Array, y: Array, *, direction: str) -> Any:
    return x << y if direction == "LEFT" else x >> y


@adapts("IsInf", to="isinf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return xp.isinf(x) & xp.where(x < 0, bool(detect_negative), bool(detect_positive))


@adapts("Clip", to="clip")
def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Any:
    """Where `min` is above `max`, all is `max`."""
    for bound, op in ((min, xp.maximum), (max, xp.minimum)):
        if bound is not None:
            x = op(x, bound.reshape(()) if bound.ndim else bound)
    return x


@adapts("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Any:
    return xp.where(x < 0, x * alpha, x)


@adapts("PRelu")
def prelu(x: Array, slope: Array) -> Any:
    return xp.where(x < 0, x * slope, x)


@adapts("Softplus", to="logaddexp")
def softplus(x: Array) -> Any:
    """The standard's body overflows from 89 on."""
    return xp.logaddexp(x, 0)


@in_wide_floats
def _exponential_below_zero(x: Array, alpha: float, width: float = 1, scale: float = 1) -> Any:
    """An overflow in the branch that is not taken would make the gradient NaN."""
    return scale * xp.where(x < 0, alpha * xp.expm1(xp.minimum(x, 0) / width), x)


@adapts("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Any:
    return _exponential_below_zero(x, alpha)


@adapts("Selu")
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return _exponential_below_zero(x, alpha, scale=gamma)


@adapts("Gelu", to="gelu", when="approximate in ('none', 'tanh')")
def gelu(x: Array, *, approximate: str = "none") -> Any:
    return xp.gelu(x, approximate=approximate)
