"""A plan for symbolic lengths gives the bits of a plan for just those lengths, and NumPy's values.
Lengths within its guards are neither planned nor compiled for."""

import itertools
import random

import numpy as np
import pytest

import opyard
from control.graphs import Nodes, Uploaded, graph, in_numpy, region
from opyard._core.wire.literals import as_literal
from support.metrics import growth
from support.models import assert_matches, load, model, normal
from support.ops_values import filled, leaves, mapped, ordinary
from support.ops_ways import OPS
from support.oracles import ORACLES

FEW = [(5, 7), (0, 3), (1, 1), (6, 6), (2, 1), (3, 0), (17, 64), (130, 3), (65, 257)]
EDGES = [0, 1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 17, 31, 33, 48, 63, 64, 65, 127, 129, 256, 257, 513]
MANY = [
    *zip(EDGES, EDGES, strict=True),
    *itertools.pairwise(EDGES),
    *itertools.pairwise(EDGES[::-1]),
]
MANY += [*zip(EDGES, EDGES[::-1], strict=True), (3, 4097), (4097, 3), (1030, 40), (24, 1100)]
_TWINS = itertools.count()


def recurrence(g, x, w):
    def step(g, h, row, w):
        return [new := g.tanh(g.add(g.multiply(g.matmul(h, w), 0.05), row)), new]

    results = g.scan([g.sum(w, axis=0), x, w], region(step), 1, 1, reverse=True)
    return [next(results), next(results)]


def positives(g, x):
    return g.take(x, next(g.nonzero(g.greater(x, 0))), axis=0)


FUNCTIONS = {
    "rows": (lambda g, x, b: g.sum(g.exp(g.add(x, b)), axis=1), "nm m"),
    "product": (lambda g, x, w, b: g.maximum(g.add(g.matmul(x, w), b), 0), "nm mn n"),
    "selection": (lambda g, x, y: g.multiply(positives(g, x), g.sum(positives(g, y))), "n m"),
    "columns": (lambda g, x: g.sum(x, axis=0), "nm"),
    "everything": (lambda g, x: g.sum(g.multiply(x, x)), "nm"),
    "gram": (lambda g, x: g.matmul(g.matrix_transpose(x), x), "nm"),
    "vector": (lambda g, x, v: g.matmul(x, v), "nm m"),
    "batched": (lambda g, x, w: g.matmul(x, w), "3nm m8"),
    "differences": (
        lambda g, x: g.subtract(g.slice(x, [[1, None, None]]), g.slice(x, [[None, -1, None]])),
        "nm",
    ),
    "strided": (lambda g, x: g.negative(g.slice(x, [[None, None, -2], [3, 40, 3]])), "nm"),
    "flattened": (lambda g, x: g.exp(g.reshape(g.matrix_transpose(x), [-1])), "nm"),
    "joined": (lambda g, x, y: g.cumulative_sum(g.concat([x, y, x]), axis=0), "n m"),
    "counted": (lambda g, x: g.multiply(g.arange(g.length(x, 1)), g.length(x)), "nm"),
    "recurrence": (recurrence, "nm mm"),
}
QUICK = ["rows", "product", "selection"]


def opened(door, document, ranks):
    """Every length is symbolic from the first call on."""
    return Uploaded(door, document, open_axes=[list(range(rank)) for rank in ranks])


def static(door, document_named):
    """A graph whose nodes have new names is planned afresh."""
    return Uploaded(door, document_named(f"twin{next(_TWINS)}."))


def arguments_for(axes, n, m):
    lengths = {"n": n, "m": m, "3": 3, "8": 8}
    return [normal(*map(lengths.get, each), seed=at) for at, each in enumerate(axes.split())]


def assert_same_bits(found, expected, note):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y, note, strict=True)


@pytest.mark.parametrize(
    ("name", "lengths", "fuse"),
    [
        *((name, FEW, True) for name in QUICK),
        *(
            pytest.param(name, MANY, fuse, marks=pytest.mark.heavy)
            for name in FUNCTIONS
            for fuse in (True, False)
        ),
    ],
    ids=lambda each: len(each) if isinstance(each, list) else each,
)
def test_a_function_at_many_lengths(door, name, lengths, fuse):
    function, axes = FUNCTIONS[name]
    symbolic = opened(door, graph(function), map(len, axes.split()))
    for n, m in lengths:
        if "mm" in axes and m > 1000:
            continue
        arguments, note = arguments_for(axes, n, m), f"{n=}, {m=}"
        found = symbolic(*arguments, fuse=fuse)
        twin = static(door, lambda prefix: graph(function, prefix))
        assert_same_bits(found, twin(*arguments, fuse=fuse), note)
        exact = in_numpy(graph(function), *(each.astype(np.float64) for each in arguments))
        for x, y in zip(found, exact, strict=True):
            tolerance = 1e-4 * max(np.abs(y).max(initial=0), 1)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, err_msg=note)


def literal(value):
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    return value if isinstance(value, dict) else as_literal(value)


def calling(name, sample):
    def named(prefix):
        nodes = Nodes(prefix)
        args, kwargs = mapped(lambda _: nodes.input(), tuple(sample))
        call = nodes.call(name, *literal(args), **{key: literal(x) for key, x in kwargs.items()})
        return nodes.giving({"ref": call["ref"].replace("/out", "/*")})

    return named


def outcome(run, arrays, **options):
    try:
        return run(*arrays, **options)
    except opyard.InvalidCall as error:
        return type(error)


def resized(sample, old, new):
    def change(x):
        shape = [new if n == old else n for n in x.shape]
        return opyard.Spec(shape, x.dtype) if isinstance(x, opyard.Spec) else x

    return mapped(change, tuple(sample))


@pytest.mark.heavy
@pytest.mark.parametrize("name", sorted(OPS))
def test_an_op_whose_samples_get_other_lengths(door, name):
    """A length may then be one that the op refuses, which both plans must do."""
    rng, dtypes = random.Random(0), [np.dtype(each) for each in ("float32", "int64", "uint32")]
    samples = next(filter(None, (list(OPS[name].sample_rule(each)) for each in dtypes)), [])
    small = [each for each in samples if sum(x.size for x in leaves(tuple(each))) < 3000]
    for sample in rng.sample(small, min(len(small), 4)):
        specs, named = leaves(tuple(sample)), calling(name, sample)
        symbolic = opened(door, named("n"), [each.ndim for each in specs])
        lengths = sorted({n for each in specs for n in each.shape if n > 1})
        changes = [(n, new) for n in lengths for new in (n + 1, 2 * n, 0, 1, 2, lengths[0], 35)]
        for old, new in [(0, 0), *changes]:
            args, kwargs = filled(resized(sample, old, new), ordinary)
            arrays, note = leaves((args, kwargs)), f"{sample} with {new} for {old}"
            found = outcome(symbolic, arrays, fuse=False)
            expected = outcome(static(door, named), arrays, fuse=False)
            if isinstance(found, type) or isinstance(expected, type):
                assert found is expected, note
            else:
                assert_same_bits(found, expected, note)
                if all(each.size for each in arrays):
                    ORACLES[name].check(tuple(found), args, kwargs, note)


@pytest.mark.cpu
@pytest.mark.parametrize("name", QUICK)
def test_new_lengths_within_the_guards_are_neither_planned_nor_compiled(server, door, name):
    function, axes = FUNCTIONS[name]
    run = Uploaded(door, graph(function, "fresh"))
    for n, m in [(70, 90), (72, 93), (74, 95)]:
        run(*arguments_for(axes, n, m))
    grown = growth(server.url)
    for n in range(75, 88):
        arguments = arguments_for(axes, n, n + 21)
        (found,), (expected,) = run(*arguments), in_numpy(graph(function), *arguments)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert (grown("plannings_total"), grown("compiles_total")) == (0, 0)
    run(*arguments_for(axes, 1, 1))
    assert grown("plannings_total")


def test_a_resident_view_has_symbolic_strides(yard):
    function, whole = yard.jit(lambda x: (x * 2).sum(axis=1)), np.arange(30 * 40.0).reshape(30, 40)
    resident = yard.put(whole)
    for key in np.s_[:4, :6], np.s_[:5, :7], np.s_[::2, ::3], np.s_[::3, ::2], np.s_[1::4, ::-5]:
        for view in (lambda x: x[key], lambda x: x[key].T):  # noqa: B023
            np.testing.assert_array_equal(function(view(resident)), (view(whole) * 2).sum(axis=1))


def test_two_dimensions_of_a_model_share_a_name_and_differ(yard):
    proto = model(
        """(float[n, 3] x, float[n, 3] y) => (float[k, 3] joined, float[n, n] products) {
            joined = Concat<axis = 0>(x, y)
            t = Transpose(y)
            products = MatMul(x, t)
        }"""
    )
    op = load(yard.using(fuse=False), proto)
    for first, second in [(4, 4), (5, 5), (5, 2), (3, 6), (1, 4), (7, 7), (2, 0)]:
        assert_matches(op, proto, normal(first, 3), normal(second, 3, seed=1))
