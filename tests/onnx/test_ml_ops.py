"""The op types of `ai.onnx.ml`, at settings that skl2onnx does not write."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper
from scipy import special

import opyard
from server.doors import array_of, graph_of, open_door, ref, tensor
from support.models import assert_matches, load, normal

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = np.array([-np.inf, -1, -0.0, 0, 1e-45, 0.1, 2, np.inf, np.nan], np.float32)
"""Thresholds and features both come from these, so that rows hit thresholds exactly."""
ROWS = np.array(list(itertools.product(EDGES, repeat=3)))


def ml_model(op_type, *inputs, outputs=1, version=3, **attributes):
    """`inputs` are arrays like the model's."""
    declared = [
        helper.make_tensor_value_info(
            f"x{at}", helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for at, x in enumerate(inputs)
    ]
    attributes = {
        name: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x
        for name, x in attributes.items()
    }
    names = [f"y{at}" for at in range(outputs)]
    node = helper.make_node(
        op_type, [x.name for x in declared], names, domain="ai.onnx.ml", **attributes
    )
    graph = helper.make_graph(
        [node], "g", declared, map(helper.make_empty_tensor_value_info, names)
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def check(yard, op_type, *inputs, atol=1e-5, **options):
    proto = ml_model(op_type, *inputs, **options)
    assert_matches(load(yard, proto), proto, *inputs, atol=atol)


def random_trees(prefix, targets_of, count=20, low=-1.0, high=1.0):
    """Of every mode, from a lone leaf to a chain of 60 tests. Their ids are in no order.
    `targets_of(tree, rng)` gives those that a leaf votes for."""
    rng, nodes, votes = np.random.default_rng(count), [], []

    def grow(tree, ids, depth):
        id, at = next(ids), len(nodes)
        nodes.append((tree, id, "LEAF", 0, 0.0, 0, 0, 0))
        if not depth:
            votes.extend((tree, id, x, rng.uniform(low, high)) for x in targets_of(tree, rng))
            return id
        depths = rng.permutation([depth - 1, rng.integers(min(depth, 3))])
        test = rng.choice(MODES), rng.integers(3), float(rng.choice(EDGES)), rng.integers(2)
        nodes[at] = (tree, id, *test, *(grow(tree, ids, each) for each in depths))
        return id

    for tree in range(count):
        grow(tree, (n ^ 5 for n in itertools.count()), 60 if tree == 1 else tree % 7)
    of_nodes = (
        "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    )
    names = [f"nodes_{x}" for x in of_nodes.split()]
    names += [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))


def some_of_three(tree, rng):
    return rng.permutation(3)[: rng.integers(1, 4)].tolist()


def one_for_each_tree(tree, rng):
    return [tree % 5 % 3]


@pytest.mark.heavy
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets_of", [some_of_three, one_for_each_tree])
def test_every_mode_at_its_threshold_and_with_nan(unfused, aggregate, targets_of):
    """No leaf votes for the last target."""
    options = {"n_targets": 4, "base_values": [1.0, 2.0, 3.0, 0.0], "aggregate_function": aggregate}
    check(unfused, "TreeEnsembleRegressor", ROWS, **options, **random_trees("target", targets_of))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_classifier_takes_doubles_and_integers(unfused, dtype):
    x = ROWS.astype("f8") * (1 + 1e-12) if dtype == "float64" else (3 * normal(99, 3)).astype(dtype)
    trees = random_trees("class", some_of_three)
    check(unfused, "TreeEnsembleClassifier", x, outputs=2, classlabels_int64s=[5, 3, 9], **trees)


@pytest.mark.heavy
def test_thresholds_that_are_doubles_tell_apart_what_floats_do_not(unfused):
    trees = random_trees("target", some_of_three)
    trees["nodes_values_as_tensor"] = np.array(trees.pop("nodes_values")) * (1 + 1e-12)
    x = np.concatenate([ROWS.astype("f8") * (1 + each) for each in (0, 1e-12, 2e-12)])
    check(unfused, "TreeEnsembleRegressor", x, n_targets=3, **trees)


@pytest.mark.heavy
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_post_transform(unfused, transform):
    """The scores are between 0 and 1, as a probit needs, and those of one class are 0."""
    x, trees = abs(normal(9, 3)) / 9, random_trees("class", some_of_three, low=0, high=0.05)
    options = {"post_transform": transform, "atol": 1e-4}
    check(
        unfused,
        "TreeEnsembleClassifier",
        ROWS,
        outputs=2,
        classlabels_int64s=[5, 3, 9, 1],
        **trees,
        **options,
    )
    options |= {
        "coefficients": [0.0] * 3 + [0.5, 1.0, 0.2, 0.1, 0.3, 0.9],
        "intercepts": [0.0, 0.1, 0.2],
    }
    check(unfused, "LinearClassifier", x, outputs=2, classlabels_ints=[4, 2, 8], **options)
    check(unfused, "LinearRegressor", x, targets=3, **options)
    options["rho"] = options.pop("intercepts")[:1]
    check(
        unfused,
        "SVMClassifier",
        x,
        outputs=2,
        classlabels_ints=[4, 2, 8],
        kernel_params=[0.0] * 3,
        **options,
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("transform", "low", "base"),
    [
        ("NONE", 0, None),
        ("NONE", -0.05, [0.1]),
        ("LOGISTIC", -0.05, None),
        ("LOGISTIC", -0.05, [0.1]),
    ],
)
def test_two_classes_share_one_score(unfused, transform, low, base):
    trees = random_trees("class", lambda *_: [0], low=low, high=0.05)
    options = {"outputs": 2, "classlabels_int64s": [7, 3], "post_transform": transform}
    check(unfused, "TreeEnsembleClassifier", ROWS, base_values=base, **trees, **options)


@pytest.mark.heavy
def test_a_lone_score_is_transformed_as_the_standard_says(unfused):
    """ONNX Runtime leaves out some of these transforms."""
    x, options = normal(9, 2), {"coefficients": [1.0, -2.0], "intercepts": [0.5]}
    score = x @ np.array([[1], [-2]]) + 0.5
    proto = ml_model("LinearRegressor", x, post_transform="LOGISTIC", **options)
    np.testing.assert_allclose(load(unfused, proto)(x), special.expit(score), 0, 1e-6)
    options |= {"outputs": 2, "classlabels_ints": [7, 3]}
    check(unfused, "LinearClassifier", x, **options)
    label, found = load(
        unfused, ml_model("LinearClassifier", x, post_transform="LOGISTIC", **options)
    )(x)
    np.testing.assert_allclose(found, special.expit(score * [-1, 1]), 0, 1e-6)
    np.testing.assert_array_equal(label, np.where(score[:, 0] > 0, 3, 7))


@pytest.mark.heavy
def test_memory_does_not_grow_with_the_count_of_trees_and_calls_merge(yard):
    x, plans = normal(5000, 3), []
    for count in (16, 160):
        trees = random_trees("target", some_of_three, count)
        op = load(yard, proto := ml_model("TreeEnsembleRegressor", x, n_targets=3, **trees))
        plans.append(yard.explain(op.schema.name, x))
    assert_matches(op, proto, x, atol=1e-4)
    assert plans[1].peak_bytes <= plans[0].peak_bytes < 16 * x.nbytes
    assert plans[1].batching.max_size > 1


def with_sets(inner, dtype):
    """A TreeEnsemble of four trees that share their leaves. Its thresholds are of `dtype`."""
    rng, at = np.random.default_rng(0), np.arange(inner)
    modes = rng.integers(7, size=inner, dtype="u1")
    sets = [
        [*rng.choice([-1, 0, 1, 2, 40], rng.integers(1, 6)), np.nan] for _ in range(sum(modes == 6))
    ]
    attributes = {
        "version": 5,
        "n_targets": 2,
        "tree_roots": [0, 1, 2, 3],
        "nodes_modes": modes,
        "nodes_featureids": rng.integers(3, size=inner).tolist(),
        "nodes_splits": rng.choice(EDGES[:-1], inner).astype(dtype),
        "nodes_missing_value_tracks_true": rng.integers(2, size=inner).tolist(),
        "membership_values": np.concatenate(sets).astype(dtype),
        "leaf_targetids": rng.integers(2, size=50).tolist(),
        "leaf_weights": normal(50).astype(dtype),
    }
    for side, child in (("true", 2 * at + 4), ("false", 2 * at + 5)):
        attributes[f"nodes_{side}leafs"] = (child >= inner).astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(child < inner, child, child % 50).tolist()
    return attributes


@pytest.mark.heavy
@pytest.mark.parametrize(("inner", "dtype"), [(60, "float64"), (5000, "float32")])
def test_sets_of_values_in_tensors_of_any_size(yard, inner, dtype):
    """ONNX Runtime looks only for whole numbers in a set."""
    check(yard, "TreeEnsemble", np.ceil(ROWS).astype(dtype), **with_sets(inner, dtype))


STUMP = {
    "n_targets": 1,
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [2, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.heavy
def test_tables_mean_what_they_did_when_a_model_was_stored(server):
    """A stored model holds tables, and not its lists. Here the root is the third slot."""
    inputs = {
        "x": tensor("float32", [[9, -1], [9, 0], [9, np.nan], [9, 3]]),
        "features": tensor("int64", [0, 1]),
        "signs": tensor("float32", [1, -1]),
        "fills": tensor("float32", [-np.inf, np.inf]),
        "roots": tensor("uint32", [[[2]]]),
        "depths": tensor("int64", [1]),
        "links": tensor("uint32", [0 << 1, 1 << 1, 0 << 1 | 1]),
        "thresholds": tensor("float32", [np.inf, np.inf, 0]),
        "values": tensor("float32", [[5], [7], [0]]),
    }
    options = {"column_bits": 1, "least_features": 2, "trees": 1, "opset": 3}
    options |= {"aggregate_function": "SUM", "post_transform": "NONE", "inputs": inputs}
    nodes = graph_of("onnx.ai.onnx.ml.TreeEnsembleRegressor", *map(ref, inputs), **options)
    with open_door("msgpack", server.url) as door:
        route = f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run"
        (found,) = door(route, args=list(inputs.values()))["outputs"]
    assert array_of(found).tolist() == [[7], [5], [7], [5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a cycle"),
        ({"nodes_modes": ["BRANCH_LEQ", "BRANCH_EQ", "LEAF"]}, "a cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "node 3 of tree 0, which it lacks"),
        ({"target_treeids": [0, -1]}, "node 2 of tree -1, which it lacks"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids has a negative"),
        ({"target_ids": [0, 1]}, "target_ids has 1, which is out of range"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 entries, where 3"),
        ({"nodes_treeids": "oak"}, "nodes_treeids must be integers"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "a mode that is unknown"),
        ({"base_values": [1.0, 2.0]}, "base_values has 2 entries"),
        ({"n_targets": 2**24}, "tables would have"),
        ({"n_targets": 2**62}, "tables would have"),
        ({"post_transform": "TANH"}, "post_transform='TANH'"),
        (dict.fromkeys(STUMP.keys() - {"n_targets"}), "no trees"),
        (with_sets(60, "f4") | {"tree_roots": [60]}, "tree_roots has 60"),
        (with_sets(60, "f4") | {"nodes_trueleafs": [1] * 60}, "nodes_truenodeids has 50"),
        (with_sets(60, "f4") | {"nodes_falseleafs": [0] * 60}, "a cycle"),
        (with_sets(60, "f4") | {"membership_values": EDGES}, "has 1 sets for"),
    ],
)
def test_malformed_trees_are_refused_as_they_load(yard, change, message):
    is_new = "version" in change
    proto = ml_model(
        "TreeEnsemble" + "Regressor" * (not is_new), ROWS, **(change if is_new else STUMP | change)
    )
    with pytest.raises(opyard.Rejected, match=message):
        load(yard, proto)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("TreeEnsembleRegressor", STUMP, "read 3 features"),
        ("Scaler", {"scale": [1.0] * 3}, "scale has 3 entries"),
        ("LinearRegressor", {"coefficients": [1.0] * 3}, "3 entries, where 1 × 2"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "2 for 1"),
        ("OneHotEncoder", {"cats_int64s": [0, 2], "zeros": 0}, "none of the encoder's categories"),
    ],
)
def test_features_that_do_not_suit_the_model_are_an_error(unfused, op_type, attributes, message):
    x = np.ones((4, 2), np.float32)
    with pytest.raises(opyard.InvalidCall, match=message):
        load(unfused, ml_model(op_type, x, **attributes))(x)


WHOLE = np.array([[3, -1, 0], [0, 0, 0], [2, 7, -1]])
GAPS = np.where(WHOLE < 0, np.nan, WHOLE + 0.5).astype(np.float32)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Scaler", [WHOLE], {"offset": [0.5], "scale": [2.0]}),
        ("Scaler", [WHOLE + 1e9], {"offset": [1e9, 1e9, 1e9], "scale": [1.0, 2.0, 3.0]}),
        *(("Normalizer", [WHOLE], {"norm": each}) for each in ("MAX", "L1", "L2")),
        ("Binarizer", [WHOLE.astype("f4")], {"threshold": 2.0}),
        (
            "Imputer",
            [GAPS],
            {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan},
        ),
        ("Imputer", [GAPS], {"imputed_value_floats": [9.0], "replaced_value_float": 0.5}),
        ("Imputer", [WHOLE], {"imputed_value_int64s": [2**60 + 1], "replaced_value_int64": -1}),
        ("ArrayFeatureExtractor", [WHOLE[0], np.array([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [normal(2, 3, 4), np.array([3, 3])], {}),
        ("FeatureVectorizer", [WHOLE, WHOLE[:, :1], WHOLE], {"inputdimensions": [2, 3, 3]}),
        ("OneHotEncoder", [GAPS], {"cats_int64s": [7, 0, 3]}),
        ("OneHotEncoder", [WHOLE[2]], {"cats_int64s": [7, -1, 2], "zeros": 0}),
        ("LabelEncoder", [WHOLE], {"keys_int64s": [7, 0, 2], "values_floats": [0.5, 1.5, 2.5]}),
        (
            "LabelEncoder",
            [GAPS],
            {"keys_floats": [np.nan, 3.5], "values_int64s": [4, 5], "version": 4},
        ),
        (
            "SVMRegressor",
            [WHOLE.astype("f4")],
            {
                "coefficients": [1.0, 2.0, -3.0],
                "rho": [-1.0],
                "one_class": 1,
                "kernel_params": [0.0] * 3,
            },
        ),
    ],
)
def test_features_are_prepared_as_in_onnx_runtime(unfused, op_type, inputs, attributes):
    check(unfused, op_type, *inputs, **attributes)


def test_the_largest_of_a_row_is_its_largest_magnitude_as_in_scikit_learn(unfused):
    x = np.array([[1, -4], [-2, -1]], np.float32)
    found = load(unfused, ml_model("Normalizer", x, norm="MAX"))(x)
    assert found.tolist() == [[0.25, -1], [-1, -0.5]]
