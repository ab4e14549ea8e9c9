"""`pow`, which simple constant exponents make into cheaper ops."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType, kind_of
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.inspection import constant_of
from opyard_service.ir.rules import Fault, LoopRule, Map
from opyard_service.ops.common import (
    BUILTINS,
    in_wide_floats,
    on_wide_floats,
)
from opyard_service.ops.elementwise import binary_samples, elementwise
from opyard_service.registry.op import Call, Sample, sample

_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
_INTEGER_POWER = """
INLINE int64_t integer_power_general(uint64_t base, uint64_t exponent) {
  uint64_t power = 1;
  for (; exponent; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;
  return power;
}
INLINE uint64_t if_odd(uint64_t n, uint64_t factor) { return 1 + ((factor - 1) & -(n & 1)); }
INLINE int integer_power_is_hard(uint64_t base, uint64_t exponent) { return exponent >= 32; }
INLINE int64_t integer_power_quick(uint64_t base, uint64_t exponent) {
  const uint64_t second = base * base, fourth = second * second, eighth = fourth * fourth;
  const uint64_t low = if_odd(exponent, base) * if_odd(exponent >> 1, second);
  const uint64_t high = if_odd(exponent >> 2, fourth) * if_odd(exponent >> 3, eighth);
  return low * high * if_odd(exponent >> 4, eighth * eighth);
}
WITH_QUICK_PATH(int64_t, integer_power)
"""
# NumPy's power by a scalar, which for 0.5 is a square root. The two differ at -0 and -inf. A call
# under a condition would not vectorise, so those are mended around it.
_SCALAR_POWER = """
INLINE {real} scalar_power{f}({real} base, {real} exponent) {
  const int is_root = exponent == ({real})0.5;
  const {real} power = pow{f}(is_root & (base < 0) ? NAN : base, exponent);
  return copysign{f}(power, is_root ? base : power);
}
"""


def _power(xp: Any, x1: Any, x2: Any) -> Any:
    if x2.dtype.kind == "i" and x1.size and (x2 < 0).any():
        raise InvalidValue(_NEGATIVE_POWER)
    # NumPy takes a square root for a scalar exponent of 0.5, which differs at -0 and -inf. It may
    # also do so for a broadcast one, as its iterator happens to choose, and we never do.
    if x2.ndim == 0:
        return xp.sqrt(x1) if x2.dtype.kind == "f" and x2 == 0.5 else xp.power(x1, x2)
    return xp.power(x1, xp.broadcast_to(x2, xp.broadcast_shapes(x1.shape, x2.shape)).copy())


power = elementwise(
    "pow",
    "x1 to the power x2. A negative integer power of an integer is an error.",
    np.power,
    {"iu": "integer_power({0}, {1})", "f": "pow{f}({0}, {1})"},
    helpers={"iu": _INTEGER_POWER},
    reference=_power,
    costly=True,
    faults={"i": Fault("{1} < 0", InvalidValue, _NEGATIVE_POWER)},
)
_power_loop = power.loop_rule


@power.loop
def pow_loop(call: Call) -> LoopRule | None:
    if kind_of(call.out.dtype) == "f" and call[1].ndim == 0:
        return Map("scalar_power{f}({0}, {1})", costly=True, helpers=_SCALAR_POWER)
    return _power_loop and _power_loop(call)


BUILTINS.adaptation("pow", target="square", when="x2.value == 2", constants={"x2": None})


@BUILTINS.expander(
    power, when="x2.value in (3, 4) or dtype in floats and x2.value in (0.5, -0.5, -1)"
)
def pow_by_a_simple_constant(x1: Array, x2: Array) -> Any:
    exponent = constant_of(x2)

    @in_wide_floats
    def raised(x: Array) -> Any:
        if exponent in (3, 4):
            return x * x * x if exponent == 3 else xp.square(x * x)
        if exponent == -0.5:
            return xp.where(x == -np.inf, 0, 1 / xp.sqrt(x + 0.0))  # pow drops the sign of -0
        return xp.sqrt(x) if exponent == 0.5 else 1 / x

    return raised(x1)


@power.gradient
def pow_gradient(g: Array, out: Array, x1: Array, x2: Array) -> Any:
    exponent = constant_of(x2)

    @on_wide_floats
    def both(g: Array, out: Array, x1: Array, x2: Array) -> Any:
        if exponent in (0, 1):
            return g if exponent else None, None
        if exponent is not None:
            return g * (exponent * (x1 if exponent == 2 else x1 ** (exponent - 1))), None
        # 0 ** x2 and x1 ** 0 are flat, where the formulas would give 0 times an infinity.
        lowered = xp.where((x1 == 0) & (x2 == 0), 1, x2 - 1)
        base = xp.where((x1 == 0) & (x2 >= 0), 1, x1)
        return g * (x2 * x1**lowered), g * (out * xp.log(base))

    return both(g, out, x1, x2)


@power.samples
def pow_samples(dtype: DType) -> Iterator[Sample]:
    if kind_of(dtype) == "i":
        yield sample(Spec((5, 67), dtype), np.arange(67).astype(dtype))
    else:
        yield from binary_samples(dtype)
    for exponent in (2, 3, 4) if kind_of(dtype) != "f" else (2, 3, 4, 0.5, -0.5, -1, 1.5):
        yield sample(Spec((5, 67), dtype), exponent)
