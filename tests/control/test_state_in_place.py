"""A loop's step touches only the elements that it names. Python's own loop is the oracle."""

import random

import numpy as np
import pytest

from control.algorithms import for_each
from opyard import cond
from support.metrics import growth

heavy = pytest.mark.heavy
SHAPE = (4, 5, 6)


def steps_in_loops(yard, function, *args):
    return [step for step in yard.jit(function).explain(*args).steps if step.depth]


def longest_common_run(a, b):
    def row(i, table):
        def element(j, table):
            def extended():
                longer = table.copy()
                longer[i + 1, j + 1] = longer[i][j] + 1
                return longer

            return cond(a[i] == b[j], extended, lambda: table)

        return for_each(0, len(b), element, table)

    return for_each(0, len(a), row, np.zeros_like(a, shape=(len(a) + 1, len(b) + 1)))


def test_a_branch_that_writes_to_a_table_copies_none_of_it(yard):
    a, b = np.random.default_rng(0).integers(3, size=(2, 30))
    np.testing.assert_array_equal(yard.jit(longest_common_run)(a, b), longest_common_run(a, b))
    steps = steps_in_loops(yard, longest_common_run, a, b)
    making = [step for step in steps if any("[31,31]" in each for each in step.outputs)]
    assert [(step.ops or [step.op])[-1] for step in making] == [
        "while_loop",
        "cond",
        "update_at_integers",
    ]
    assert not any("int64[31]" in each for step in steps for each in step.outputs)


def test_state_that_nothing_needs_is_not_computed(yard):
    def function(x):
        def outer(_, state):
            return for_each(0, 3, lambda _, s: (s[0] + s[1], s[1] * 2, np.sin(s[2] + s[0])), state)

        return for_each(0, 3, outer, (x, x, x))[0]

    x = np.arange(5.0)
    np.testing.assert_array_equal(yard.jit(function)(x), function(x))
    assert not any("sin" in (step.op, *step.ops) for step in steps_in_loops(yard, function, x))


def random_keys(rng, shape):
    """Keys to apply in turn, given the loop's index. Each but the last leaves an axis."""
    keys, at_integers = [], False
    while shape and not (at_integers and rng.random() < 0.5):
        items = [rng.choice(["i", "i", "-i", 1, slice(None), slice(1, None)]) for _ in shape]
        keys.append(items[: rng.randint(1, len(shape))])
        at_integers |= any(isinstance(item, str) for item in keys[-1])
        key = tuple(0 if isinstance(item, str) else item for item in keys[-1])
        shape = np.empty(shape)[key].shape
        if min(shape, default=2) < 2:
            break
    return lambda i: [tuple({"i": i, "-i": ~i}.get(str(x), x) for x in key) for key in keys]


@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=heavy)])
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=heavy) for n in range(4, 30))])
def test_reads_and_writes_by_random_keys(yard, seed, fuse):
    rng = random.Random(seed)
    sources, targets = random_keys(rng, SHAPE), random_keys(rng, SHAPE)

    def step(i, x):
        read, (*outer, last), view = x, targets(i), x
        for key in sources(i):
            read = read[key]
        for key in outer:
            view = view[key]
        view[last] = view[last] * 2 + read.sum()
        return x

    def function(x):
        return for_each(0, 2, step, x.copy())

    x = np.arange(120).reshape(SHAPE)
    np.testing.assert_array_equal(yard.using(fuse=fuse).jit(function)(x), function(x), strict=True)


def complex_products(a, b):
    return for_each(0, len(a), lambda i, total: total + (a[i] + 1j) @ (b - 1j), b * 0j)


def products_of_windows(a, b):
    return for_each(0, 45, lambda i, total: total + a[i : i + 6, 0] @ b, b * 0)


def products_of_prefixes(a, b):
    return for_each(0, 50, lambda i, total: total + a[:i, 0].T @ a[:i, 1], b * 0)


@heavy
@pytest.mark.cpu
@pytest.mark.parametrize("function", [complex_products, products_of_windows, products_of_prefixes])
def test_small_products_stay_in_c(yard, function):
    rng = np.random.default_rng(0)
    arrays, compiled = (rng.random((50, 6, 6)), rng.random((6, 6))), yard.jit(function)
    compiled(*(resident := list(map(yard.put, arrays))))
    grown = growth(yard.url)
    np.testing.assert_allclose(np.asarray(compiled(*resident)), function(*arrays), 1e-13)
    assert grown("kernel_runs_total") - grown("kernel_runs_total", op="matmul") < 12


def sorted_prefixes(x):
    def step(i, table):
        table[i, : i + 1] = np.sort(x[: i + 1])
        return table

    return for_each(0, len(x), step, np.zeros_like(x, shape=(len(x), len(x))))


@heavy
@pytest.mark.cpu
def test_a_step_that_python_runs_writes_in_place_too(yard):
    x, grown = np.random.default_rng(0).random(60), growth(yard.url)
    np.testing.assert_array_equal(yard.jit(sorted_prefixes)(x), sorted_prefixes(x))
    assert grown("kernel_runs_total", op="sort") >= 59
    assert grown("kernel_runs_total", op="copy") < 12


def inverses(a):
    return for_each(0, len(a), lambda i, total: total * 0.5 + np.linalg.inv(a[i] * 2), a[0] * 0)


def sorted_windows(a):
    return for_each(0, 37, lambda i, total: total + np.sort(a[i : i + 3, 0], 0) * 2, a[0] * 0)


@pytest.mark.cpu
@pytest.mark.parametrize("function", [inverses, pytest.param(sorted_windows, marks=heavy)])
def test_a_routine_leaves_c_only_for_numpys_own_step(yard, function):
    a, grown = np.random.default_rng(0).random((40, 3, 3)) + np.eye(3), growth(yard.url)
    np.testing.assert_allclose(yard.jit(function)(a), function(a), 1e-12)
    assert 37 <= grown("kernel_runs_total") < 52


def test_numpys_error_leaves_a_routine(yard):
    a = np.tile(np.eye(3), (40, 1, 1))
    a[20] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        yard.jit(inverses)(a)
