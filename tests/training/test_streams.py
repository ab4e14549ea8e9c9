"""Each draw in a function has a stream of its own, unless it names one."""

import json
from pathlib import Path

import numpy as np
import pytest

import opyard
from opyard_service.plugin import INTEGERS, Library, Spec, sample, xp
from support import random_oracles as oracle
from support.servers import server_thread

SEED = np.int64(7)
STORED = Path(__file__).with_name("stored_draws.json")
"""Records of two ops, as exports hold them: `pair` draws twice, and `twice` calls it twice. Those
in `shared` are from 0.1.0, whose draws all had stream 0. The file is never changed."""


def nth(count):
    return 2**62 + count if count else 0


def assert_streams(drawn, streams):
    np.testing.assert_array_equal(drawn, [oracle.random_uniform(7, 3, stream=n) for n in streams])


@pytest.fixture(scope="module")
def own(yard):
    """A client, whose ops in these namespaces are removed afterwards."""
    yield yard.using(fuse=False)
    names = [name for name in yard.ops if name.split(".")[0] in ("streams", "shared", "counted")]
    for name in sorted(names, key=lambda name: not name.endswith("twice")):
        yard.remove_op(name)


def test_the_sum_of_sixteen_draws_has_a_deviation_of_four(yard):
    total = yard.jit(lambda seed: sum(yard.ops.random_normal(seed, (10000,)) for _ in range(16)))
    assert total(SEED).std() == pytest.approx(4, abs=0.1)
    np.testing.assert_array_equal(total(SEED), total(SEED))


def test_the_three_ops_share_one_counter(unfused):
    def draws(ops, seed, streams):
        return (
            ops.random_integers(seed, 3, 0, 2**40, stream=streams[0]),
            ops.random_normal(seed, 3, "float32", stream=streams[1]),
            ops.random_uniform(seed, 3, stream=streams[2]),
        )

    found = unfused.jit(lambda seed: draws(unfused.ops, seed, [None] * 3))(SEED)
    np.testing.assert_equal(found, draws(oracle, 7, [nth(0), nth(1), nth(2)]))


@pytest.mark.parametrize(
    ("given", "streams"),
    [
        ([None, 1, None, 2, 1], [0, 1, nth(1), 2, 1]),
        ([1, None], [1, 0]),
        ([0, None, 0], [0, nth(1), 0]),
    ],
)
def test_a_stream_that_is_given_is_kept_apart(unfused, given, streams):
    def draws(seed):
        return [unfused.ops.random_uniform(seed, 3, stream=each) for each in given]

    assert_streams(unfused.jit(draws)(SEED), streams)


def test_the_count_goes_on_through_nested_functions_and_measured_shapes(unfused):
    inner = unfused.jit(lambda seed: unfused.ops.random_uniform(seed, 3))

    def outer(seed):
        first = inner(seed)
        return first, inner(seed)[first >= 0], inner(seed)

    assert_streams(unfused.jit(outer)(SEED), map(nth, range(3)))
    assert_streams([inner(SEED)], [0])


def test_each_call_of_a_registered_op_draws_anew(own):
    def body(seed, stream=5):
        draw = own.ops.random_uniform
        return draw(seed, 3), draw(seed, 3, stream=stream), draw(seed, 3)

    three = own.register_op("streams.three", body)
    twice = own.register_op("streams.twice", lambda seed: (*three(seed), *three(seed)))
    expected = [each for n in range(0, 8, 2) for each in (nth(n), 5, nth(n + 1))]
    assert_streams(three(SEED), expected[:3])
    assert_streams(twice(SEED), expected[:6])
    assert_streams(own.jit(lambda s: (*three(s), *twice(s), *three(s)))(SEED), expected)
    after = own.jit(lambda s: (*three(s, stream=0), own.ops.random_uniform(s, 3)))
    assert_streams(after(SEED), [0, 0, nth(1), nth(2)])


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_gradient_has_the_masks_of_its_forward_pass(own, micro_batches):
    def scaled(x, seed):
        return x * own.ops.random_uniform(seed, 3)

    op = own.register_op("streams.scaled", scaled)
    constant = own.register_op("streams.constant", scaled, no_grad=True)

    def loss(w, x, seed):
        return (op(scaled(op(w * x, seed), seed), seed) + constant(w * x, seed)).sum()

    cut = own.jit(opyard.value_and_grad(loss), micro_batches=micro_batches, batch_args=1)
    value, gradient = cut(np.ones(3), np.ones((4, 3)), SEED)
    *masks, last = (oracle.random_uniform(7, 3, stream=nth(n)) for n in range(4))
    np.testing.assert_allclose(gradient, 4 * np.prod(masks, axis=0))
    np.testing.assert_allclose(value, gradient.sum() + 4 * last.sum())


def test_a_graph_over_rest_counts_its_draws(rest):
    draws = [{"name": name, "op": "random_uniform", "args": [7, 3]} for name in "ab"]
    outputs = [{"name": f"{n}_out", "op": "output", "args": [{"ref": f"{n}/out"}]} for n in "ab"]
    graph = rest.post("/v1/graphs", json={"version": 1, "nodes": draws + outputs}).json()["id"]
    reply = rest.post(f"/v1/graphs/{graph}/run", json={"args": []}).json()
    assert_streams([each["data"] for each in reply["outputs"]], [0, nth(1)])


def test_a_stored_op_keeps_its_numbers_until_it_is_replaced(own):
    own._caller.request(
        "POST /v1/registry", {"records": json.loads(STORED.read_text()), "arrays": []}
    )
    assert_streams(own.ops["counted.twice"](SEED), map(nth, range(4)))
    assert_streams(own.ops["shared.twice"](SEED), [0] * 4)
    pair = own.ops["shared.pair"]
    assert_streams(own.jit(lambda s: (*pair(s), *pair(s)))(SEED), [0, 0, nth(1), nth(1)])

    def body(seed):
        return own.ops.random_uniform(seed, 3), own.ops.random_uniform(seed, 3)

    assert_streams(own.register_op("shared.pair", body)(SEED), [0, 0])
    assert_streams(own.register_op("shared.pair", body, replace=True)(SEED), [0, nth(1)])
    assert_streams(own.ops["shared.twice"](SEED), [0] * 4)


def test_each_call_of_a_plugins_op_draws_anew(data_dir):
    library = Library()

    @library.op(
        "noise.pair", draws=True, dtypes=INTEGERS, sample_rule=lambda d: [sample(Spec((), d))]
    )
    def pair(seed: Spec) -> Spec:
        return Spec((2, 3), "float64")

    @library.expander(pair)
    def by_stacking(seed):
        return xp.stack([xp.random_uniform(seed, 3), xp.random_uniform(seed, 3)])

    with server_thread(data_dir, library) as (url, _), opyard.connect(url) as yard:
        op = yard.using(fuse=False).ops["noise.pair"]
        drawn = yard.using(fuse=False).jit(lambda seed: np.vstack([op(seed), op(seed)]))(SEED)
    assert_streams(drawn, map(nth, range(4)))
