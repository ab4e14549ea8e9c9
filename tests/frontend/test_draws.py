"""The server's draws have the types of the generators' own, and SciPy's distributions."""

import itertools
import random

import numpy as np
import pytest
from scipy import stats

import opyard

N = 4000
LEAST_P = 1e-4
GENERATOR, LEGACY, PYTHON = np.random.Generator, np.random.RandomState, random.Random
LAWS = [
    ("random", (), stats.uniform()),
    ("uniform", (-2.0, 3.0), stats.uniform(-2, 5)),
    ("normal", (1.0, 2.0), stats.norm(1, 2)),
    ("exponential", (3.0,), stats.expon(scale=3)),
    ("lognormal", (1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    ("laplace", (1.0, 2.0), stats.laplace(1, 2)),
    ("logistic", (1.0, 2.0), stats.logistic(1, 2)),
    ("gumbel", (1.0, 2.0), stats.gumbel_r(1, 2)),
    ("rayleigh", (2.0,), stats.rayleigh(scale=2)),
    ("pareto", (3.0,), stats.lomax(3)),
    ("power", (3.0,), stats.powerlaw(3)),
    ("weibull", (1.5,), stats.weibull_min(1.5)),
    ("standard_cauchy", (), stats.cauchy()),
    ("triangular", (1.0, 2.0, 5.0), stats.triang(0.25, 1, 4)),
    *(("gamma", (a, 2.0), stats.gamma(a, scale=2)) for a in (0.05, 1.0, 300.0)),
    *(("beta", pair, stats.beta(*pair)) for pair in ((0.3, 0.4), (2.0, 5.0))),
    ("chisquare", (3.0,), stats.chi2(3)),
    ("noncentral_chisquare", (3.0, 4.0), stats.ncx2(3, 4)),
    ("f", (5.0, 7.0), stats.f(5, 7)),
    ("noncentral_f", (5.0, 7.0, 30.0), stats.ncf(5, 7, 30)),
    ("standard_t", (3.0,), stats.t(3)),
    ("wald", (2.0, 3.0), stats.invgauss(2 / 3, scale=3)),
    *(("vonmises", (0.0, kappa), stats.vonmises(kappa)) for kappa in (1e-9, 0.5, 40.0)),
    ("geometric", (0.3,), stats.geom(0.3)),
    ("zipf", (2.5,), stats.zipf(2.5)),
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.3, 9.9, 10.0, 5e4)),
    *(("binomial", x, stats.binom(*x)) for x in ((1, 0.5), (30, 0.8), (20, 0.5), (10**6, 0.7))),
    ("negative_binomial", (3.5, 0.2), stats.nbinom(3.5, 0.2)),
    *(("integers", x, stats.randint(*x)) for x in ((-3, 4), (-(2**62), 2**61))),
]


def method(name, source=GENERATOR):
    """Of a new generator, from outside the function."""
    return getattr(np.random.default_rng(1) if source is GENERATOR else source(1), name)


def sampled(yard, name, *args, source=GENERATOR, **kwargs):
    draw = method(name, source)
    return yard.jit(lambda: draw(*args, **kwargs))()


def assert_follows(numbers, law):
    """A count is spread over its step of the distribution, which then makes it uniform too."""
    levels = law.cdf(numbers)
    if hasattr(law, "pmf"):
        levels -= law.pmf(numbers) * np.random.default_rng(0).random(len(numbers))
    assert stats.kstest(levels, "uniform").pvalue > LEAST_P


@pytest.mark.parametrize(("name", "parameters", "law"), LAWS, ids=[x[0] for x in LAWS])
def test_a_distribution_with_traced_parameters(unfused, name, parameters, law):
    draw = method(name)
    numbers = unfused.jit(lambda *given: draw(*given, size=N))(*map(np.array, parameters))
    assert numbers.dtype == draw(*parameters, size=1).dtype
    assert_follows(numbers, law)


@pytest.mark.heavy
@pytest.mark.parametrize("at", [14, 31, 32, 36])
def test_generated_code_follows_it_closely(yard, at):
    name, parameters, law = LAWS[at]
    assert_follows(sampled(yard, name, *parameters, size=200_000), law)


PYTHON_LAWS = [
    ("uniform", (3, 1), stats.uniform(1, 2)),
    ("gauss", (1, 2), stats.norm(1, 2)),
    ("lognormvariate", (0, 0.5), stats.lognorm(0.5)),
    ("expovariate", (4,), stats.expon(scale=0.25)),
    ("gammavariate", (2, 3), stats.gamma(2, scale=3)),
    ("paretovariate", (3,), stats.pareto(3)),
    ("weibullvariate", (2, 3), stats.weibull_min(3, scale=2)),
    ("triangular", (1, 5, 2), stats.triang(0.25, 1, 4)),
    ("randint", (1, 6), stats.randint(1, 7)),
    ("randrange", (5, 1, -1), stats.randint(2, 6)),
    ("getrandbits", (3,), stats.randint(0, 8)),
    ("choice", ([2, 3, 4],), stats.randint(2, 5)),
]


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "args", "law"), PYTHON_LAWS, ids=[x[0] for x in PYTHON_LAWS])
def test_each_step_of_a_loop_draws_afresh(unfused, name, args, law):
    draw = method(name, PYTHON)
    assert_follows(np.array(unfused.jit(lambda: [draw(*args) for _ in range(150)])()), law)


def described(result):
    if isinstance(result, list | tuple):
        return type(result)(map(described, result))
    return (result.shape, result.dtype) if isinstance(result, np.ndarray) else type(result)


@pytest.mark.heavy
def test_results_have_the_generators_own_types(unfused):
    table = np.arange(12, dtype=np.int16).reshape(3, 4)
    calls = [
        (GENERATOR, "random", (), {}),
        (GENERATOR, "random", ((2, 3), np.float32), {}),
        (GENERATOR, "standard_gamma", (2, 3), {"dtype": "float32"}),
        (GENERATOR, "normal", (table, [1, 2, 3, 4]), {}),
        (GENERATOR, "poisson", (), {}),
        (GENERATOR, "integers", (5,), {}),
        (GENERATOR, "integers", (0, 255, 3, np.uint8, True), {}),
        (GENERATOR, "integers", (2**64,), {"dtype": np.uint64, "size": 2}),
        (GENERATOR, "integers", ([1, 2], 9), {}),
        (GENERATOR, "integers", (2,), {"dtype": bool, "size": 2}),
        (GENERATOR, "choice", (5,), {}),
        (GENERATOR, "choice", ([1.5, 2.5],), {}),
        (GENERATOR, "choice", (table, (2, 2)), {"axis": 1, "replace": False}),
        (GENERATOR, "permutation", (table,), {}),
        (GENERATOR, "permuted", (table,), {"axis": 1}),
        (GENERATOR, "multinomial", ([3, 4], [0.5, 0.25, 0.25]), {}),
        (GENERATOR, "dirichlet", ([1, 2],), {}),
        (LEGACY, "rand", (), {}),
        (LEGACY, "randn", (2, 3), {}),
        (LEGACY, "randint", (4,), {}),
        (LEGACY, "permutation", (4,), {}),
        (LEGACY, "multivariate_normal", ([0, 1], np.eye(2), 3), {}),
        (PYTHON, "choice", ([(0, 1.0), (1, 0.0)],), {}),
        (PYTHON, "choice", (table,), {}),
        (PYTHON, "sample", (range(3, 9), 2), {}),
        (PYTHON, "choices", ([0.5, 1.5], [1, 3]), {"k": 2}),
    ]

    for source, name, args, kwargs in calls:
        found = sampled(unfused, name, *args, source=source, **kwargs)
        assert described(found) == described(method(name, source)(*args, **kwargs)), name


def test_choices_follow_their_weights(unfused):
    p = np.array([0.5, 0.0, 0.3, 0.2])
    assert_follows(sampled(unfused, "choice", 4, N, p=p), stats.rv_discrete(values=(range(4), p)))

    choice = method("choice", LEGACY)
    found = unfused.jit(lambda: np.array([choice(4, 2, False, p) for _ in range(400)]))()
    ways = list(itertools.permutations((0, 2, 3), 2))
    counts = [(found == each).all(axis=1).sum() for each in ways]
    assert (
        stats.chisquare(counts, [400 * p[a] * p[b] / (1 - p[a]) for a, b in ways]).pvalue > LEAST_P
    )


def test_every_order_is_as_likely(unfused):
    rows = sampled(unfused, "permuted", np.tile([0, 1, 2], (N, 1)), axis=1)
    orders, counts = np.unique(rows, axis=0, return_counts=True)
    assert list(map(tuple, orders)) == list(itertools.permutations(range(3)))
    assert stats.chisquare(counts).pvalue > LEAST_P

    original = np.arange(40).reshape(20, 2)
    for x in (unfused.put(original), original.copy()):
        sampled(unfused, "shuffle", x)
        assert sorted(x.tolist()) == original.tolist() != x.tolist()


@pytest.mark.heavy
def test_vectors_have_their_marginals_and_their_sums(unfused):
    cov = np.array([[2.0, -1.0], [-1.0, 3.0]])
    normal = sampled(unfused, "multivariate_normal", [1, 2], cov, N)
    assert_follows(normal[:, 0], stats.norm(1, np.sqrt(2)))
    assert_follows(normal.sum(axis=1), stats.norm(3, np.sqrt(cov.sum())))
    counts = sampled(unfused, "multinomial", 50, [0.1, 0.6, 0.3], N)
    assert (counts.sum(axis=1) == 50).all()
    assert_follows(counts[:, 1], stats.binom(50, 0.6))
    assert_follows(sampled(unfused, "dirichlet", [1, 2, 3], N)[:, 1], stats.beta(2, 4))


@pytest.mark.parametrize(
    ("name", "function", "good", "bad"),
    [
        ("normal", lambda t: (0, t), 0.0, -1.0),
        ("poisson", lambda t: (t,), 0.0, np.nan),
        ("binomial", lambda t: (3, t), 1.0, 1.5),
        ("integers", lambda t: (2, t // 1), 3.0, 2.0),
        ("choice", lambda t: (2, 1, True, [t, 0.5]), 0.5, 0.4),
    ],
)
def test_a_bad_parameter_raises_in_the_call_that_has_it(unfused, name, function, good, bad):
    draw = method(name)
    jitted = unfused.jit(lambda t: draw(*function(t)))
    jitted(good)
    with pytest.raises(ValueError, match=r"<|>|sum"):
        jitted(bad)


def test_what_is_not_offered_is_refused(unfused):
    with pytest.raises(opyard.InvalidCall, match=r"Generator\.bytes"):
        sampled(unfused, "bytes", 4)
    with pytest.raises(opyard.InvalidCall, match="only among numbers"):
        sampled(unfused, "choice", ["a", "b"], source=PYTHON)
