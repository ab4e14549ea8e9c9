"""Convolutions of any geometry and layout, by the tuned kernel and by their expanders."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opyard
from opyard import Spec
from support import convolution_oracles as oracles
from support.devices import KIND
from support.geometries import IMAGE_LAYOUTS, convolutions
from support.ops_values import FLOATS, assert_close, mapped, ordinary, wide
from support.oracles import ORACLES

FLOAT32 = np.dtype("float32")
# On the simulated GPU, each example takes long.
EXAMPLES = 150 if KIND == "cpu" else 12
EACH_FLOAT = [
    pytest.param(d, marks=[pytest.mark.heavy] * (d != FLOAT32), id=str(d)) for d in FLOATS
]


@pytest.fixture(scope="module")
def tuned(yard):
    return yard.using(kernel="packed") if KIND == "cpu" else yard


def whole_numbers(*shapes, dtype=FLOAT32):
    """Sums of their products are exact in any order, so no wrong term hides in a tolerance."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def assert_exact(actual, oracle, arrays, options):
    exact = oracle(*mapped(wide, arrays), **options)
    assert_close(actual, exact, arrays[0].dtype, note=f"{[x.shape for x in arrays]} {options}")


@settings(max_examples=EXAMPLES)
@given(convolutions())
def test_any_geometry_is_exact(yard, tuned, convolution):
    shapes, options = convolution
    arrays = whole_numbers(*shapes)
    for client in (tuned, yard):
        assert_exact(client.ops.conv(*arrays, **options), oracles.conv, arrays, options)


@settings(max_examples=EXAMPLES)
@given(convolutions(), st.lists(st.sampled_from(list(IMAGE_LAYOUTS)), min_size=3), st.booleans())
def test_any_layouts_are_exact(tuned, convolution, layouts, resident):
    shapes, options = convolution
    ways = [(*IMAGE_LAYOUTS[name], shape) for name, shape in zip(layouts, shapes, strict=False)]
    stored = whole_numbers(*(store(shape) for store, _, shape in ways))

    def views(*arrays):
        return [view(x, shape) for x, (_, view, shape) in zip(arrays, ways, strict=True)]

    function = tuned.jit(lambda *xs: tuned.ops.conv(*views(*xs), **options), out="numpy")
    arguments = list(map(tuned.put, stored)) if resident else stored
    for _ in range(1 + resident):  # the second call finds the filters already packed
        assert_exact(function(*arguments), oracles.conv, views(*stored), options)


@settings(max_examples=EXAMPLES)
@given(convolutions(), st.integers(0, 9))
def test_any_transposed_geometry_is_exact(yard, convolution, extra):
    (x, weight, *bias), options = convolution
    groups, rank = options["groups"], len(x) - 2
    shapes = [(x[0], weight[0], *x[2:]), weight, *[(weight[1] * groups,)] * len(bias)]
    options = options | {"output_padding": extra // rank}
    arrays = whole_numbers(*shapes)
    assume(yard.has_kernel("conv_transpose", *arrays, **options))
    actual = yard.ops.conv_transpose(*arrays, **options)
    assert_exact(actual, oracles.conv_transpose, arrays, options)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", EACH_FLOAT)
def test_sizes_around_a_tile_a_pass_and_a_task_are_exact(tuned, dtype):
    cases = [((1, 2, 21), (rows, 2, 3), {}) for rows in (*range(1, 14), 193, 401)]
    cases += [((1, 2, n), (7, 2, 1), {}) for n in (1, 15, 16, 17, 33, 49, 64, 65, 257, 2100)]
    cases += [((2, c, 3, 4), (7, c, 3, 3), {"padding": 1}) for c in (21, 22, 42, 43, 1345, 2900)]
    cases += [((2, 4, 900), (4, 2, taps), {"groups": 2}) for taps in (192, 193, 384, 385, 801)]
    cases += [
        ((1, 50, 7, 7), (600, 50, 3, 3), {"padding": 1}),
        ((1, 3, 61, 67), (8, 3, 21, 21), {"padding": 10, "stride": 2}),
        ((2, 70, 17, 19), (70, 1, 5, 5), {"padding": 2, "groups": 70}),
        ((70, 5, 1, 1), (9, 5, 1, 1), {}),
    ]
    for x, weight, options in cases:
        arrays = whole_numbers(x, weight, weight[:1], dtype=dtype)
        assert_exact(tuned.ops.conv(*arrays, **options), oracles.conv, arrays, options)


def test_a_nan_reaches_only_the_windows_that_hold_it(tuned):
    rng = np.random.default_rng(0)
    x, weight = ordinary(rng, (2, 50, 5, 9), FLOAT32), ordinary(rng, (7, 50, 3, 3), FLOAT32)
    x[0, 3, 1, 8], x[1, 0, 0, 0], x[0, 49, 4, 0] = np.nan, np.inf, -np.inf
    for stride in (1, 2):
        options = {"padding": 1, "stride": stride}
        ORACLES["conv"].check(tuned.ops.conv(x, weight, **options), (x, weight), options)


@pytest.mark.cpu
def test_a_long_sum_does_not_drift(tuned):
    x, weight = np.full((1, 2**17, 4), 0.1, FLOAT32), np.ones((2, 2**17, 4), FLOAT32)
    assert_close(tuned.ops.conv(x, weight), np.full((1, 2, 1), wide(x).sum()), FLOAT32, ulps=128)


@pytest.mark.cpu
def test_patches_are_never_whole_in_memory(yard):
    x, weight = Spec((8, 64, 256, 256), FLOAT32), Spec((64, 64, 7, 7), FLOAT32)
    assert yard.explain("conv", x, weight, padding=3).peak_bytes < x.nbytes + 2**22


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", EACH_FLOAT)
def test_winograd_is_exact_on_whole_numbers(yard, dtype):
    rng, winograd = np.random.default_rng(0), yard.using(kernel="winograd")
    for _ in range(30):
        channels, rows = rng.choice([32, 33, 50, 400], 2, p=[0.3, 0.3, 0.3, 0.1])
        x = (rng.integers(1, 4), channels, rng.integers(8, 12), rng.choice([8, 9, 21, 150]))
        shapes = [x, (rows, channels, 3, 3), (rows,)][: rng.integers(2, 4)]
        arrays, options = whole_numbers(*shapes, dtype=dtype), {"padding": rng.integers(0, 3, 4)}
        assert_exact(winograd.ops.conv(*arrays, **options), oracles.conv, arrays, options)


@pytest.mark.cpu
@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
def test_winograd_keeps_infinities_in_any_layout_and_takes_an_epilogue(yard, layout):
    store, view = IMAGE_LAYOUTS[layout]
    shapes, rng = [(2, 33, 7, 9), (33, 33, 3, 3), (33,)], np.random.default_rng(0)
    stored = [ordinary(rng, store(shape), FLOAT32) for shape in shapes]
    stored[0].flat[[1, 5, -1]] = np.inf, -np.inf, np.nan

    def block(conv, *arrays):
        x, weight, bias = map(view, arrays, shapes)
        return conv(x, weight, bias, padding=1) + x

    ours = yard.using(experimental=True).jit(lambda *arrays: block(yard.ops.conv, *arrays))
    assert [step.kernel for step in ours.explain(*stored).steps] == ["winograd"]
    with np.errstate(invalid="ignore"):
        exact = block(oracles.conv, *map(wide, stored))
    assert_close(
        ours(*stored), exact, FLOAT32, ulps=8, scale=np.abs(exact[np.isfinite(exact)]).max()
    )


@pytest.mark.cpu
def test_winograd_is_chosen_only_if_the_call_opts_in(yard):
    x, weight = Spec((1, 64, 14, 14), FLOAT32), Spec((64, 64, 3, 3), FLOAT32)
    eager = yard.using(experimental=True)
    calls = ((yard, {}), (eager, {}), (eager, {"stride": (1, 2)}), (eager, {"dilation": 2}))
    chosen = [each.explain("conv", x, weight, **attrs).steps[0].kernel for each, attrs in calls]
    assert chosen == ["packed", "winograd", "packed", "packed"]


def test_wide_padding_and_spacing_take_no_memory(yard, tuned):
    x, weight, far = np.ones((1, 1, 2, 2), FLOAT32), np.ones((1, 1, 3, 3), FLOAT32), 2**30
    for client in (yard, tuned):
        actual = client.ops.conv(x, weight, padding=far, dilation=far)
        assert_close(actual, x, FLOAT32)


def test_a_window_may_be_far_longer_than_its_axis(yard):
    (x,), size = whole_numbers((1, 1, 3)), 2**22 + 1 if KIND == "cpu" else 65
    columns = yard.ops.unfold(x, size, padding=size // 2)
    padded = np.pad(x.ravel(), size // 2)
    assert np.array_equal(columns[0], np.lib.stride_tricks.sliding_window_view(padded, 3))
    assert_close(yard.ops.fold(columns, 3, size, padding=size // 2), 3 * x, FLOAT32)


def test_one_resident_weight_serves_any_geometry(yard, tuned):
    x, weight = whole_numbers((1, 8, 9, 9), (8, 4, 3, 3))
    resident = yard.put(weight)
    for part, options in ((x, {"groups": 2}), (x[:, :4], {}), (x[:, :4], {"dilation": 2})):
        actual = tuned.ops.conv(part, resident, **options).numpy()
        assert_exact(actual, oracles.conv, (part, weight), options)


@pytest.mark.parametrize(
    ("op", "shapes", "options", "message"),
    [
        ("conv", [(3, 4), (3, 4)], {}, "1 to 3 spatial axes"),
        ("conv", [(1, 3, 4), (2, 3)], {}, "weight must have 3 axes"),
        ("conv", [(1, 3, 4), (2, 2, 1)], {}, "x has 3 channels"),
        ("conv", [(1, 4, 4), (3, 2, 1)], {"groups": 2}, "groups must divide"),
        ("conv", [(1, 4, 4), (3, 4, 1)], {"groups": 0}, "groups must divide"),
        ("conv", [(1, 3, 4), (2, 3, 1), (3,)], {}, r"bias must have the shape \(2,\)"),
        ("conv", [(1, 3, 4), (2, 3, 3)], {"dilation": 2}, "spans 5 along axis 2"),
        ("conv", [(1, 3, 4), (2, 3, 0)], {}, "size is at least 1"),
        ("conv", [(1, 3, 4), (2, 3, 1)], {"stride": 0}, "stride is at least 1"),
        ("conv", [(1, 3, 4), (2, 3, 1)], {"stride": []}, "stride is one integer"),
        ("conv", [(1, 3, 4), (2, 3, 1)], {"padding": -1}, "padding is at least 0"),
        ("conv", [(1, 3, 4), (2, 3, 1)], {"padding": [1, 1, 1]}, "all the befores"),
        ("conv_transpose", [(1, 3, 4), (2, 3, 1)], {}, "x has 3 channels"),
        ("conv_transpose", [(1, 3, 4), (3, 3, 1)], {"padding": 2}, "leaves nothing"),
        ("fold", [(1, 4, 4)], {"output_size": 4, "kernel_size": 2}, "3 columns"),
        ("batch_norm", [(1, 3), (3,), (2,)], {}, "running_var must have"),
    ],
)
def test_a_bad_call_names_its_cause(yard, op, shapes, options, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        yard.ops[op](*whole_numbers(*shapes), **options)
