"""Writes: they pass through views as in NumPy, or else they raise."""

import numpy as np
import pytest

X = np.arange(24).reshape(2, 3, 4)


def random_basic_key(rng, shape):
    def item(length):
        if length and rng.random() < 0.25:
            return int(rng.integers(-length, length))
        return [np.s_[:], np.s_[:], np.s_[1:], np.s_[::2], np.s_[::-1]][rng.integers(5)]

    return (*map(item, shape[: rng.integers(len(shape) + 1)]), ...)


def views_and_writes(seed, x):
    """A random program. Its choices depend on the seed and on shapes alone."""
    rng, arrays = np.random.default_rng(seed), [x.copy()]
    for step in range(14):
        a = arrays[rng.integers(len(arrays))]
        key, axis = random_basic_key(rng, a.shape), int(rng.integers(max(a.ndim, 1)))
        match rng.integers(13) if a.ndim else rng.choice([0, 9, 10]):
            case 0 | 1:
                arrays.append(a[key])
            case 2:
                arrays.append(a.transpose(rng.permutation(a.ndim) - a.ndim))
            case 3:
                arrays.append(a.reshape(a.shape[::-1]))
            case 4:
                arrays += [a.ravel(), a.flatten(), a.reshape(-1)]
            case 5:
                arrays += np.array_split(a, 2, axis)
            case 6:
                arrays += [np.expand_dims(a, axis), a.squeeze(), a.real]
            case 7:
                arrays += [np.flip(a, axis), np.moveaxis(a, axis, 0), a.T]
            case 8:
                a += np.flip(a)
            case 9:
                a[key] = 100 + step
            case 10:
                a[key] *= -2
            case 11:
                a.sort(axis)
            case 12:
                a.fill(arrays[0].sum())
    return arrays


def test_random_views_and_writes_match_numpy(unfused):
    for seed in range(100):
        actual = unfused.jit(views_and_writes)(seed, X)
        for ours, theirs in zip(actual, views_and_writes(seed, X), strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=f"seed {seed}", strict=True)


def test_random_views_and_writes_of_resident_arrays_match_numpy(unfused):
    for seed in range(40):
        actual = views_and_writes(seed, unfused.put(X))
        for ours, theirs in zip(actual, views_and_writes(seed, X), strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs, err_msg=f"seed {seed}", strict=True)


def test_views_and_writes_survive_fusion(yard, assert_same):
    assert_same(yard.jit(views_and_writes)(3, X), views_and_writes(3, X))


def test_a_write_to_an_element_of_a_slice_reaches_the_base(yard):
    @yard.jit
    def function():
        c = yard.ops.zeros((2, 3, 3))
        c[0][1, 1] += 1
        return c

    expected = np.zeros((2, 3, 3))
    expected[0, 1, 1] = 1
    np.testing.assert_array_equal(function(), expected, strict=True)


def test_ravel_copies_a_strided_array_where_reshape_does_not(unfused, assert_same):
    def function(x):
        x = x.copy()
        x[::2].ravel()[0] = -1
        x[::2].reshape(-1)[1] = -2
        return x

    assert_same(unfused.jit(function)(np.arange(6)), np.array([0, 1, -2, 3, 4, 5]))


def test_an_element_is_a_scalar_rather_than_a_view(unfused, assert_same):
    def function(x):
        x = x.copy()
        x[0], x[1] = x[1], x[0]
        first = total = x[2]
        total += 0.5
        x[3] += 1.5
        return x, first, total

    assert_same(unfused.jit(function)(np.arange(4)), function(np.arange(4)))


def add_in_place(x):
    x += 1


def assign_item(x):
    x[0] = 1


def assign_through_views(x):
    x.T[1:][0] = 1


def assign_by_indices(x):
    x[[0, 1], [1, 0]] = 1


WRITES = [
    add_in_place,
    assign_item,
    assign_through_views,
    assign_by_indices,
    lambda x: np.negative(x, out=x),
    lambda x: x.sort(),
    lambda x: x.real.fill(0),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_resident_array_is_seen_under_its_id(unfused, rest, write):
    x, expected = unfused.put(X), X.copy()
    id, row = x.id, x[1]
    for attempt in (write, unfused.jit(write), unfused.jit(lambda _: write(x))):
        attempt(x)
        write(expected)
        np.testing.assert_array_equal(row, expected[1])
        assert rest.get(f"/v1/tensors/{id}").json()["data"] == expected.ravel().tolist()


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_numpy_array_is_copied_back(unfused, write):
    x, expected = X.copy(), X.copy()
    for attempt in (unfused.jit(write), unfused.jit(lambda _: write(x))):
        attempt(x)
        write(expected)
        np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda x: assign_item(np.broadcast_to(x, (2, *x.shape))), ValueError, "read-only"),
        (lambda x: assign_item((x * 1j).imag), ValueError, "would not reach"),
        (lambda x: x.__iadd__(0.5), TypeError, "float64.*int64"),
        (lambda x: x[0].__iadd__(x), ValueError, "does not fit"),
        (lambda x: x[:1].__iadd__(x), ValueError, "broadcast"),
    ],
)
def test_a_write_that_cannot_take_effect_raises(unfused, write, error, message):
    with pytest.raises(error, match=message):
        unfused.jit(lambda x: write(x.copy()))(X)


@pytest.mark.parametrize("view", [np.diagonal, np.diag, lambda c: np.einsum("ii->i", c)])
def test_a_write_that_would_not_reach_its_base_raises(yard, view):
    @yard.jit
    def write_to_the_diagonal(x):
        view(x.copy())[:] += 10

    with pytest.raises(ValueError, match="would not reach"):
        write_to_the_diagonal(np.eye(3))


def test_a_traced_integer_takes_a_view_as_an_integer_does(yard):
    def function(x):
        c, k = np.zeros_like(x), x[:, 0].argmax()
        row, rows = c[k], c[x[:, 0].argsort()]
        row += 1
        rows += 100
        c[k][2] = 5
        c[:, k][0] -= 2
        c[k] += 10
        return c, row, rows

    x = np.array([[1.0, 0, 0], [7, 0, 0], [3, 0, 0]])
    for actual, expected in zip(yard.using(fuse=False).jit(function)(x), function(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


def through_a_scalar_index(x, k):
    x[x[:, 0].argmax()][1] = 99
    row = x[k + 0]
    row *= 2
    x[0] += 1
    return x, row


def through_an_array_index(x, k):
    x[k][0] = 100
    return x, k


def with_lists_and_numbers(x, k):
    wide, small = x.astype("uint64"), x.astype("int8")
    wide[0] = [0xCBF29CE484222325, 2**64 - 1, 1]
    x[0] = [2**53 + 1, 1.0, 2]
    small[0], small[small > 6] = 2.7, -0.5
    return x, wide, small


def into_a_batch_of_products(x, k):
    return (np.matmul(x, x, out=np.stack([x, x])),)


def through_copies_of_no_axes(x, k):
    xp = k.__array_namespace__()
    copies = xp.astype(k, xp.float32), xp.reshape(k, (), copy=True)
    for each in copies:
        each += 1
    return copies


@pytest.mark.parametrize(
    "write",
    [
        through_a_scalar_index,
        through_an_array_index,
        with_lists_and_numbers,
        through_copies_of_no_axes,
        into_a_batch_of_products,
    ],
)
def test_a_write_is_numpys_both_eagerly_and_traced(unfused, write):
    def arguments():
        return np.arange(9).reshape(3, 3), np.array(1)

    for attempt in (write, unfused.jit(write)):
        results = attempt(*map(unfused.put, arguments()))
        for ours, theirs in zip(results, write(*arguments()), strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x: x.__setitem__(0, [-1, 2, 3]), OverflowError),
        (lambda x: x.__setitem__(0, [np.nan, 2, 3]), ValueError),
        (lambda x: x.astype(float).fill(1j), TypeError),
        (lambda x: x.__imatmul__(x[0]), ValueError),
        (lambda x: x.__imatmul__(x[:, :1]), ValueError),
        (lambda x: np.matmul(x, x[:, :1], out=x), ValueError),
        (lambda x: np.add.reduce(x[0], out=x[1]), ValueError),
    ],
)
def test_a_write_that_numpy_refuses_is_refused(unfused, write, error):
    x = np.ones((3, 3), np.uint8)
    for attempt, array in (write, x), (write, unfused.put(x)), (unfused.jit(write), unfused.put(x)):
        with pytest.raises(error):
            attempt(array)
