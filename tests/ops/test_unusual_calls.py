"""Arguments that no sample has: each call gives what NumPy gives, or fails as NumPy does."""

import warnings

import numpy as np
import pytest

import opyard
from support.devices import KIND
from support.ops_values import BFLOAT16, assert_close, assert_same, several, wide
from support.ops_ways import run

X = np.arange(-5, 7, dtype=np.float32).reshape(3, 4) / 2
BYTES = np.array([[100, 100, 100], [-128, 5, 127]], np.int8)
POINT, EMPTY = np.array(2.5, np.float32), np.zeros((0, 3), np.float32)


def call(name, *args, **kwargs):
    return pytest.param(name, args, kwargs, id=name)


CALLS = [
    call("sum", X, axis=()),
    call("sum", BYTES, axis=1, dtype="int8"),
    call("sum", BYTES, axis=1, dtype="bool"),
    call("sum", X, axis=1, dtype="int32"),
    call("sum", X, axis=1, dtype="float64"),
    call("sum", X, axis=(0, 0)),
    call("sum", X, axis=2),
    call("sum", np.ones((1, 1, 3), bool), axis=(0, 1)),
    call("prod", BYTES, axis=1, dtype="int8"),
    call("prod", BYTES, axis=1),
    call("max", X, axis=()),
    call("max", EMPTY, axis=1),
    call("max", np.zeros((0, 0)), axis=1),
    call("argmax", np.array([1, np.nan, 7, np.nan])),
    call("argmin", X, keepdims=True),
    call("any", np.array([0, np.nan])),
    call("all", np.array([-0.0, 1])),
    call("mean", np.array([2**62] * 4)),
    call("var", X, axis=1, correction=4),
    call("var", X, axis=1, correction=9),
    call("std", X, axis=1, correction=1.5),
    call("clip", X, 2, -1),
    call("clip", X, np.nan, 1),
    call("clip", BYTES, -1000, 1000),
    call("clip", BYTES, 0.5, 7),
    call("clip", BYTES, 1000, None),
    call("clip", BYTES, np.array(0), None),
    call("clip", POINT, X, None),
    call("pow", BYTES, 2),
    call("pow", 2, BYTES[:1]),
    call("pow", BYTES, -1),
    call("pow", BYTES, 0.5),
    call("pow", X, np.array([[2.0]], np.float32)),
    call("pow", X, np.array(2.0)),
    call("pow", EMPTY.astype(int), -1),
    call("add", X, np.ones(3)),
    call("add", X, 1e300),
    call("add", X, 2**63),
    call("less", X.astype(np.float16), 100_000),
    call("logical_and", BYTES, 1000),
    call("bitwise_left_shift", 1, BYTES),
    call("where", X, 1, 2.5),
    call("where", True, X, 0),
    call("arange", 0, 1, 0.1),
    call("arange", 5, 0, -2),
    call("arange", 5, 0, -2, "uint8"),
    call("arange", 0, 5, -1),
    call("arange", 0.5, 5, 1.5, "int32"),
    call("arange", 250, 260, 1, "uint8"),
    call("arange", 2**62, 2**62 + 3),
    call("full", (2,), 300, "uint8"),
    call("full", (2,), -2.5, "int8"),
    call("full", (2,), 2**64 - 1),
    call("full", (2,), -0.0, "float16"),
    call("full", (2,), 2, "bool"),
    call("full", (2, -1), 0),
    call("full_like", BYTES, 2.5),
    call("zeros", (0, 2), "int8"),
    call("reshape", X, (5, -1)),
    call("reshape", X, (-1, -1)),
    call("reshape", EMPTY, (0, -1)),
    call("permute_dims", X, (0, 0)),
    call("permute_dims", POINT, ()),
    call("matrix_transpose", X[0]),
    call("broadcast_to", X, (4,)),
    call("expand_dims", X, 3),
    call("squeeze", X, 0),
    call("concat", [X, BYTES[:, :2].repeat(2, 1), X]),
    call("concat", [X, X[0]]),
    call("concat", [POINT, POINT]),
    call("concat", []),
    call("stack", [X], axis=2),
    call("stack", [X, X.T]),
    call("split", X, [3, 1, -1], axis=1),
    call("split", X, [], axis=1),
    call("split", X, 1),
    call("split", X, 2),
    call("split", EMPTY, 2),
    call("take", X, -1, axis=1),
    call("take", X, [], axis=1),
    call("take", POINT, [0, -1]),
    call("take", X[:1], [0, -1], axis=0),
    call("take", X[:1], [1], axis=0),
    call("take", X, [0], axis=2),
    call("take_along_axis", X[:1], np.array([[0, 1], [3, -1]]), axis=1),
    call("take_along_axis", X, np.array([0]), axis=1),
    call("take_along_axis", X, np.zeros((2, 1), int), axis=1),
    call("take_along_axis", X, X, axis=1),
    call("sort", POINT),
    call("argsort", np.array([0.0, -0.0, np.nan, -np.inf, 0.0])),
    call("matmul", BYTES, BYTES.T),
    call("matmul", X, X),
    call("matmul", X, POINT),
    call("matmul", np.ones((2, 1, 3)), np.ones((3, 3, 1))),
]


@pytest.mark.parametrize("way", ["unfused", pytest.param("fused", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_a_call_gives_or_raises_what_numpy_does(yard, way, name, args, kwargs):
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = several(getattr(np, name)(*args, **kwargs))
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        with pytest.raises(opyard.InvalidCall) as caught:
            run(yard, way, name, *args, **kwargs)
        for family in (TypeError, ValueError, IndexError):
            assert isinstance(caught.value, family) or not isinstance(error, family)
        return
    actual = several(run(yard, way, name, *args, **kwargs))
    ulps = 4 if (KIND, name) == ("cuda", "pow") else 1  # NVIDIA's bound for powf
    for found, wanted in zip(actual, map(np.asarray, expected), strict=True):
        assert_close(found, wide(wanted), wanted.dtype, ulps=ulps)


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        call("topk", X, 5),
        call("topk", X, -1),
        call("softmax", X, axis=2),
        call("gelu", X, approximate="fast"),
        call("layer_norm", POINT),
        call("layer_norm", X, X[0, :3]),
        call("rms_norm", X, X),
        call("attention", X[0], X, X),
        call("attention", X, X.T, X),
        call("attention", X, X, X, np.ones((2, 3, 3), bool)),
        call("attention", X, X, X, np.ones((3, 3), int)),
        call("update_slice", X, X, np.s_[:2, :]),
        call("slice", X, np.s_[3, :]),
        call("arange", 0, 1, 0),
        call("arange", np.inf),
    ],
)
def test_a_bad_call_is_refused_by_name_before_it_runs(yard, name, args, kwargs):
    with pytest.raises(opyard.InvalidCall, match=name):
        yard.infer(name, *args, **kwargs)


def test_a_bfloat16_tensor_is_made_with_its_values_rounded(yard):
    assert_same(yard.ops.full((2,), 1.005859375, BFLOAT16), np.full(2, 1.0078125, BFLOAT16))
    assert_same(yard.ops.full((), 1 + 2**-8 + 2**-40, BFLOAT16), np.array(1.0078125, BFLOAT16))
    assert_same(yard.ops.arange(254, 262, 1, BFLOAT16), np.arange(254, 262).astype(BFLOAT16))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize(("x", "scale", "level"), [(1000, 0.1, 10_000), (2**-14, 2**-27, 2**13)])
def test_a_scale_that_is_a_number_is_not_rounded_to_16_bits(yard, dtype, x, scale, level):
    assert yard.ops.quantize(np.array([x], dtype), scale, dtype="int16").tolist() == [level]
