"""Loops that run as one C function, with the same loops in Python and NumPy as the oracle."""

import random

import ml_dtypes
import numpy as np
import pytest

import opyard
from control import algorithms
from control.algorithms import for_each
from support.metrics import growth

pytestmark = pytest.mark.cpu


def vector(n):
    return np.random.default_rng(n).uniform(-1, 1, n)


def matrix(n):
    noise = np.random.default_rng(n).standard_normal((n, n)) / (8 * n**0.5)
    return noise + noise.T + np.eye(n)


def sparse(n):
    rng = np.random.default_rng(n)
    starts = np.cumsum([0, *rng.permutation(n) % 20])
    return starts, rng.integers(n, size=starts[-1]), vector(starts[-1]), vector(n)


ARGUMENTS = {
    "recurrence": lambda n: (vector(n), vector(n) / 2),
    "forward_substitution": lambda n: (matrix(n), vector(n)),
    "gauss_seidel": lambda n: (matrix(n),),
    "back_substitution": lambda n: (matrix(n), vector(n)),
    "cholesky": lambda n: (matrix(n),),
    "elimination": lambda n: (matrix(n),),
    "sparse_product": sparse,
    "sweeps": lambda n: (matrix(n),),
    "insertion_sort": lambda n: (vector(n),),
    "counted": lambda n: (vector(n) / 2,),
    "orbit": lambda n: (vector(n),),
    "running_statistics": lambda n: (vector(n),),
    "prefixes_reversed": lambda n: (vector(n),),
    "mirrored_in_a_branch": lambda n: (vector(n),),
    "exchanged": lambda n: (vector(n), vector(n) / 2),
}


def quick_at_first(count, cases):
    marks = ([pytest.mark.heavy] * (at >= count) for at in range(len(cases)))
    return [pytest.param(case, marks=mark) for case, mark in zip(cases, marks, strict=True)]


def assert_close(found, expected, tolerance=1e-10):
    pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(np.asarray(ours), theirs, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", quick_at_first(2, list(ARGUMENTS)))
def test_no_step_of_an_algorithm_returns_to_python_and_no_length_compiles(yard, name):
    algorithm = getattr(algorithms, name)
    compiled = yard.jit(algorithm)
    for n in (41, 43, 47):
        grown, arguments = growth(yard.url), ARGUMENTS[name](n)
        assert_close(compiled(*arguments), algorithm(*arguments))
    assert grown("kernel_runs_total") < 12
    assert grown("compiles_total") == 0


@pytest.mark.heavy
@pytest.mark.parametrize("name", ARGUMENTS)
def test_algorithms_of_few_steps_and_of_long_rows(yard, name):
    algorithm = getattr(algorithms, name)
    compiled = yard.jit(algorithm)
    for n in (2, 3, 30 if name == "insertion_sort" else 270):
        arguments = ARGUMENTS[name](n)
        resident = list(map(yard.put, arguments))
        assert_close(compiled(*resident), algorithm(*arguments))
        assert_close(tuple(resident), arguments, 0)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["forward_substitution", "back_substitution"])
def test_a_loop_over_the_rows_of_a_table_that_no_cache_holds(yard, name):
    algorithm, arguments = getattr(algorithms, name), ARGUMENTS[name](731)
    assert_close(yard.jit(algorithm)(*arguments), algorithm(*arguments))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["gauss_seidel", "cholesky", "insertion_sort", "elimination"])
def test_a_write_copies_no_more_than_its_own_elements(yard, name):
    """A copy of a state this large would be a kernel of its own, which is counted."""
    algorithm, arguments = getattr(algorithms, name), ARGUMENTS[name](270)
    compiled = yard.jit(algorithm)
    compiled(*arguments)
    grown = growth(yard.url)
    compiled(*arguments)
    assert grown("kernel_runs_total", op="copy") < 12


@pytest.mark.heavy
def test_attention_to_a_cache_that_grows_stays_in_c(yard):
    def decoded(x):
        cache = x.copy()
        for n in range(1, len(x)):
            scores = cache[n : n + 1] @ cache[:n].T
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            cache[n] += (weights / weights.sum(axis=-1, keepdims=True) @ cache[:n])[0] / n
        return cache

    compiled, x = yard.jit(decoded), matrix(150)[:, :24]
    compiled(x)
    grown = growth(yard.url)
    assert_close(compiled(x), decoded(x))
    assert grown("kernel_runs_total", op="attention") >= 148
    assert grown("kernel_runs_total") < 2 * 150  # Python would run each of the other steps too


def written(x, i, j):
    def step(_, x):
        x[i, j] = 5
        return x

    return for_each(0, 2, step, x.copy())


def read(x, i, j):
    return for_each(0, 2, lambda _, total: total + x[i, j], 0.0)


def measured(x, i, j):
    return for_each(0, 2, lambda k, total: total + x[i, : k + 1].sum() + x[:k, j].sum(), 0.0)


@pytest.mark.parametrize("function", quick_at_first(1, [written, read, measured]))
def test_each_index_is_checked_against_its_own_axis(yard, function):
    x, compiled = np.arange(12.0).reshape(3, 4), yard.jit(function)
    for i, j in [(2, 3), (-3, -4), (-1, 0)]:
        assert_close(compiled(x, np.array(i), np.array(j)), function(x, i, j))
    for i, j, length in [(3, 0, 3), (-4, 0, 3), (0, 4, 4), (1, -5, 4), (2**62, 0, 3)]:
        with pytest.raises(IndexError, match=f"length {length}"):
            compiled(x, np.array(i), np.array(j))


@pytest.mark.heavy
def test_a_counter_that_outgrows_a_narrow_integer_is_an_error(yard):
    def filled(x):
        def step(i, x):
            x[i] = i
            return x

        return for_each(0, x.shape[0], step, x.copy())

    assert_close(yard.jit(filled)(np.zeros(128, np.int8)), np.arange(128, dtype=np.int8))
    with pytest.raises(OverflowError, match="does not fit in int8"):
        yard.jit(filled)(np.zeros(129, np.int8))


@pytest.mark.heavy
def test_a_length_that_only_python_can_compute(yard):
    def spreads(x):
        def step(i, total):
            xp, seen = x.__array_namespace__(), x[:i]
            part = seen[: xp.astype(xp.asarray(seen.shape[0]) * 0.7, np.int64)]
            return total + np.exp(np.sin(part) - np.sin(part).max()).sum()

        return for_each(3, 40, step, 0.0)

    assert_close(yard.jit(spreads)(vector(40)), spreads(vector(40)))


@pytest.mark.heavy
def test_an_error_gives_a_length_that_the_loop_measured(yard):
    def late(x):
        return for_each(3, 9, lambda i, total: total + x[:i][(i - 2) * 2], 0.0)

    with pytest.raises(IndexError, match="length 4"):
        yard.jit(late)(vector(9))


@pytest.mark.heavy
@pytest.mark.parametrize("bound", [2**63 - 1, -(2**63), 2**40])
def test_a_slice_clamps_any_bound(yard, bound):
    def sums(x, bounds):
        return for_each(0, 4, lambda i, total: total + x[bounds[i] :].sum(), 0.0)

    arguments = vector(9), np.array([3, -4, bound, 2])
    assert_close(yard.jit(sums)(*arguments), sums(*arguments))


@pytest.mark.heavy
@pytest.mark.parametrize("length", [2**40, 2**61])
def test_a_step_that_needs_too_much_memory_is_refused(yard, length):
    def sums(lengths):
        def step(i, total):
            ones = lengths.__array_namespace__().ones(lengths[i])
            return total + np.cumsum(ones)[::2].sum()

        return for_each(0, 2, step, 0.0)

    assert yard.jit(sums)(np.array([4, 10**5])) == 4 + (10**5 // 2) ** 2
    with pytest.raises(opyard.LimitExceeded):
        yard.jit(sums)(np.array([4, length]))


EXPRESSIONS = [
    lambda x: x.sum(),
    lambda x: x.sum(axis=0).max(),
    lambda x: x.argmax(axis=0).sum() + (x[:, 0] @ x > 0).sum(),
    lambda x: x.min(axis=1).sum(),
    lambda x: x.argmax() + x.T.argmin(),
    lambda x: (x > 0).any(axis=1).sum() + (x < 2).all(),
    lambda x: (x - x.max(axis=1, keepdims=True)).min(),
    lambda x: np.cumsum(x, axis=1)[:, -1].max(),
    lambda x: np.where(x > 1, -x, x)[::-1, 0][0],
]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(18))
def test_inline_nests_of_any_size(yard, seed):
    """The numbers are small integers, so each result is exact."""
    rng, expression = random.Random(seed), EXPRESSIONS[seed % len(EXPRESSIONS)]
    dtype = rng.choice([np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.int64])
    x = np.random.default_rng(seed).integers(-2, 3, (5, 40)).astype(dtype)

    def corners(x):
        def step(i, found):
            found[i] = expression(x[: 1 + i % 5, : i + 1])
            return found

        return for_each(0, 40, step, np.zeros_like(x[0], np.float64))

    assert_close(yard.jit(corners)(x), corners(x), 0)


@pytest.mark.heavy
def test_threads_share_nests_whose_sizes_come_from_data(yard):
    def steps(x):
        def step(i, x):
            corner = x[: 90 * i, i:]
            x[0, i:] = corner.sum(axis=0) % 5
            x[: 90 * i, 0] = corner.max(axis=1) + corner.argmin(axis=1) % 3
            x[: 90 * i, i:] = (corner + np.cumsum(corner, axis=1)) % 7
            return x

        return for_each(1, 5, step, x.copy())

    x = np.random.default_rng(0).integers(9, size=(370, 530)).astype(np.float32)
    assert_close(yard.jit(steps)(x), steps(x), 0)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(40))
def test_random_reads_and_writes_at_integers_and_slices(yard, seed):
    def program(x):
        rng = random.Random(seed)

        def key(kinds):
            numbers = [rng.randrange(-4, 4) for _ in kinds]
            return lambda i: tuple(kind(i, n) for kind, n in zip(kinds, numbers, strict=True))

        def statement():
            kinds = rng.choices([*INTEGERS, *SLICES], k=rng.randint(1, 3))
            others = [each if each in SLICES else rng.choice(INTEGERS) for each in kinds]
            return key(kinds), key(others), rng.randrange(3)

        statements = [statement() for _ in range(3)]

        def step(i, x):
            for target, source, how in statements:
                if how == 0:
                    x[target(i)] = i
                elif how == 1:
                    x[target(i)] = x[source(i)]
                else:
                    x[target(i)] += x[source(i)] % 3
            return x

        return for_each(0, 6, step, x.copy())

    x = np.arange(120, dtype=np.int32 if seed % 2 else np.float32).reshape(4, 5, 6)
    assert_close(yard.jit(program)(x), program(x), 0)


INTEGERS = [lambda i, n: (i + n) % 4, lambda i, n: (i + n) % 4 - 4, lambda _, n: n]
SLICES = [lambda *_: slice(None), lambda *_: slice(1, None, 2), lambda i, _: slice(i)]
