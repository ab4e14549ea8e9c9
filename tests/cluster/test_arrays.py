"""Sharded arrays: how they come, lie, convert and go."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.clusters import boxings, described, normal

pytestmark = pytest.mark.heavy

X = np.arange(42.0).reshape(7, 6)


def partial(yard, x, placement):
    others = [np.full_like(x, at) for at in placement[1:]]
    return yard.using(device="cluster").jit(
        lambda parts: yard.ops.join_shards(parts, "P", placement), out="resident"
    )([x - sum(others), *others])


def lying(yard, x, sbp, placement):
    return partial(yard, x, placement) if sbp == "P" else yard.put(x, sbp=sbp, placement=placement)


def test_the_server_lists_its_workers(server):
    workers = described(server)["workers"]
    assert [(each["id"], each["device"], each["threads"]) for each in workers] == [
        (id, "cpu", 1) for id in range(3)
    ]
    assert len({server.process.pid, *(each["pid"] for each in workers)}) == 4


@pytest.mark.parametrize(
    ("sbp", "shapes"),
    [
        ("S(0)", [(3, 2), (2, 2), (2, 2)]),
        ("S(-1)", [(7, 1), (7, 1), (7, 0)]),
        ("B", [(7, 2)] * 3),
    ],
)
@pytest.mark.parametrize("transport", ["stream", "http"])
def test_the_first_workers_take_the_extra_rows(server, transport, sbp, shapes):
    with opyard.connect(server.url, transport=transport) as yard:
        a = yard.put(X[:, :2], sbp=sbp)
        assert (a.shape, a.device, a.placement) == ((7, 2), "cluster", (0, 1, 2))
        assert list(a.shard_shapes) == shapes
        assert_array_equal(a.numpy(), X[:, :2], strict=True)


def test_rest_puts_a_sharded_tensor_and_reads_each_shard(rest):
    put = rest.post("/v1/tensors", json={"data": X.tolist(), "sbp": "S(0)", "placement": [2, 0]})
    path = f"/v1/tensors/{put.json()['id']}"
    assert (put.json()["sbp"], put.json()["placement"]) == ("S(0)", [2, 0])
    assert rest.get(f"{path}/shards/1").json()["data"] == X[4:].ravel().tolist()
    assert rest.get(path).json()["data"] == X.ravel().tolist()
    assert rest.get(f"{path}/shards/2").status_code == 404


@pytest.mark.parametrize("places", [[(0, 1, 2)] * 2, [(0, 1), (2, 1)], [(2,), (0, 1, 2)]], ids=str)
@pytest.mark.parametrize("source", ["S(0)", "S(1)", "B", "P"])
def test_every_conversion_keeps_the_values(yard, source, places):
    a = lying(yard, X, source, places[0])
    for goal in ("S(0)", "S(1)", "B"):
        b = a.to_sbp(goal, places[1])
        assert (b.sbp, b.placement) == (goal, places[1])
        assert_array_equal(b.numpy(), X, strict=True)


@pytest.mark.parametrize("goal", ["B", "S(0)", "S(2)"])
def test_an_empty_array_keeps_its_other_lengths_through_boxing(yard, goal):
    x = np.empty((0, 5, 4))
    assert_array_equal(yard.put(x, sbp="S(1)").to_sbp(goal).numpy(), x, strict=True)


@pytest.mark.parametrize("k", [2, 3])
def test_conversions_move_the_bytes_of_the_textbook(yard, k):
    x, placement = normal(12, 6), tuple(range(k))
    t = x.nbytes
    costs = {
        ("S(0)", "S(0)"): [],
        ("B", "S(1)"): [("slice", 0)],
        ("S(0)", "S(1)"): [("all-to-all", t * (k - 1) // k)],
        ("S(1)", "B"): [("all-gather", t * (k - 1))],
        ("P", "S(0)"): [("reduce-scatter", t * (k - 1))],
        ("P", "B"): [("all-reduce", 2 * t * (k - 1))],
    }
    for (source, goal), expected in costs.items():
        a = lying(yard, x, source, placement)
        plan = yard.jit(lambda a, goal: a.to_sbp(goal)).explain(a, goal)
        assert boxings(plan) == expected
        assert plan.bytes_moved == sum(nbytes for _, nbytes in expected)


def test_partial_sums_of_halves_are_held_in_float32(yard):
    x = np.array([40000, 40000, 1000, 1000, -40000, -40000], np.float16)
    total = yard.put(x, sbp="S(0)").sum()
    assert (total.sbp, total.dtype) == ("P", np.float16)
    assert float(total) == 2000
    assert float(yard.put(np.ones(1000, ml_dtypes.bfloat16), sbp="S(0)").sum()) == 1000


def test_bools_are_never_partial(yard):
    a = yard.put(X, sbp="S(0)")
    found = (a > 40).any()
    assert (found.sbp, bool(found), bool((a > 0).all())) == ("B", True, False)


def test_creation_makes_shards_in_place(yard):
    sharded = yard.using(sbp="S(0)")
    for name, args in [("zeros", [(7, 6)]), ("full", [(7, 6), 1.5]), ("arange", [3, 50, 4])]:
        made = getattr(sharded.xp, name)(*args)
        assert made.sbp == "S(0)"
        assert_array_equal(made.numpy(), getattr(np, name)(*args), strict=True)
    plan = sharded.jit(lambda: yard.ops.arange(3 * 2**20), out="resident").explain()
    assert (plan.bytes_moved, plan.tasks) == (0, 3)
    assert plan.peak_bytes < 1.1 * 8 * 2**20


def test_arrays_move_between_the_server_and_the_cluster(yard):
    a, w = yard.put(X, sbp="S(1)"), yard.put(normal(6, 400))
    assert_array_equal(a.to_device("cpu").numpy(), X)
    assert_array_equal(w.to_sbp("S(1)").numpy(), w.numpy())
    assert_array_equal(yard.put(a, name="cluster.stored").numpy(), X)
    assert_allclose((a @ w.numpy()).numpy(), X @ w.numpy())


def test_indexing_and_writes_are_numpys(yard):
    a, x = yard.put(X, sbp="S(0)"), X.copy()
    for each in (a, x):
        each[2:5] += 100
        each[each > 120] = -1
    assert a.sbp == "S(0)"
    for key in [..., np.s_[::-2, 1], [6, 0, 3], (3, 3), x[:, 0] > 10]:
        assert_array_equal(np.asarray(a[key]), x[key], strict=True)
    with pytest.raises(IndexError):
        a[[7]].numpy()


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"sbp": "S(2)"}, "cannot split an array of 2 axes"),
        ({"sbp": "rows"}, "sbp is 'S.axis.', 'B' or 'P', not 'rows'"),
        ({"sbp": "P"}, "Only a result can be partial"),
        ({"sbp": "S(0)", "placement": [0, 5]}, "no worker 5"),
        ({"placement": [1, 1]}, "names a worker twice"),
        ({"placement": []}, "lists some workers"),
    ],
)
def test_a_bad_sharding_is_refused_with_the_reason(yard, options, told):
    with pytest.raises(opyard.InvalidCall, match=told):
        yard.put(X, **options)


def test_workers_see_a_write_in_place_to_an_array_that_they_were_sent(yard):
    x = yard.using(device="cpu").put(expected := np.ones((512, 1024), np.float32))
    sharded = yard.using(device="cluster", sbp="S(0)").put(expected.copy())
    for row in (3, 500):
        assert_array_equal(x + sharded, expected + 1)
        x[row] = expected[row] = 5
    assert_array_equal(x + sharded, expected + 1)


def test_nothing_converts_into_partial_sums(yard):
    with pytest.raises(opyard.InvalidCall, match="Nothing converts into P"):
        yard.put(X, sbp="S(0)").to_sbp("P")


def test_per_shard_sees_each_shard_as_a_whole(yard):
    a, parts = yard.put(X, sbp="S(0)"), np.array_split(X, 3)
    centred = opyard.per_shard(lambda x: x - x.mean(axis=0))(a)
    assert centred.sbp == "S(0)"
    assert_allclose(centred.numpy(), np.concat([x - x.mean(axis=0) for x in parts]))
    assert_allclose(opyard.per_shard(np.max)(a).numpy(), [x.max() for x in parts])
    firsts = opyard.per_shard(lambda x: x[0], sbp="P")(a)
    assert_allclose(firsts.numpy(), sum(x[0] for x in parts))
    # Shards of 2, 1 and 1 rows are an even split, and those of 6, 4 and 4 must be made one.
    for cut in (lambda x: x[1:], lambda x: np.concat([x, x])):
        assert_array_equal(opyard.per_shard(cut)(a).numpy(), np.concat(list(map(cut, parts))))


def test_per_shard_draws_other_numbers_for_each_shard(yard):
    noisy = opyard.per_shard(lambda x: x + yard.ops.random_uniform(7, x.shape))
    assert len(set(noisy(yard.put(np.zeros(12), sbp="S(0)")).numpy())) == 12


def test_per_shard_works_inside_jit(yard):
    function = yard.jit(lambda x: opyard.per_shard(np.cumsum)((2 * x).to_sbp("S(0)")) + 1)
    a = yard.put(np.arange(6), sbp="B")
    sums = itertools.chain(*map(np.cumsum, np.split(2 * np.arange(6), 3)))
    assert_array_equal(function(a).numpy() - 1, list(sums))


def test_per_shard_is_not_given_a_computed_array_whole(yard):
    a, b = yard.put(X, sbp="S(0)"), yard.put(X, sbp="B")
    total = opyard.per_shard(lambda x, y: x.sum() + y.sum())
    for other in (a, b):
        with pytest.raises(opyard.InvalidCall, match="Settle that with to_sbp"):
            yard.jit(lambda x, y: total(2 * x, y))(a, other)
    sums = np.array([x.sum() for x in np.array_split(X, 3)])
    assert_allclose(yard.jit(lambda x, y: total(x, 2 * y))(a, b).numpy(), sums + 2 * X.sum())
    assert_allclose(yard.jit(lambda x: opyard.per_shard(np.sum)(x.to_sbp("S(0)")))(X), sums)


def test_per_shard_writes_to_shards_and_not_to_what_is_whole(yard):
    def centre(x, count=0):
        x -= x.mean(axis=0)
        count += 1
        return x

    a, count = yard.put(X, sbp="S(0)"), yard.put(np.zeros(1), sbp="B")
    with pytest.raises(opyard.InvalidCall, match="every worker has whole"):
        opyard.per_shard(centre)(a, count)
    with pytest.raises(opyard.InvalidCall, match="every worker has whole"):
        opyard.per_shard(lambda x: centre(x, count))(a)
    opyard.per_shard(centre)(a)
    assert_allclose(a.numpy(), np.concat(list(map(centre, np.array_split(X.copy(), 3)))))


def test_linspace_is_made_in_place(yard):
    make = yard.using(sbp="S(0)").jit(lambda n: yard.xp.linspace(0.1, 0.7, n), out="resident")
    assert_array_equal(make(11).numpy(), np.linspace(0.1, 0.7, 11), strict=True)
    plan = make.explain(10**6)
    assert {plan.sbp[each.split(":")[0]] for step in plan.steps for each in step.outputs} == {
        "S(0)"
    }
    assert (plan.bytes_moved, plan.peak_bytes < 3 * 10**6) == (0, True)


@pytest.mark.parametrize("sbp", ["S(0)", "S(1)"])
def test_slices_along_the_split_axis_are_numpys(yard, sbp):
    rows = [0, -1, 3, *np.s_[1:, :2, 2:6, ::3, ::-1, 5:0:-2, -2::-4, 4:5, 3:3]]
    keys = [key for row in rows for key in (np.s_[row, ...], np.s_[None, 1:, row])]
    sliced = yard.jit(lambda x: [x[key] for key in keys], out="numpy")
    a = yard.put(X, sbp=sbp, placement=[2, 0, 1])
    for found, key in zip(sliced(a), keys, strict=True):
        assert_array_equal(found, X[key], strict=True)


def test_a_slice_along_the_split_axis_moves_only_its_own_rows(yard):
    a = yard.put(np.arange(3000.0), sbp="S(0)")
    for take, rows in [(lambda x: x[:9], 6), (lambda x: x[-1], 2), (np.diff, 2)]:
        assert yard.jit(take).explain(a).bytes_moved == 8 * rows
