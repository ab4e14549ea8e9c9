"""Reading and assigning through indices, with NumPy as the oracle."""

import numpy as np
import pytest

import opyard

X = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)


def random_key(rng, *, advanced):
    """A valid key for X. Its index arrays broadcast together."""
    items = []
    for length in X.shape:
        bounds = [rng.choice([None, *range(-6, 7)]) for _ in range(2)]
        choices = [slice(None), slice(*bounds, rng.choice([None, 2, -1, -2]))]
        choices.append(int(rng.integers(-length, length)))
        if advanced:
            shape = [(), (2,), (3, 1), (1, 2)][rng.integers(4)]
            choices.append(rng.integers(-length, length, shape))
            choices.append(rng.integers(length, size=2).tolist())
            choices.append(rng.permutation(length) < 2)
        items.append(choices[rng.integers(len(choices))])
    start, stop = sorted(rng.integers(5, size=2))
    items = [items, items[: max(stop, 1)], [*items[:start], ..., *items[stop:]]][rng.integers(3)]
    for _ in range(rng.integers(3)):
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def with_arguments(key):
    """The key's integer arrays, and a function that puts their stand-ins back."""
    places = [at for at, i in enumerate(key) if isinstance(i, np.ndarray) and i.dtype != bool]

    def rebuilt(arrays):
        given = dict(zip(places, arrays, strict=True))
        return tuple(given.get(at, item) for at, item in enumerate(key))

    return [key[at] for at in places], rebuilt


@pytest.mark.parametrize("advanced", [False, True], ids=["basic", "advanced"])
def test_random_keys_select_what_numpy_selects(run, advanced):
    rng = np.random.default_rng(0)
    for _ in range(80):
        key = random_key(rng, advanced=advanced)
        arrays, rebuilt = with_arguments(key)
        results = run(lambda x, *a, key=key, rebuilt=rebuilt: (x[key], x[rebuilt(a)]), X, *arrays)
        for result in results:
            np.testing.assert_array_equal(result, X[key], err_msg=str(key), strict=True)


@pytest.mark.parametrize("advanced", [False, True], ids=["basic", "advanced"])
def test_random_keys_assign_what_numpy_assigns(unfused, advanced):
    rng = np.random.default_rng(1)
    for _ in range(40):
        key = random_key(rng, advanced=advanced)
        arrays, rebuilt = with_arguments(key)
        shape = X[key].shape
        values = rng.integers(-99, 0, shape[rng.integers(len(shape) + 1) :]) - 0.5

        def assign(x, values, *arrays, rebuilt=rebuilt):
            x = x.copy()
            x[rebuilt(arrays)] = values
            return x

        actual, expected = (f(X, values, *arrays) for f in (unfused.jit(assign), assign))
        np.testing.assert_array_equal(actual, expected, err_msg=str(key), strict=True)


def test_a_repeated_index_keeps_the_last_value(unfused):
    def assign(x, ids):
        x = x.copy()
        x[ids] = [1, 2, 3, 4]
        return x

    assert unfused.jit(assign)(np.zeros(4), np.array([2, 0, -2, 2])).tolist() == [2, 0, 4, 0]


def test_masks_of_several_axes_and_empty_lists_select(run, assert_same):
    def function(x):
        return [x[X[..., 0] % 3 == 0], x[:, X[0, ..., 0] > 20, 1:], x[[]], x[range(2)], x[()]]

    assert_same(run(function, X), function(X))


MASKED = [
    lambda x: x % 7 == 0,
    lambda x: x > 999,
    lambda x: (..., x[0, 0] % 3 == 0),
    lambda x: (1, x[0, ..., 0] > 20, slice(None, None, -2)),
    lambda x: (x[:, 0, 0, 0] > 0, slice(1, None), None, x[0, 0, :, 0] > 4),
    lambda x: (np.array([True, False]), x[0, :, :, 0] % 2 == 0),
    lambda x: x[0, 0, 0, 1] > 0,
    lambda x: (0, x[0, 0, 0, 1] < 0, ...),
    lambda x: True,
    lambda x: (slice(None), False, 1),
    lambda x: (True, ..., [0, 3], np.True_),
]


@pytest.mark.parametrize("key", MASKED)
def test_masks_select_and_assign_as_in_numpy(run, assert_same, key):
    shape = X[key(X)].shape
    values = -np.arange(np.prod(shape)).reshape(shape)

    def assigned(value):
        def function(x, values):
            y = x.copy()
            y[key(x)] = value(x, values)
            return y

        return function

    assert_same(run(lambda x: x[key(x)], X), X[key(X)])
    for value in (
        lambda x, values: -1,
        lambda x, values: values,
        lambda x, values: values[:1],
        lambda x, values: x[key(x)] * 2,
    ):
        assert_same(run(assigned(value), X, values), assigned(value)(X, values))


def test_a_mask_takes_as_many_values_as_it_selects(run):
    def assign(x):
        x = x.copy()
        x[x < 3] = [1, 2]
        return x

    with pytest.raises(ValueError, match="There are 3 true or nonzero elements, and 2"):
        run(assign, X)


def test_a_traced_mask_assigns_a_scalar_with_no_shape_from_data(unfused, assert_same):
    def clear(x):
        x = x.copy()
        x[x % 2 == 0] = -1
        x[x[:, :, 0, 1] > 50] = x.max()
        return x

    assert_same(unfused.jit(clear)(X), clear(X))
    assert not any("depends on data" in note for note in unfused.jit(clear).explain(X).notes)


def test_a_captured_array_takes_traced_indices(unfused, assert_same):
    table, ids = unfused.put(X), np.array([1, 0])
    actual = unfused.jit(lambda i: (table[i], table[i, i], np.full_like(table, i[0])))(ids)
    assert_same(actual, (X[ids], X[ids, ids], np.ones_like(X)))


@pytest.mark.parametrize(
    "key",
    [
        2,
        (0, -4),
        (0, 0, 0, 0, 0),
        (..., 0, ...),
        ([0], ..., ...),
        1.5,
        "a",
        [0, 2],
        [0.5],
        ([0, 1], [0, 3]),
        ([0, 1], [0, 1, 2]),
        ([0], [0], [0], [0], [0]),
        np.ones(3, bool),
    ],
    ids=str,
)
def test_a_bad_key_is_an_index_error(run, key):
    with pytest.raises(IndexError):
        X[key]
    with pytest.raises(IndexError) as raised:
        run(lambda x: x[key], X)
    assert isinstance(raised.value, opyard.InvalidCall)


def test_an_index_past_its_own_axis_is_an_error_though_the_flat_position_exists(run):
    with pytest.raises(IndexError):
        run(lambda x, i: x[0 * i, i], X, np.array([3]))


def test_picking_one_of_each_row_wraps_and_checks_its_indices(yard):
    x, picks = np.arange(12.0).reshape(4, 3), np.array([2, -1, 0, -3])
    resident = yard.put(x)
    for rows in (np.arange(4), np.arange(4)[::-1], np.arange(4)[:, None]):
        for given in (picks, yard.put(picks)):
            np.testing.assert_array_equal(resident[rows, given].numpy(), x[rows, picks])
    with pytest.raises(IndexError):
        resident[np.arange(4), picks + 1]
