"""What would act on a downloaded copy, or lose data by way of views, raises and changes nothing."""

import random

import numpy as np
import pytest

import opyard

pytestmark = pytest.mark.filterwarnings("ignore:you are shuffling")

ROWS = np.arange(12.0).reshape(6, 2)
SHUFFLES = [
    lambda x: np.random.default_rng(0).shuffle(x),
    lambda x: np.random.RandomState(0).shuffle(x),
    lambda x: random.Random(0).shuffle(x),
]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("part", [lambda x: x, np.transpose, lambda x: x[1:, None]])
def test_a_shuffle_of_rows_is_refused(unfused, shuffle, part):
    x = unfused.put(table := np.arange(36.0).reshape(6, 6))
    row = x[3]

    with pytest.raises(opyard.InvalidCall, match="permutation"):
        shuffle(part(x))
    np.testing.assert_array_equal(x, table)
    np.testing.assert_array_equal(row, table[3])


@pytest.mark.parametrize("shuffle", SHUFFLES[:2])
@pytest.mark.parametrize("part", [lambda x: x, np.transpose, lambda x: x[1:, None]])
def test_a_traced_shuffle_of_rows_is_numpys(unfused, shuffle, part):
    x = unfused.put(table := np.arange(36.0).reshape(6, 6))
    unfused.jit(lambda x: shuffle(part(x)))(x)
    shuffle(part(table))
    np.testing.assert_array_equal(x, table)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_shuffle_of_a_vector_is_numpys(unfused, shuffle):
    x = unfused.put(expected := np.arange(9))
    shuffle(x), shuffle(expected)
    np.testing.assert_array_equal(x, expected)


def test_rows_are_copied_and_swapped_in_every_other_way(run, assert_same):
    def function(x):
        x = x.copy()
        x[0] = x[1]
        x[1] = x[0]
        x[2], x[3] = x[3], x[2].copy()
        x[4], x[4] = x[4], x[4]
        x[[0, 5]] = x[[5, 0]]
        x[...] = x[np.random.default_rng(0).permutation(len(x))]
        return x

    assert_same(run(function, ROWS), function(ROWS))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.random.default_rng(0).permuted(x, out=x),
        lambda x: np.random.default_rng(0).permuted(ROWS, out=x),
        lambda x: np.random.default_rng(0).random(out=x),
        lambda x: np.random.default_rng(0).standard_normal(out=x),
        lambda x: ROWS.dot(np.ones((2, 2)), out=x),
        lambda x: ROWS.cumsum(0, out=x),
        lambda x: ROWS.take([0] * 6, 0, out=x),
        lambda x: ROWS.round(out=x),
        lambda x: np.asarray(x, copy=False).fill(1),
        lambda x: np.array(x, copy=False).fill(1),
    ],
)
def test_a_write_into_an_argument_is_refused(yard, write):
    x = yard.put(ROWS)
    with pytest.raises((TypeError, ValueError)):
        write(x)
    np.testing.assert_array_equal(x, ROWS)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(x, 1),
        lambda x: np.put(x, 0, 1),
        lambda x: np.putmask(x, ROWS > 1, 1),
        lambda x: np.place(x, ROWS > 1, 1),
        lambda x: np.put_along_axis(x, np.zeros((1, 2), int), 1, 0),
        lambda x: np.fill_diagonal(x, 1),
        lambda x: np.nan_to_num(x, copy=False),
        lambda x: np.add.at(x, 0, 1),
        lambda x: np.concatenate([ROWS[3:], ROWS[:3]], out=x),
        lambda x: np.dot(ROWS, np.ones((2, 2)), out=x),
    ],
)
def test_a_function_that_dispatches_writes_into_its_argument(unfused, write):
    x = unfused.put(expected := np.where(ROWS == 3, np.nan, ROWS))
    column = x[:, 1]
    write(x), write(expected)
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(column, expected[:, 1])


@pytest.mark.parametrize("dtype", [None, np.float32])
def test_a_download_is_a_copy_which_copy_false_forbids(yard, dtype):
    x = yard.put(ROWS)
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(x, dtype, copy=False)
    for copy in None, True:
        np.testing.assert_array_equal(np.asarray(x, dtype, copy=copy), ROWS)


def test_a_diagonal_follows_a_write_to_its_base(run, assert_same):
    def function(x):
        x = x.copy()
        views = x.diagonal(), np.diag(x, -1), np.einsum("ij->ji", x), x.T.diagonal()[1:]
        x += 1
        return views

    assert_same(run(function, ROWS), function(ROWS))


def test_an_array_of_no_axes_is_changed_in_place_and_a_scalar_is_not(run, assert_same):
    def function(x):
        xp, total = x.__array_namespace__(), x.sum()
        made = total, total.copy(), xp.asarray(total), np.copy(total), np.where(total > 0, total, 0)
        for each in made:
            each += 1
        return made

    assert_same(run(function, ROWS), function(ROWS))


def test_a_jit_function_gives_an_array_of_no_axes_as_one(unfused):
    results = unfused.jit(lambda x: (np.zeros_like(x, shape=()), x.min()))(unfused.put(ROWS))
    for each in results:
        each += 1
    assert list(map(float, results)) == [1, 0]
