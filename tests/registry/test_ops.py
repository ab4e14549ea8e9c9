"""What an op's schema and flags do to a call."""

import httpx
import numpy as np
import pytest

from opyard import InvalidCall, KernelFailed, Spec
from opyard._core.dtypes import FLOATS
from opyard_service.registry.declarations import Library
from opyard_service.registry.signatures import Header
from registry.declaring import X, mark_of, ops_of, unary

library = Library()


@library.op("t.affine", dtypes=FLOATS)
def affine(x: Spec, bias: Spec | None = None, scale: float = 2.0) -> Spec:
    if scale == 0:
        raise ValueError("scale must not be zero.")
    return x


@affine.reference
def affine_reference(xp, x, bias, *, out, scale):
    out[...] = x * scale + (0 if bias is None else bias)


@library.op("t.backwards", outputs=("ys",), variadic_output=True)
def backwards(xs: list[Spec]) -> list[Spec]:
    return xs[::-1]


@backwards.reference
def backwards_reference(xp, xs, *, out):
    for target, source in zip(out, xs[::-1], strict=True):
        target[...] = source


@library.op("t.peak", outputs=("value", "place"), optional_outputs=1)
def peak(x: Spec, with_place: bool = False) -> list[Spec]:
    return [Spec((), x.dtype), Spec((), "int64")][: 1 + with_place]


@peak.reference
def peak_reference(xp, x, *, out, with_place):
    for target, found in zip(out, (x.max(), x.argmax()), strict=False):
        target[...] = found


@library.op("t.spread")
def spread(like: Header, value: Spec) -> Spec:
    return Spec(like.shape, value.dtype)


@spread.reference
def spread_reference(xp, like, value, *, out):
    out[...] = value.sum() / like.size


def report_contiguity(xp, x, *, out):
    out[...] = x + 100 * x.flags.c_contiguous


def crash(xp, x, *, out):
    raise RuntimeError("a slip")


unary(library, "t.dense", reference_kernel=report_contiguity)
unary(library, "t.strided", reference_kernel=report_contiguity, non_contiguous=True)
unary(library, "t.crash", reference_kernel=crash)


def test_optional_inputs_and_attributes_have_defaults_and_may_be_named(own):
    affine = own.ops["t.affine"]
    np.testing.assert_array_equal(affine(X), X * 2)
    np.testing.assert_array_equal(affine(X, None, 3), X * 3)
    np.testing.assert_array_equal(affine(scale=0.5, bias=X[0], x=X), X * 0.5 + X[0])


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ((), {}, "x is missing"),
        ((X,), {"scale": "big"}, "scale must be Float"),
        ((X,), {"shift": 1}, "no parameter 'shift'"),
        ((X,), {"x": X}, "x is given twice"),
        ((X, X, 1, 2), {}, "takes 3 arguments, not 4"),
        ((X,), {"scale": 0}, "scale must not be zero"),
        ((X.astype(np.int16),), {}, "t.affine does not take int16"),
    ],
)
def test_a_call_that_breaks_the_schema_or_the_ops_own_check_says_how(own, args, kwargs, reason):
    with pytest.raises(InvalidCall, match=reason):
        own.ops["t.affine"](*args, **kwargs)


@pytest.mark.parametrize(("with_place", "expected"), [(False, [6]), (True, [6, 5])])
def test_an_optional_output_is_there_if_the_shape_rule_gives_it(own, with_place, expected):
    peak = own.ops["t.peak"]
    assert [each.arity for each in peak.schema.outputs] == ["single", "optional"]
    assert list(peak(X, with_place)) == expected
    assert list(own.jit(lambda x: peak(x, with_place))(X)) == expected
    call = {"args": [X.tolist(), with_place]}
    reply = httpx.post(f"{own.url}/v1/ops/t.peak/run", json=call, trust_env=False).json()
    assert [each["name"] for each in reply["outputs"]] == ["value", "place"][: len(expected)]


def test_variadic_outputs_are_numbered(own):
    first, second = own.ops["t.backwards"]([X, X[0]])
    assert (first.tolist(), second.tolist()) == (X[0].tolist(), X.tolist())
    (step,) = own.explain("t.backwards", [X, X[0]]).steps
    assert step.outputs == ["t.backwards/ys_0: float32[3]", "t.backwards/ys_1: float32[2,3]"]


def test_a_strided_input_is_copied_unless_the_op_is_non_contiguous(own):
    transposed = own.put(X).T
    assert ops_of(own.explain("t.dense", transposed)) == ["copy", "t.dense"]
    assert ops_of(own.explain("t.strided", transposed)) == ["t.strided"]
    assert mark_of(np.asarray(own.ops["t.dense"](transposed)) - X.T) == 100
    assert mark_of(np.asarray(own.ops["t.strided"](transposed)) - X.T) == 0


def test_only_a_strided_value_is_copied_and_only_once(own):
    dense, affine = own.ops["t.dense"], own.ops["t.affine"]
    assert ops_of(own.jit(lambda x: dense(x[1])).explain(X)) == ["t.dense"]
    plan = own.jit(lambda x: (dense(x.T), affine(x.T))).explain(X)
    assert ops_of(plan) == ["copy", "t.dense", "t.affine"]


def test_no_bytes_travel_for_a_header_only_input(own):
    value = np.array(12.0)
    assert mark_of(own.ops["t.spread"](X, value)) == 2
    # A spec has no bytes to send.
    assert mark_of(own.ops["t.spread"](Spec((4,), "int8"), value)) == 3
    assert own.ops.zeros_like(Spec((4,), "int8")).tolist() == [0] * 4


def test_an_input_that_is_read_must_bring_its_bytes(own):
    body = {"args": [{"dtype": "float32", "shape": [2]}]}
    reply = httpx.post(f"{own.url}/v1/ops/t.dense/run", json=body, trust_env=False)
    assert (reply.status_code, "'data'" in reply.json()["detail"]) == (422, True)


def test_nothing_is_computed_or_kept_for_a_header_only_input(own):
    function = own.jit(lambda x, value: own.ops["t.spread"](np.exp(x).T, value))
    plan = function.explain(X, np.array(12.0))
    assert (ops_of(plan), plan.peak_bytes) == (["t.spread"], 6 * 8)
    assert function(X, np.array(12.0)).tolist() == [[2, 2]] * 3


def test_a_kernel_that_crashes_fails_its_call_alone(own):
    with pytest.raises(KernelFailed, match=r"t\.crash\(float32\[2,3\]\) failed: .*a slip"):
        own.ops["t.crash"](X)
    assert mark_of(own.ops["t.dense"](X) - X) == 100
