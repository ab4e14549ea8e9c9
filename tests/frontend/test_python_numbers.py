"""A traced Python number computes as Python's own does."""

import cmath
import itertools
import math
import operator
import random

import numpy as np
import pytest

INTS = (0, 1, -1, 2, -7, 63, 64, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, 0.5, -2.0, 2.5, -7.25, 2.0**53, 2.0**63, 1e300, math.inf, -math.inf, math.nan)
VALUES = {bool: (False, True), int: INTS, float: FLOATS, complex: (0j, 1.5 - 2j, -3 + 0j)}
BINARY = [
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"),
    *("and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge"),
]
UNARY = {
    **{each.__name__: each for each in (operator.neg, operator.pos, abs, round)},
    **{each.__name__: each for each in (math.floor, math.ceil, math.trunc)},
    "invert": lambda x: ~x if type(x) is not bool else ~+x,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conjugate": lambda x: x.conjugate(),
    "is_integer": lambda x: (x * 1.0).is_integer(),
    "bits": lambda x: x.bit_length() * 100 + x.bit_count(),
    "tenths": lambda x: round(x, 1),
    "tens": lambda x: round(x, -1),
}


def on_numbers(yard, function):
    """Its arguments are data, and reach it as Python's numbers."""
    jitted = yard.jit(lambda *given: function(*(each.item() for each in given)))
    return lambda *numbers: jitted(*map(np.array, numbers))


def outcome(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, ValueError, TypeError, AttributeError) as error:
        return error


def assert_alike(found, wanted, note):
    if type(wanted) is int and not -(2**63) <= wanted < 2**63:
        wanted = OverflowError()
    if isinstance(wanted, Exception):
        assert isinstance(found, type(wanted)), (note, found, wanted)
    elif type(wanted) in (float, complex) and type(found) is type(wanted):
        is_close = cmath.isclose(found, wanted, rel_tol=1e-14) or repr(found) == repr(wanted)
        assert is_close and (wanted != 0 or str(abs(found)) == "0.0"), (note, found, wanted)
        assert type(wanted) is complex or wanted != 0 or str(found) == str(wanted), note
    else:
        assert (type(found), found) == (type(wanted), wanted), note


def check_operator(yard, name, kinds, most=None):
    function = getattr(operator, name)
    traced = on_numbers(yard, function)
    pairs = list(itertools.product(*map(VALUES.get, kinds)))
    for a, b in random.Random(0).sample(pairs, min(most or len(pairs), len(pairs))):
        if complex in kinds and not all(abs(each) < 100 for each in (a, b)):
            continue
        is_huge = name in ("pow", "lshift") and float not in kinds and complex not in kinds
        if is_huge and b > 1000 and abs(a) > (name == "pow"):
            wanted = OverflowError()
        else:
            wanted = outcome(function, a, b) if not is_huge or a or name == "pow" or b < 0 else 0
        if name == "pow" and complex not in kinds:
            is_fraction = float in kinds and -math.inf < a < 0 and b % 1 > 0
            if is_fraction or (is_huge and b < 0):  # the type would depend on the data
                wanted = ValueError()
        assert_alike(outcome(traced, a, b), wanted, (a, name, b))


@pytest.mark.parametrize("name", BINARY)
def test_an_operator_gives_what_python_gives(unfused, name):
    for kinds in ((int, int), (float, int), (bool, bool)):
        check_operator(unfused, name, kinds, most=12)


@pytest.mark.heavy
@pytest.mark.parametrize("name", BINARY)
def test_on_every_pair_of_values(yard, unfused, name):
    for kinds in itertools.product(VALUES, repeat=2):
        check_operator(yard if kinds == (int, int) else unfused, name, kinds)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_number(unfused, name):
    traced = on_numbers(unfused, UNARY[name])
    for value in itertools.chain(*VALUES.values()):
        assert_alike(outcome(traced, value), outcome(UNARY[name], value), (name, value))


@pytest.mark.parametrize("digits", [2, 0, -2])
def test_round_follows_the_exact_value_of_a_float(unfused, digits):
    traced = on_numbers(unfused, lambda x: round(x, digits))
    for value in (0.285, 2.675, 1.005, 0.125, -0.375, 8.345, 2.5, 250.0, 350.00000000000006):
        assert traced(value) == round(value, digits), value


def test_a_power_whose_exponent_is_negated_is_a_float(unfused):
    assert on_numbers(unfused, lambda n: 2**-n)(3) == 0.125
    assert on_numbers(unfused, lambda n: 2 ** (-n - 1) + n**-1)(2) == 0.625
    with pytest.raises(ValueError, match=r"test_python_numbers\.py:\d+: .* as in 2\.0 \*\* n"):
        on_numbers(unfused, lambda n: 2**n)(-3)


def test_comparisons_of_float_arguments_add_as_ints(unfused):
    stage = unfused.jit(lambda epoch: ((epoch >= 10) + (epoch >= 20), (epoch > 0) - (epoch < 0)))
    assert [stage(25.0), stage(-1.0)] == [(2, 1), (0, -1)]


def test_beside_an_array_it_is_weak_and_must_fit(unfused):
    add = unfused.jit(lambda x, n: x + int(n) * 2)
    x = np.arange(3, dtype=np.int8)
    np.testing.assert_array_equal(add(x, np.array(5)), x + 10, strict=True)
    with pytest.raises(OverflowError):
        add(x, np.array(100))


def test_attributes_are_python_numbers(unfused):
    def body(x, n=3, flag=True):
        return x * 2**-n + (flag + flag) / (n + 1), n

    op = unfused.register_op("numbers.attributes", body)
    x = np.arange(3)
    for n in (3, 0, -2):
        np.testing.assert_array_equal(op(x, n=n)[0], body(x, n)[0], strict=True)
    with pytest.raises(ZeroDivisionError):
        op(x, n=-1)


def test_the_state_of_a_loop_overflows_and_does_not_wrap(yard):
    @yard.jit
    def factorial(n):
        product = 1
        for i in range(1, n + 1):
            product *= i
        return product

    assert factorial(np.array(20)) == math.factorial(20)
    with pytest.raises(OverflowError, match=r"test_python_numbers\.py:\d+: .* int64"):
        factorial(np.array(21))


def test_arithmetic_on_an_index_asks_the_server_nothing(unfused):
    def chain(length):
        def function(i):
            for _ in range(length):
                i = (i * 3 + 1) % 1000
                assert isinstance(i, int)
            return i

        before = unfused.traffic.round_trips
        assert on_numbers(unfused, function)(5) < 1000
        return unfused.traffic.round_trips - before

    chain(1)
    assert chain(8) == chain(2)
