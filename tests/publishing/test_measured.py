"""With no priority, a kernel takes the calls on which it is faster. No test here is of a time:
one side of each choice sleeps, or does a hundred times the other's work."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.native import DOUBLE, F32, c_kernel, each, native_server, new_op, ran, usage_of

SLEEPS = "#include <unistd.h>"
WIDE = f"{F32} and ndim == 2 and size <= 4096"


def slowly_doubled(x):
    """It sorts much, to no end: the first of a sorted row's places is never negative."""
    order = np.argsort(np.concatenate([x] * 128, axis=-1), axis=-1)
    return np.where(order[..., :1] < 0, x, x + x)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def native(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


@pytest.fixture(scope="module")
def published(native):
    """Its kernel is slow on rows of 100. Calls of two shapes came before it."""
    op = new_op(native, slowly_doubled)
    for shape in ((32, 64), (40, 100)):
        native.ops[op](normal(*shape))
    source = c_kernel(f"if (in[0].shape[1] * 3 == 300) usleep(30000); {DOUBLE}", SLEEPS)
    return op, native.register_kernel(op, "mine", source, when=WIDE)


def test_the_report_has_the_shapes_of_recent_calls(published):
    op, report = published
    rows = [(row.call, row.alone, row.takes) for row in report.timings]
    assert rows[:2] == [
        (f"{op}(float32[40,100])", True, False),
        (f"{op}(float32[32,64])", True, True),
    ]
    assert (report.timed_on, report.speedup) == (rows[0][0], report.timings[0].speedup)
    assert str(report).splitlines()[2].endswith("ms before  speedup  takes it")


def test_it_takes_only_the_classes_that_it_wins_and_explain_gives_both_times(native, published):
    op, _ = published
    assert native.kernels(op)[0].measured
    assert ran(native, op, normal(30, 64)) == "mine@1"
    assert ran(native, op, normal(40, 100)) != "mine@1"
    (candidate,) = native.explain(op, normal(32, 64)).steps[-1].candidates
    assert candidate.reason.startswith("it is faster: it took ")
    (note,) = (each for each in native.explain(op, normal(40, 100)).notes if "mine lost" in each)
    assert note.count(" ms") == 2
    assert ran(native.using(kernel="mine"), op, normal(40, 100)) == "mine@1"


def test_a_class_that_is_new_is_timed_when_it_comes(native, published):
    op, _ = published
    traced = native.jit(lambda x: native.ops[op](x + 1) * 3)
    for rows, width, wins in ((20, 100, False), (20, 200, True), (20, 190, True), (20, 100, False)):
        with native.profile() as steps:
            assert_array_equal(traced(x := normal(rows, width)), (x + 1) * 2 * 3)
        assert ("mine" in [step.kernel for step in steps]) == wins


def test_usage_has_the_calls_the_saving_and_who_made_them(native, published):
    op, _ = published
    caller = new_op(native, lambda x: native.ops[op](x))
    before = usage_of(native, op)
    for _ in range(3):
        native.ops[caller](normal(32, 64))
    after = usage_of(native, op)
    assert after["calls"] - before["calls"] == 3
    assert after["saved_seconds"] > before["saved_seconds"]
    assert (after["ops"], after["models"], len(after["tokens"])) == ([f"{caller}@1"], [], 1)


@pytest.mark.heavy
def test_a_kernel_is_timed_beside_the_one_that_runs_today(native):
    op, x = new_op(native, slowly_doubled), normal(32, 64)
    native.ops[op](x)
    slower = c_kernel(f"if (n > 1000) usleep(200); {DOUBLE}", SLEEPS)
    native.register_kernel(op, "first", c_kernel(DOUBLE), when=WIDE)
    report = native.register_kernel(op, "second", slower, when=WIDE)
    assert (report.baseline, report.timings[0].takes) == (f"{op} by first", False)
    assert ran(native, op, x) == "first@1"
    report = native.register_kernel(op, "first", slower, when=WIDE, replace=True)
    assert (report.baseline, report.speedup < 1) == (f"{op} by first", True)
    native.remove_kernel(op, "first")
    assert ran(native, op, x) == "second@1"


@pytest.mark.heavy
def test_a_triple_loop_gets_no_matmul_and_its_timings_outlast_a_restart(tmp_path):
    source = c_kernel(
        "const int64_t k = in[0].shape[1], m = in[1].shape[1]; const float *w = in[1].data;"
        + each(
            "double s = 0; for (int64_t j = 0; j < k; j++)"
            " s += (double)x[i / m * k + j] * w[j * m + i % m]; y[i] = s"
        )
    )
    when = f"{F32} and x1.ndim == 2 and x2.ndim == 2 and size <= 200000"
    x, w, stays = normal(128, 384), normal(384, 384), {"OPYARD_DATABASE": ""}

    def remarks(yard):
        return [note for note in yard.explain("matmul", x, w).notes if "loops3 lost" in note]

    with native_server(tmp_path, env=stays) as server, opyard.connect(server.url) as yard:
        yard.ops.matmul(x, w)
        report = yard.register_kernel("matmul", "loops3", source, when=when)
        assert not any(row.takes for row in report.timings)
        assert any("times slower" in note for note in report.notes), str(report)
        for rows in (3, 50, 128):
            with yard.profile() as steps:
                assert_allclose(
                    yard.jit(lambda a, b: a @ b + 1)(x[:rows], w), x[:rows] @ w + 1, atol=1e-3
                )
            assert "loops3" not in [step.kernel for step in steps]
        said = remarks(yard)
    with native_server(tmp_path, env=stays) as server, opyard.connect(server.url) as yard:
        assert remarks(yard) == said != []


def test_giving_no_priority_leaves_a_stored_kernels_as_it_is(native):
    op, options = new_op(native), {"when": f"{F32} and x.shape == (8,)"}
    native.register_kernel(op, "mine", c_kernel(DOUBLE), priority="optimized", **options)
    assert native.register_kernel(op, "mine", c_kernel(DOUBLE), **options).version == 1
    assert ran(native, op, normal(8)) == "mine@1"
    assert (
        native.register_kernel(op, "mine", c_kernel(DOUBLE), replace=True, **options).version == 2
    )
    assert native.kernels(op)[0].measured
