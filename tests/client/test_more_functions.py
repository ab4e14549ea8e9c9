"""The tables of `expressions`, with NumPy as the oracle."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opyard
from client import test_functions
from client.expressions import ARGUMENTS, ERRORS, EXPRESSIONS, V, as_function
from client.test_layouts import leaves
from opyard._array.functions.table import FUNCTIONS
from opyard._array.layouts import layout_of, of_copy
from opyard._array.symbol import ghost_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELSEWHERE = "save savez savez_compressed savetxt array2string array_repr array_str"
"""Those that `test_other_libraries` compares."""


def each_of(expressions):
    return pytest.mark.parametrize("expression", expressions, ids=lambda text: text[:50])


@each_of(EXPRESSIONS)
def test_a_traced_expression_matches_numpy(unfused, assert_same, expression):
    function = as_function(expression)
    assert_same(unfused.jit(function)(*ARGUMENTS), function(*ARGUMENTS))


@pytest.mark.heavy
@pytest.mark.parametrize("order", "CF")
@each_of(EXPRESSIONS)
def test_a_resident_result_has_numpys_values_and_memory(unfused, assert_same, expression, order):
    function, given = as_function(expression), [np.array(x, order=order) for x in ARGUMENTS]
    resident = list(map(unfused.put, given))
    for ours, theirs in zip(leaves(function(*resident)), leaves(function(*given)), strict=True):
        if isinstance(theirs, np.ndarray | np.generic):
            assert of_copy(layout_of(ghost_of(ours))) == of_copy(layout_of(np.asarray(theirs)))
            is_view = [np.may_share_memory(ours, each) for each in resident]
            assert is_view == [np.may_share_memory(theirs, each) for each in given]
            ours = ours.numpy()
        assert_same(ours, theirs)


def test_every_function_is_compared_with_numpy():
    text = "\n".join([*test_functions.EXPRESSIONS, *EXPRESSIONS])
    missing = {each.__name__ for each in FUNCTIONS if f"{each.__name__}(" not in text}
    assert missing == set(ELSEWHERE.split())


@each_of(ERRORS)
def test_a_mistake_raises_what_numpy_raises(run, expression):
    function = as_function(expression)
    kinds = (TypeError, ValueError, IndexError, ZeroDivisionError, AttributeError)
    with pytest.raises(kinds) as theirs:
        function(*ARGUMENTS)
    with pytest.raises(opyard.InvalidCall) as ours:
        run(function, *ARGUMENTS)
    for kind in kinds:
        assert isinstance(ours.value, kind) or not isinstance(theirs.value, kind)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_composed_ufuncs_are_exact_at_the_ends_of_a_dtype(run, dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp)).astype(dtype)
    sizes = np.concat([powers, np.nextafter(powers, 0), [info.max, np.inf, np.nan]], dtype=dtype)
    x = np.concat([sizes, -sizes])
    y, n = np.random.default_rng(0).permutation(x), np.arange(len(x)) * 37 % 4401 - 2200

    def function(x, y, n):
        return (
            *np.frexp(x),
            *np.modf(x),
            np.ldexp(x, n),
            np.fmod(x, y),
            np.heaviside(x, y),
            np.spacing(x),
        )

    for ours, theirs in zip(run(function, x, y, n), function(x, y, n), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_so_are_those_of_integers(run, assert_same, dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, info.min + 1, info.max, info.max - 1, 0, 1, 6, 84], dtype)

    def function(x):
        return [each.outer(x, -x) for each in (np.fmod, np.gcd, np.lcm)], np.bitwise_count(x)

    assert_same(run(function, x), function(x))


def test_a_histogram_puts_a_number_on_an_edge_where_numpy_does(run, assert_same):
    def function(x):
        return [
            np.histogram(each, bins)[0] for each in (x, x.astype("f4")) for bins in (7, 100, 333)
        ]

    x = np.concat([np.linspace(-0.7, 3.1, bins + 1) for bins in (7, 100, 333)])
    assert_same(run(function, x), function(x))


def test_a_long_correlation_keeps_a_nan_to_the_windows_that_meet_it(run, assert_same):
    def function(x):
        return np.correlate(x[:90], x[20:], "full"), np.convolve(x[:90] * 1j, x[:70], "same")

    x = np.where(np.arange(100) == 95, np.nan, np.arange(100) % 7)
    assert_same(run(function, x), function(x))


def test_a_fit_takes_a_selection(run, assert_same):
    def function(v):
        return np.polyfit(v[v > 0], v[v > 0] ** 2, 1), np.delete(v[v > 0], -1)

    assert_same(run(function, V), function(V))


def test_views_survive_a_new_shape_of_their_base(run, assert_same):
    def function(v):
        base = v[:6].copy()
        tail, twin = base[2:], base
        base.shape = 2, 3
        base[1] += 1
        tail.shape = 2, 2
        tail[0] = 9
        return twin, tail

    assert_same(run(function, V), function(V))


def test_a_window_follows_its_base_and_its_reshape_does_not(run, assert_same):
    def function(v):
        windows = sliding_window_view(base := v.copy(), 3)
        flat = windows.reshape(-1)
        base += 1
        flat[0] = 9
        return windows, flat

    assert_same(run(function, V), function(V))


@pytest.mark.parametrize(
    "function",
    [
        np.emath.sqrt,
        np.emath.arccos,
        lambda v: np.emath.power(v, -2),
        lambda v: np.real_if_close(v + 1e-20j),
    ],
)
def test_data_decides_a_dtype_outside_a_trace_only(unfused, assert_same, function):
    for x in V, abs(V) / 9:
        assert_same(function(unfused.put(x)).numpy(), function(x))
    with pytest.raises(opyard.InvalidCall, match="depends on data"):
        unfused.jit(function)(V)


def test_a_check_of_the_data_is_made_in_each_call(unfused):
    histogram = unfused.jit(lambda v: np.histogram(v, 3)[0])
    assert histogram(V).sum() == len(V)
    with pytest.raises(ValueError, match="finite"):
        histogram(V * np.inf)


def test_the_body_of_an_op_needs_no_dtype_to_skip_nans_or_average_in_integers(unfused, assert_same):
    def body(g, n):
        return np.nansum(g, -1), np.nanprod(n), np.var(n, 0, np.int16), np.nancumsum(g, 0)

    op = unfused.register_op("functions.reductions", body)
    _, n, g, _ = ARGUMENTS
    assert_same(op(g, n), body(g, n))
    unfused.remove_op("functions.reductions")


def test_a_loop_that_assigns_a_shape_is_written_out(unfused, assert_same):
    def function(v):
        y = v[:6].copy()
        for _ in range(41):
            y.shape = (2, 3) if y.ndim == 1 else 6
            y += 1
        return y

    assert_same(unfused.jit(function)(V), function(V))


def test_the_shape_of_an_array_from_outside_cannot_be_assigned(unfused):
    def assign(v):
        v += 1
        v.shape = 1, 7

    def in_a_branch(v):
        if (copy := v.copy())[0] > 0:
            copy.shape = 1, 7
        return copy

    resident = unfused.put(V)
    for function in assign, in_a_branch, lambda _: assign(resident):
        for given in V.copy(), resident:
            with pytest.raises(TypeError, match="reshape"):
                unfused.jit(function)(given)
    np.testing.assert_array_equal(resident, V, strict=True)


def test_a_function_writes_to_an_array_that_the_trace_made(unfused, assert_same):
    def function(v, n):
        totals, square, product = np.zeros(3), np.zeros((3, 3)), np.empty(3)
        for step in range(100):
            np.add.at(totals, n[0] % 3, np.percentile(np.sin(v * step), 30))
        np.fill_diagonal(square, v[:3])
        square.flat[1::4] += v[0]
        np.dot(square, totals, out=product)
        return np.clip(product, -9, 9, out=totals), square

    assert_same(unfused.jit(function)(V, ARGUMENTS[1]), function(V, ARGUMENTS[1]))


def test_a_loop_goes_through_flat(run, assert_same):
    def function(x):
        total = x[0, 0, 0] * next(x.flat)
        for each in x[0].T.flat:
            total = total / 2 + each
        return total

    assert_same(run(function, ARGUMENTS[0]), function(ARGUMENTS[0]))
