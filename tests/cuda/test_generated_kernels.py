"""Each way that a GPU's threads share a loop nest, and each layout that cuBLAS reads."""

import re

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal

import opyard
from support.ops_values import BFLOAT16, FLOATS, HALVES, assert_close, assert_same, wide

pytestmark = pytest.mark.cuda


def whole(*shape, dtype="float32", seed=0):
    """Their sums are exact in any order, so no lost or doubled element hides in a tolerance."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def check(gpu, function, *arrays):
    """It gives just what NumPy does in float64, but for the sign of a zero. Returns the steps."""
    compiled = gpu.jit(lambda *given: tuple(function(*given)), out="numpy")
    expected = function(*(wide(np.asarray(each)) for each in arrays))
    for found, wanted in zip(compiled(*arrays), expected, strict=True):
        assert_close(found, wanted, found.dtype)
    return compiled.explain(*arrays).steps


def tiling(steps):
    (source,) = [step.source for step in steps if step.kernel != "cuda_view"]
    width, group = re.search(r"WIDTH = (\d+), DEPTH = \d+, GROUP = (\d+)", source).groups()
    how = "split" if "a.phase" in source else "loop" if "for (int64_t first" in source else "held"
    return int(width), int(group), how


def three_sweeps(x):
    shifted = x - x.max(-1, keepdims=True)
    total = shifted.sum(-1, keepdims=True)
    return total, shifted + total


@pytest.mark.parametrize(
    ("dtype", "size", "width"),
    [("int8", 20_000, 16), (BFLOAT16, 9000, 8), ("float64", 2050, 2), ("float32", 4099, 1)],
    ids=str,
)
def test_packs_are_as_wide_as_the_dtype_and_the_length_allow(gpu, dtype, size, width):
    x, y = whole(size, dtype=dtype), whole(size, dtype=dtype, seed=1)
    assert tiling(check(gpu, lambda x, y: [x * y - x], x, y))[0] == width


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_misaligned_reversed_and_broadcast_views_go_beside_vectors(gpu, dtype):
    def function(x, y):
        return [x[:, 1:33] * y + x[::-1, :1:-1][:, :32] - x[:, :1]]

    assert tiling(check(gpu, function, whole(5, 48, dtype=dtype), whole(32, dtype=dtype)))[0] > 1


def test_a_resident_view_is_read_at_its_own_alignment(gpu):
    x = gpu.put(whole(72))
    widths = [tiling(check(gpu, lambda x: [x * x + x], x[at : at + 64]))[0] for at in (0, 1, 4)]
    assert widths[0] == widths[2] == 4


def test_dtypes_of_several_sizes_share_a_pack(gpu):
    def function(small, half, large):
        mixed = np.where(small > 0, half, large)
        return mixed.astype(np.int16), mixed < 2

    check(gpu, function, *(whole(3, 700, dtype=each) for each in ("int8", "float16", "float32")))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((300, 3), (1, 1, "held")),
        ((37, 100), (4, 8, "held")),
        ((9, 127), (1, 32, "held")),
        ((3, 1028), (4, 128, "held")),
        ((2, 8192), (4, 512, "held")),
        ((2, 16_384), (4, 512, "held")),
        ((257, 4099), (1, 512, "loop")),
        ((3, 20_004), (4, 512, "split")),
        ((130, 8195), (1, 512, "split")),
    ],
    ids=str,
)
def test_rows_of_any_length_are_folded_and_read_again(gpu, shape, expected):
    x = whole(*shape)
    x[0, -1], x[-1, 0], x[1, shape[1] // 2] = 50, 60, np.nan
    assert tiling(check(gpu, three_sweeps, x)) == expected


@pytest.mark.parametrize("length", [40, 40_000])
def test_folds_of_several_types_share_a_row(gpu, length):
    def function(x):
        flags = (x > 99).any(-1), (x < 99).all(-1)
        return [np.where(flags[0] == flags[1], 0, x.sum(-1)) + x.min(-1) * x.max(-1).astype(int)]

    x = whole(3, length, dtype="int8")
    x[1, -1], x[2, length // 2] = 100, -128
    tiling(check(gpu, function, x))


@pytest.mark.parametrize("shape", [(3, 2, 6, 12), (2, 1, 90, 204)], ids=str)
def test_a_row_may_span_several_loops(gpu, shape):
    def function(x):
        part = x[::-1, :, 1:, 4:]
        return [part - part.sum((-2, -1), keepdims=True)]

    tiling(check(gpu, function, whole(*shape)))


@pytest.mark.parametrize("length", [64, 30_000])
def test_a_bad_index_fails_the_call_wherever_it_stands(gpu, length):
    def function(table, indices):
        return [np.take(table, indices).sum(-1)]

    table, indices = whole(10), whole(2, length, dtype="int32")
    tiling(check(gpu, function, table, indices))
    for place, bad in (((0, 0), 10), ((1, -1), -11), ((1, length // 2), 2**31 - 1)):
        spoiled = indices.copy()
        spoiled[place] = bad
        with pytest.raises(IndexError, match="out of bounds"):
            gpu.jit(function)(table, spoiled)
    check(gpu, function, table, indices)


def test_rows_of_a_table_are_gathered(gpu):
    def function(table, ids, shift):
        return [np.take(table, ids, axis=0) + shift]

    check(gpu, function, whole(10, 24, dtype=BFLOAT16), whole(3, 5, dtype=int), whole(24))


@pytest.mark.parametrize("shape", [(), (5, 64), (2, 9000)], ids=str)
def test_a_chain_of_steps_works_in_place(gpu, shape):
    def function(table, x):
        looked_up = np.take(table, -x)
        return [looked_up - looked_up.max(-1, keepdims=True) if shape else looked_up]

    table, x = np.arange(100, 110), whole(*shape, dtype=int)
    check(gpu.using(fuse=False), function, table, x)
    check(gpu, function, table, x)


def test_sizes_beyond_what_the_arguments_hold_become_constants(gpu):
    rng, x = np.random.default_rng(0), gpu.put(whole(*[2] * 11))
    views = [np.permute_dims(x, tuple(map(int, rng.permutation(11)))) for _ in range(44)]
    (step,) = check(gpu, lambda first, *others: [sum(others, first)], *views)
    assert re.search(r"\(\d+ll\)", step.source)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16"])
def test_integers_wrap_around(gpu, dtype):
    def function(a, b):
        return [((a + 1) > a) * 1 + ((a + b) > a) * 2 + (abs(a) < 0) * 4 + (a * 2 // 2 == a) * 8]

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    check(gpu, function, *np.array([[high, low, high - 1, 5], [1, low, high, 7]], dtype))


@pytest.mark.parametrize("kernel", ["cupy", "cuda_loops"])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype("float32")], ids=str)
def test_subnormals_are_kept(gpu, kernel, dtype):
    x = np.array([2.0**-130, -(2.0**-132), 2.0**-126, 0]).astype(dtype)
    check(gpu.using(kernel=kernel, fuse=False), lambda x: (x * 0.5, x > 0, x.sum()), x)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_floats_round_at_each_node_and_sum_in_more_bits(gpu, dtype):
    x, y = np.random.default_rng(0).standard_normal((2, 4, 4096)).astype(dtype)
    ratio, total = gpu.jit(lambda x, y: (r := x * y / (abs(y) + 1), r.sum(-1)))(x, y)
    assert_same(ratio, x * y / (abs(y) + dtype.type(1)))
    assert_close(total, wide(ratio).sum(-1), dtype, ulps=2, scale=abs(wide(ratio)).sum(-1))


EVERY_BFLOAT16 = np.arange(2**16, dtype=np.uint16).view(BFLOAT16)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_bfloat16_arithmetic_is_rounded_once_and_keeps_signs_of_zero(gpu, name):
    edges = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 2.0**-133, 3e38], BFLOAT16)
    shuffled = np.random.default_rng(0).permutation(EVERY_BFLOAT16)
    x = np.concatenate([EVERY_BFLOAT16, EVERY_BFLOAT16, edges.repeat(len(edges))])
    y = np.concatenate([shuffled, np.roll(EVERY_BFLOAT16, 77), np.tile(edges, len(edges))])
    assert re.search(
        r"= (fma|multiply|divide)_bfloat16\(v", gpu.explain(name, x, y).steps[0].source
    )
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x, y)
    found, is_number = gpu.ops[name](x, y), expected == expected
    assert_array_equal(found == found, is_number)
    assert_array_equal(*(each[is_number].view(np.uint16) for each in (found, expected)))


@pytest.mark.parametrize(("name", "oracle"), [("exp", np.exp), ("erf", scipy.special.erf)])
def test_a_function_of_any_bfloat16_is_its_nearest_or_all_but_tied_with_it(gpu, name, oracle):
    assert f"{name}_bfloat16(v" in gpu.explain(name, EVERY_BFLOAT16).steps[0].source
    found = wide(gpu.ops[name](EVERY_BFLOAT16))
    with np.errstate(all="ignore"):
        exact = oracle(wide(EVERY_BFLOAT16))
        either = [wide((exact * (1 + error)).astype(BFLOAT16)) for error in (-2e-5, 2e-5)]
    assert_array_equal(found, np.where(found == either[0], *either))


PRODUCTS = {
    "plain": lambda a, b: a[0, 0] @ b[0, 0],
    "transposed": lambda a, b: a[0, 0, :, :5].T @ b[0, 0, :7].T,
    "misaligned": lambda a, b: a[0, 0, 1:, 1:6] @ b[0, 0, 3:, 1:],
    "vectors": lambda a, b: a[0, 0, :, 1] @ b[0, 0, 2],
    "matrix-vector": lambda a, b: a[..., :5, :] @ b[0, 0, :, 3],
    "outer": lambda a, b: a[..., :1] @ b[..., :1, :3],
    "batches": lambda a, b: a[..., :5, :] @ b[..., :3],
    "stacked": lambda a, b: a @ b[0, 0, :, :3],
    "one-left": lambda a, b: a[0, 0, :5] @ b,
    "broadcast": lambda a, b: a[:, :1] @ b[0],
    "heads": lambda a, b: a.transpose(0, 2, 1, 3) @ b.transpose(0, 2, 3, 1),
}


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("complex64"), np.dtype("complex128")], ids=str)
def test_cublas_reads_views_and_batches_where_they_lie(gpu, dtype):
    a, b = whole(2, 2, 3, 8, 8, dtype=dtype)
    if dtype.kind == "c":
        a, b = a + 1j * b, b - 2j * a
    steps = check(gpu, lambda a, b: [each(a, b) for each in PRODUCTS.values()], a, b)
    assert [step.kernel for step in steps] == ["cublas"] * len(PRODUCTS)


@pytest.mark.parametrize("dtype", [*HALVES, np.dtype("float32"), np.dtype("complex64")], ids=str)
def test_a_long_product_is_summed_in_parts_and_rounded_once(gpu, dtype):
    a, b = (whole(2, 3, 70_001, seed=seed).clip(-1, 1).astype(dtype) for seed in (0, 1))
    columns = np.ascontiguousarray(b.mT)

    def function(a, b, columns):
        return [a @ columns, a[:, None] @ b.mT, columns[0].T @ columns[1], a[0, 0] @ b[1, 1]]

    found = (compiled := gpu.jit(function))(a, b, columns)
    assert {step.kernel for step in compiled.explain(a, b, columns).steps} == {"cublas"}
    for each, wanted in zip(found, function(*map(wide, (a, b, columns))), strict=True):
        assert_array_equal(each, np.asarray(wanted).astype(dtype), strict=True)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"])
def test_a_long_axis_with_few_results_is_shared_among_blocks(gpu, name):
    x, reduce = whole(2, 70_001, 3).clip(-1, 1), getattr(gpu.using(kernel="cupy").ops, name)
    x[x == 0] = 1
    x[0, -1, 0], x[0, 40_000, 1], x[1, [5, 60_000], 2] = 0, 2, np.nan
    for view, axis, keepdims in ((x, 1, True), (x[0], None, False), (x[1].T, -1, False)):
        expected = getattr(np, name)(view, axis=axis, keepdims=keepdims)
        assert_array_equal(reduce(view, axis=axis, keepdims=keepdims), expected, strict=True)


def test_what_cublas_cannot_read_is_copied_first(gpu):
    steps = check(gpu, lambda a, b: [a[::-1] @ b[..., ::2, ::2]], whole(3, 4, 5), whole(3, 10, 6))
    assert [step.op for step in steps] == ["copy", "copy", "matmul"]


def test_tensor_cores_are_off_unless_the_call_asks(gpu):
    a = np.random.default_rng(0).standard_normal((256, 256)).astype(np.float32)
    identity = np.eye(256, dtype=np.float32)
    assert_same(gpu.ops.matmul(a, identity), a)
    fast = gpu.using(kernel="tf32").ops.matmul(a, identity)
    np.testing.assert_allclose(fast, a, rtol=2.0**-10)
    assert (fast != a).any()
    assert_same(gpu.using(precision="tf32").ops.matmul(a, identity), fast)
    rough = gpu.using(precision="bfloat16")
    assert rough.explain("matmul", a, identity).steps[0].kernel == "cublas_bfloat16"
    np.testing.assert_allclose(rough.ops.matmul(a, identity), a, rtol=2.0**-7)
    assert (rough.ops.matmul(a, identity) != a).any()
    with pytest.raises(opyard.NoKernel):
        gpu.using(kernel="tf32").ops.matmul(wide(a), wide(identity))
