"""A reshape is a view just where it is in NumPy, whatever order NumPy gives a computed array."""

import copy
import tracemalloc

import numpy as np
import pytest

import opyard
from client.test_functions import EXPRESSIONS, N, X, as_function
from opyard._array.layouts import layout_of, of_copy
from opyard._array.symbol import ghost_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

A = np.arange(1.0, 25).reshape(2, 3, 4)


def cleared(b):
    b.ravel()[:] = 0
    return b


def test_ravel_copies_a_result_in_fortran_order(run, assert_same):
    def function(a):
        return cleared(a.T * 2), cleared(a * 2), cleared((a.T * 2).T), cleared(a.T.copy())

    actual = run(function, A)
    assert_same(actual, function(A))
    assert [each.any() for each in actual] == [True, False, False, False]


def test_a_reshaped_copy_does_not_see_a_write_to_its_source(run, assert_same):
    def function(a):
        b = a.T * 2
        flat, view = b.reshape(-1), b.T.reshape(-1)
        b += 1
        return flat, view

    assert_same(run(function, A), function(A))


def computed(rng, a, other):
    """One of the ways to make an array. The choice depends on the seed and on shapes alone."""
    axis, order = int(rng.integers(a.ndim)), str(rng.choice(list("CFAK")))
    xp, picks = a.__array_namespace__(), [0] * 2
    ways = [
        lambda: a.transpose(rng.permutation(a.ndim)),
        lambda: a.transpose(rng.permutation(a.ndim)) * 2,
        lambda: np.flip(a, axis)[..., : 1 + rng.integers(4)] - 1,
        lambda: a + (other if other.shape == a.shape else np.ones(a.shape, order="F")),
        lambda: np.maximum(a, a.max(axis, keepdims=True) - 3),
        lambda: np.broadcast_to(a, (2, *a.shape))[:, 0].astype(float),
        lambda: a.copy(order),
        lambda: np.copy(a, order=order),
        lambda: copy.deepcopy(a),
        lambda: a.astype(np.float32, order=order, copy=bool(rng.integers(2))),
        lambda: np.ones_like(a, order=order),
        lambda: np.stack([a, a], axis).sum(int(rng.integers(a.ndim + 1))),
        lambda: np.concatenate([a, a], axis)[:3],
        lambda: np.sort(a, axis),
        lambda: np.cumsum(a, axis),
        lambda: np.where(a > 5, a, 1),
        lambda: np.roll(a, 1, axis),
        lambda: np.pad(a[::2], (0, 1))[:4, :4, :4],
        lambda: a[(slice(None),) * axis + (picks,)],
        lambda: a.reshape(a.shape[::-1], order="F" if order == "F" else "C"),
        lambda: xp.abs(a),
        lambda: xp.asarray(a, copy=True),
    ]
    return ways[rng.integers(len(ways))]()


def program(seed, x):
    rng, arrays, flat = np.random.default_rng(seed), [x + 0], []
    for _ in range(6):
        arrays.append(computed(rng, *(arrays[rng.integers(-3, 0) % len(arrays)] for _ in "ab")))
    for step, a in enumerate(arrays):
        ways = a.ravel(), a.reshape(-1), a.T.reshape(-1), a.ravel("F"), a.reshape(len(a), -1)
        flat.append(ways[rng.integers(len(ways))])
        flat[-1][0] = -step
    return arrays + flat


@pytest.mark.parametrize("order", "CF")
@pytest.mark.slow
def test_random_writes_through_reshapes_match_numpy(run, order):
    x = np.array(A, order=order)
    for seed in range(ord(order) * 100, ord(order) * 100 + 25):
        actual = run(lambda x, seed=seed: program(seed, x), x)
        for ours, theirs in zip(actual, program(seed, x), strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=f"seed {seed}", strict=True)


def leaves(tree):
    return [x for each in tree for x in leaves(each)] if isinstance(tree, tuple | list) else [tree]


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_each_function_gives_numpys_layout(unfused, axes):
    x = np.array(X.transpose(axes), order="C").transpose(np.argsort(axes))
    n = np.array(N, order="C" if axes == (0, 1, 2) else "F")
    resident, wrong = (unfused.put(x), unfused.put(n)), []
    for function, expression in zip(map(as_function, EXPRESSIONS), EXPRESSIONS, strict=True):
        results = zip(leaves(function(*resident)), leaves(function(x, n)), strict=True)
        for at, (ours, theirs) in enumerate(results):
            is_array = isinstance(ours, opyard.Array) and ours.ndim > 1
            if is_array and of_copy(layout_of(ghost_of(ours))) != of_copy(layout_of(theirs)):
                wrong.append((at, expression))
    assert not wrong


def test_a_layout_passes_into_and_out_of_a_jit_function(unfused, assert_same):
    double, clear = unfused.jit(lambda a: a * 2), unfused.jit(cleared)
    for x in A, A.T, np.asfortranarray(A), np.broadcast_to(A[0], A.shape), A:
        assert_same(unfused.jit(lambda a: cleared(a * 2))(x), cleared(x * 2))
    for make in (lambda a: a), np.transpose, (lambda a: a.T + 1), (lambda a: (a.T + 1).T):
        assert_same(cleared(double(make(unfused.put(A)))).numpy(), cleared(make(A) * 2))
        assert_same(clear(make(unfused.put(A))).numpy(), cleared(make(A.copy())))


def test_a_copy_on_the_server_keeps_the_order(unfused, assert_same):
    assert_same(cleared(unfused.put(unfused.put(A).T)).numpy(), A.T)
    assert_same(cleared(unfused.xp.asarray(A.T)).numpy(), A.T)


def test_a_layout_is_found_at_the_end_of_a_long_function(unfused):
    def function(a):
        b = a.T
        for _ in range(1200):
            b = -b
        return np.may_share_memory(b, b.ravel()), np.may_share_memory(b, b.T.ravel()), a + 0

    assert unfused.jit(function)(A)[:2] == function(A)[:2] == (False, True)


def test_a_layout_is_found_past_a_shape_that_depends_on_data(unfused, assert_same):
    def function(a):
        return cleared((a.T[a[0, 0] > 1] * 2).sum(0))

    assert_same(unfused.jit(function)(A), function(A))
    square = unfused.jit(lambda a: a[a > 15].reshape(3, 3).T * 2)
    assert_same(square(unfused.put(A)).numpy(), A[A > 15].reshape(3, 3).T * 2)


def test_an_array_larger_than_memory_has_a_layout(yard):
    def function(a):
        return np.may_share_memory(b := a.T + 1, b.ravel()) or b

    plan = yard.jit(function, out="resident").explain(opyard.Spec((10**6, 10**6), "float32"))
    assert plan.peak_bytes >= 4 * 10**12


def test_an_array_of_many_axes_is_not_computed_here_too(unfused, assert_same):
    state = np.ones((2,) * 20, np.int8)
    resident = unfused.put(state)
    tracemalloc.start()
    try:
        doubled = np.moveaxis(resident, 0, 5) * 2
        assert tracemalloc.get_traced_memory()[1] < 2 * state.nbytes
    finally:
        tracemalloc.stop()
    assert_same(cleared(doubled).numpy(), cleared(np.moveaxis(state, 0, 5) * 2))
