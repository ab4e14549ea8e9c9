"""The functions of Python's ints that take a loop."""

import functools
import math
from typing import Any

from opyard._array.number import converted
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue
from opyard._tracing.control_nodes import while_loop
from opyard._tracing.substitutes.table import Function, substitutes
from opyard._tracing.substitutes.values import (
    any_traced,
    as_integer,
    is_data,
    of_lengths,
    require,
    sample_of,
)

_LARGEST_ROOT = math.isqrt(2**63 - 1)


def _of_ints(original: Function) -> Function:
    """Decorates code that takes traced ints."""

    def declare(code: Function) -> Function:
        @substitutes(original, when=any_traced)
        def call(_: Function, *args: Any) -> Any:
            given = [as_integer(each) for each in args if each is not None]
            if not any(map(is_data, given)):
                return of_lengths(original, *given)
            return code(*(converted("trunc", each) for each in given))

        return code

    return declare


def _chosen(flag: Any, a: Any, b: Any) -> Any:
    return converted("trunc", xp.where(flag, a, b))


def _natural(*numbers: Any) -> None:
    for each in numbers:
        require(each >= 0, ValueError("The argument must be a non-negative integer."))


def _euclid(a: Any, b: Any) -> Any:
    return while_loop(lambda s: s[1] != 0, lambda s: (s[1], s[0] % s[1]), (abs(a), abs(b)))[0]


@_of_ints(math.gcd)
def _gcd(first: Any, *others: Any) -> Any:
    return functools.reduce(_euclid, others, abs(first))


@_of_ints(math.lcm)
def _lcm(first: Any, *others: Any) -> Any:
    def pair(a: Any, b: Any) -> Any:
        common = _euclid(a, b)
        return abs(a // (common + (common == 0)) * b)

    return functools.reduce(pair, others, abs(first))


@_of_ints(math.isqrt)
def _isqrt(n: Any) -> Any:
    """The root of the nearest float is at most one too large."""
    _natural(n)
    root = converted("trunc", xp.minimum(xp.sqrt(converted("float", n)), _LARGEST_ROOT))
    return root - (root * root > n)


@_of_ints(math.factorial)
@_of_ints(math.perm)
def _perm(n: Any, k: Any = None) -> Any:
    k = n if k is None else k
    _natural(n, k)
    start = (0, (k <= n) + 0)
    return while_loop(
        lambda s: (s[0] < k) & (k <= n), lambda s: (s[0] + 1, s[1] * (n - s[0])), start
    )[1]


@_of_ints(math.comb)
def _comb(n: Any, k: Any) -> Any:
    _natural(n, k)
    steps = _chosen(k < n - k, k, n - k)

    def step(state: Any) -> Any:
        """It divides first, so that only a result that is too large overflows."""
        at, found = state
        common = _euclid(found, at + 1)
        return at + 1, found // common * ((n - at) // ((at + 1) // common))

    return while_loop(lambda s: s[0] < steps, step, (0, (k <= n) + 0))[1]


@substitutes(pow, when=any_traced)
def _pow(original: Function, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    original(*map(sample_of, (base, exp, mod)))
    given = list(map(as_integer, (base, exp, mod)))
    if not any(map(is_data, given)):
        return of_lengths(pow, *given)
    base, exp, mod = (converted("trunc", each) for each in given)
    require(mod != 0, ValueError("pow() 3rd argument cannot be 0"))
    require(exp >= 0, InvalidValue("In a trace, pow() with a modulus takes no negative power."))

    def step(state: Any) -> Any:
        left, factor, found = state
        return left >> 1, factor * factor % mod, found * _chosen(left & 1, factor, 1) % mod

    return while_loop(lambda s: s[0] > 0, step, (exp, base % mod, 1 % mod))[2]
