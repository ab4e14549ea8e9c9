"""Builtins, `math` and NumPy's makers of arrays take traced values as they take plain ones."""

import cmath
import math
import numbers
import operator
from collections.abc import Sized

import numpy as np
import pytest

X = np.array([1.5, -2.25, 3.0, 0.5], np.float32)
K = np.array([3, -2, 7, 12], np.int32)
M = np.arange(6.0).reshape(2, 3)
TABLE = np.arange(8.0) * 2


def assert_close(found, wanted, note=""):
    assert type(found) is type(wanted), note
    if isinstance(wanted, tuple | list):
        assert len(found) == len(wanted)
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, note)
    elif np.asarray(wanted).dtype.kind in "fc":
        rtol = 40 * np.finfo(np.asarray(wanted).dtype).eps
        np.testing.assert_allclose(found, wanted, rtol, 1e-15, err_msg=note, strict=True)
    else:
        np.testing.assert_array_equal(found, wanted, note, strict=True)


def outcome(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, ValueError, TypeError, IndexError) as error:
        return error


def check(yard, function, *calls):
    jitted = yard.jit(function)
    for args in calls:
        wanted, found = outcome(function, *args), outcome(jitted, *args)
        if isinstance(wanted, Exception):
            assert isinstance(found, type(wanted)), (args, found, wanted)
        elif isinstance(found, Exception):
            raise found
        else:
            assert_close(found, wanted, str(args))


CALLS = [
    lambda x, k, t: (float(x[0]), int(x[1]), bool(x[2]), complex(k[0]), int(t > 0)),
    lambda x, k, t: (complex(x[0], t), complex(t, math.inf * t), complex(1j * t, 2j)),
    lambda x, k, t: (round(x[0]), round(x[1], 1), round(t), round(t, 1), abs(-t)),
    lambda x, k, t: (divmod(t, 2), divmod(k[1], 3), pow(t, 2), operator.index(k[0])),
    lambda x, k, t: (x[0].item(), k.item(2), k.reshape(2, 2).tolist(), len(x)),
    lambda x, k, t: (bool(x[:1]), operator.not_(t), math.floor(x[1]), math.ceil(t)),
    lambda x, k, t: int(t * math.nan),
    lambda x, k, t: int(t * math.inf),
    lambda x, k, t: float(x),
    lambda x, k, t: bool(x),
    lambda x, k, t: len(t),
    lambda x, k, t: float(t * 1j),
    lambda x, k, t: operator.index(t),
    lambda x, k, t: x.item(),
    lambda x, k, t: (np.float32(t), np.int8(t), np.float64(k), np.uint8(k[1])),
    lambda x, k, t: np.int8(t * 100),
    lambda x, k, t: (np.array([x[1], -x[0]]), np.array([x[0], 1.0]), np.array(t)),
    lambda x, k, t: (np.array([[k[0], 1], [2, t]], np.int16), np.asarray([x, [1, 2, 3, t]])),
    lambda x, k, t: (np.array(x, ndmin=3), np.ascontiguousarray(t), np.asarray(x[0])),
    lambda x, k, t: np.array([x, [t]]),
    lambda x, k, t: np.array([t, 300], np.int8),
    lambda x, k, t: np.asarray(x, float, copy=False),
    lambda x, k, t: np.asarray_chkfinite(x * math.inf),
    lambda x, k, t: (np.zeros(k[0]), np.ones((2, k[0]), int), np.zeros(k[::2], order="F")),
    lambda x, k, t: (np.full(3, t), np.full((k[0], 4), x), np.full(k[0], 2, np.int8)),
    lambda x, k, t: np.ndarray((k[0], 2), np.float32).size + 0,
    lambda x, k, t: np.zeros(k[1]),
    lambda x, k, t: np.zeros(t),
    lambda x, k, t: (np.eye(k[0]), np.eye(3, 4, k[1], int), np.identity(k[0], bool)),
    lambda x, k, t: (np.tri(k[0], 4, 1), np.diag_indices(k[0]), np.indices((k[0], 2))),
    lambda x, k, t: np.eye(k[1]),
    lambda x, k, t: (np.arange(k[0]), np.arange(k[2], k[1], -2), np.arange(0, t, 0.3)),
    lambda x, k, t: (np.arange(x[0], 5), np.arange(t, 0), np.arange(t, 9, dtype=int)),
    lambda x, k, t: np.arange(0, 5, int(k[0]) - 3),
    lambda x, k, t: (np.linspace(0, t, 4), np.linspace(0, 1, k[0], endpoint=False)),
    lambda x, k, t: (np.logspace(0, t, k[0]), np.geomspace(1, t, 3)),
    lambda x, k, t: (np.fft.fftfreq(k[2], t), np.fft.rfftfreq(8, t), np.hanning(k[2])),
    lambda x, k, t: [each(k[0] - 2) for each in (np.hamming, np.blackman, np.bartlett)],
    lambda x, k, t: [each(k[2]) for each in (np.hamming, np.blackman, np.bartlett)],
    lambda x, k, t: (np.fromiter((t * n for n in range(3)), float), np.fromiter(k, float, 2)),
    lambda x, k, t: np.fromfunction(lambda i, j: i * t + j, (k[0], 2)),
    lambda x, k, t: (np.mgrid[: k[0], 1:3], np.ogrid[0:t:3j, : k[0]]),
    lambda x, k, t: (np.mgrid[0:t:0.5], np.mgrid[-1 : 1 : k[0] * 1j]),
    lambda x, k, t: (np.r_[0, x, t], np.r_[: k[0], [t, 1], 0:1:3j]),
    lambda x, k, t: (np.c_[x, k], np.r_["0,2", x, x], np.r_["1,2,0", x, x]),
    lambda x, k, t: (np.sum([x[0], t]), np.dot([t, x[1]], x[:2]), x[:2] * [t, x[0]]),
    lambda x, k, t: (np.dot(M.T, [t, 1]), np.sqrt([t, 4]), np.add.reduce([t, t])),
    lambda x, k, t: (np.stack([[t, 1], x[:2]]), np.concatenate([[t], [1.0, 2.0]])),
    lambda x, k, t: (np.linalg.norm([t, x[0]]), np.where([t > 0, False], [t, 1], 0)),
    lambda x, k, t: (np.take(TABLE, k[:3]), TABLE.take(k[0]), M.dot(x[:3])),
    lambda x, k, t: (np.full_like(M, t), x[[k[0], k[1]]], np.reshape(x, (k[0] - 1, 2))),
    lambda x, k, t: (np.repeat([1, 2], k[0]), np.interp(t, [0, x[2]], [1, x[1]])),
]


@pytest.mark.parametrize("function", CALLS, ids=lambda each: each.__code__.co_firstlineno)
def test_a_call_gives_what_it_gives_on_plain_values(unfused, function):
    check(unfused, function, (X, K, 2.75))


EDGES = (
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    2.5,
    -7.0,
    30.25,
    -170.5,
    800.0,
    math.inf,
    -math.inf,
    math.nan,
)
OF_ONE = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc fabs degrees radians ulp gamma lgamma modf frexp
    isnan isinf isfinite"""
OF_TWO = "atan2 copysign nextafter pow fmod remainder hypot log isclose"
OF_COMPLEXES = """sqrt exp log log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    phase polar isnan isinf isfinite"""


@pytest.mark.parametrize("name", OF_ONE.split())
def test_math_of_one_number(unfused, name):
    check(unfused, lambda t: getattr(math, name)(t), *zip(EDGES))


@pytest.mark.parametrize("name", OF_TWO.split())
def test_math_of_two_numbers(unfused, name):
    pairs = [(a, b) for a in EDGES[::2] for b in EDGES[::3]] + [(3.0, 2.0), (5.0, 2.0), (-2.0, 0.5)]
    check(unfused, lambda a, b: getattr(math, name)(a, b), *pairs)


@pytest.mark.parametrize("name", OF_COMPLEXES.split())
def test_cmath(unfused, name):
    check(unfused, lambda z: getattr(cmath, name)(z), *zip((0j, 1j, 1 + 0j, -2 + 0.5j, 900 + 800j)))


@pytest.mark.parametrize("function", [math.gcd, math.lcm, math.comb, math.perm])
def test_math_of_ints(unfused, function):
    pairs = np.array([[12, 18], [0, 0], [7, 0], [-4, 6], [12, 5], [66, 33]])
    pairs = pairs[:-1] if function is math.perm else pairs
    check(unfused, lambda k: function(k[0], k[1]), *zip(pairs))


def test_roots_factorials_and_modular_powers(unfused):
    check(unfused, lambda n: math.isqrt(n), *zip(np.array([0, 15, 16, -1, 2**63 - 1, 2**60 - 1])))
    check(unfused, lambda n: math.factorial(n), *zip(np.array([0, 20, -1])))
    check(unfused, lambda n: pow(7, int(n), 1009), *zip(np.array([0, 5, 10**15])))
    check(unfused, lambda t: (math.ldexp(t, 3), cmath.rect(t, 0.5)), (1.5,), (1e308,))


def test_sums_and_distances(unfused):
    rows = ([0.1] * 5, [1e100, 1, 1e-100, -1e100, -1], [math.inf, 1, 2, 3, -math.inf])
    check(unfused, lambda x: math.fsum(x), *zip(np.array(rows)))
    check(unfused, lambda t: math.fsum(t * n for n in (1, 1e20, -1e20)), (0.1,))
    check(unfused, lambda x, t: math.dist(x, (t, 1, 2, 3)), (X, 1e200), (X, 0.0))


def test_types_are_those_of_plain_values(unfused):
    asked = (np.ndarray, np.floating, np.generic, float, int, bool, numbers.Real, list | int, Sized)

    def function(x, k, t):
        values = (x, x[0], k.sum(), t, t > 0, int(t), np.asarray(t), x.shape[0])
        answers = [ask(each) for each in values for ask in (type, np.isscalar, np.iterable)]
        answers += [hasattr(each, "shape") for each in values]
        return repr(answers + [isinstance(each, kind) for each in values for kind in asked])

    jitted = unfused.jit(function)
    for x in (X, X[:3], X[:2]):
        assert jitted(x, K, 2.0) == function(x, K, 2.0)


def test_asarray_copies_only_when_numpy_does(unfused):
    def function(x):
        y = x.copy()
        for at, maker in enumerate((np.asarray, np.array, np.ascontiguousarray, np.float64)):
            maker(y)[0, at % 3] += 10**at
        np.asfortranarray(y)[1, 0] = np.ascontiguousarray(y.T)[1, 1] = -1
        np.asfortranarray(y.T)[2, 1] = -2
        y[1, :2] = [y[0, 0], 4]
        return y

    check(unfused, function, (M,))


def test_a_symbolic_length_is_not_fixed(unfused):
    def function(x):
        n = len(x)
        half = math.ceil(n / 2)
        arrays = np.zeros(n), np.arange(0, n, 1.5), np.eye(half), np.array([n, 1 / n])
        grids = np.linspace(0, 1, n), np.fft.fftfreq(n), np.mgrid[:n, :2]
        numbers = math.sqrt(n), np.sqrt(n), float(n), round(n / 3), math.gcd(n, 6)
        return arrays, grids, numbers, x[: int(0.8 * n)] * math.log(n)

    check(unfused, function, *((np.arange(float(n)),) for n in (5, 6, 9)))
    jitted = unfused.jit(function)
    for n in (5, 6):
        jitted(np.ones(n))
    for n in (7, 11, 12):
        before = unfused.traffic.round_trips
        assert_close(jitted(np.ones(n)), function(np.ones(n)))
        assert unfused.traffic.round_trips == before + 1


def test_a_resident_array_is_read_in_each_call(unfused):
    n = unfused.put(np.array(3))
    jitted = unfused.jit(lambda: np.ones(n) * float(n) + math.sqrt(n))
    for value in (3, 4):
        n[...] = value
        assert_close(jitted(), np.ones(value) * value + math.sqrt(value))


def test_plain_arguments_get_the_original(unfused):
    def function():
        found = np.zeros(3), np.sum([1, 2]), float("1.5"), math.fsum(iter([1, 2]))
        return repr([*found, len([unfused.xp.ones(2)]), type("Kind", (), {}).__name__])

    assert unfused.jit(function)() == function()
