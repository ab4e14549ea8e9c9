"""Publishing a kernel: its errors, its report, its versions, and when it is chosen."""

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from support.native import DOUBLE, F32, SMALL, c_kernel, each, new_op, ran

heavy = pytest.mark.heavy
X = np.arange(8, dtype=np.float32)
FIRST, SECOND = c_kernel(DOUBLE), c_kernel(each("y[i] = x[i] + x[i]"))


@pytest.fixture(scope="module")
def native(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


@pytest.fixture
def op(native):
    return new_op(native)


def test_kernels_are_refused_without_the_flag(yard):
    with pytest.raises(opyard.Unauthorized, match="--allow-native-kernels"):
        yard.register_kernel("negative", "mine", FIRST)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["LF", "BOM"])
def test_a_compile_error_has_the_line_of_the_author(native, op, start, newline):
    source = c_kernel("int broken = ;")
    line = source.splitlines().index("  int broken = ;") + 1
    with pytest.raises(opyard.Rejected, match=rf"kernel\.c:{line}:\d+: error") as caught:
        native.register_kernel(op, "avx", start + source.replace("\n", newline), when=SMALL)
    assert str(caught.value).count("error") == 1
    assert native.kernels(op) == []


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"when": "sise > 3"}, opyard.Rejected, "nothing named 'sise'"),
        ({"when": "open('x')"}, opyard.Rejected, "not allowed"),
        ({"when": f"{SMALL} and size < 0"}, opyard.Rejected, "Nothing can check"),
        pytest.param({"when": f"{F32} and size == 0"}, opyard.Rejected, "not empty", marks=heavy),
        ({"scratch": "size - 100"}, opyard.Rejected, "negative"),
        ({"scratch": 2**60}, opyard.LimitExceeded, "bytes"),
        ({"block": 32}, opyard.InvalidCall, "for CUDA"),
        ({"language": "cuda"}, opyard.Rejected, "cannot verify"),
        ({"name": "a@1"}, opyard.InvalidCall, "cannot name"),
        ({"op": "negative", "name": "numpy"}, opyard.AlreadyExists, "built-in"),
        ({"op": "no.such"}, opyard.NotFound, "no.such"),
        ({"source": "int other;"}, opyard.Rejected, "kernel"),
        ({"cases": [((X,), X[:2])]}, opyard.InvalidCall, "Case 1"),
    ],
)
def test_a_bad_upload_says_what_is_wrong(native, op, options, error, says):
    upload = {"op": op, "name": "avx", "source": FIRST, "when": SMALL} | options
    with pytest.raises(error, match=says):
        native.register_kernel(**upload)
    assert native.kernels(op) == []


def test_a_dry_run_reports_and_publishes_nothing(native):
    op = new_op(native, lambda x: x * 4 / 2)
    when = f"{F32} and x.shape == (512, 1024)"
    report = native.register_kernel(op, "avx", FIRST, when=when, dry_run=True)
    assert (report.version, report.max_error, list(report.shadowed_by)) == (None, 0, [])
    assert report.trials >= 10
    assert "float32[512,1024]" in report.timed_on
    assert report.baseline == "fused by loops"
    assert report.speedup == pytest.approx(report.baseline_seconds / report.seconds)
    assert "was not published" in str(report)
    assert native.kernels(op) == []


def test_every_client_uses_a_published_kernel_at_once(native, op):
    with opyard.connect(native.url) as other:
        traced = other.jit(lambda x: other.ops[op](x + 1) * 3)
        before = traced(X)
        native.register_kernel(op, "avx", FIRST, when=SMALL, priority="optimized")
        assert ran(other, op, X) == "avx@1"
        with other.profile() as steps:
            assert_array_equal(traced(X), before)
        assert "avx" in [step.kernel for step in steps]
    url = f"{native.url}/v1/ops/{op}/kernels/avx"
    assert httpx.get(url, trust_env=False).json()["source"] == FIRST


def test_versions_are_added_pinned_rolled_back_and_removed(native, op):
    def publish(source, **options):
        return native.register_kernel(op, "avx", source, when=SMALL, priority=10, **options).version

    assert [publish(FIRST), publish(FIRST)] == [1, 1]
    with pytest.raises(opyard.AlreadyExists, match="replace=True"):
        publish(SECOND)
    assert publish(SECOND, replace=True) == 2
    assert [ran(native, op, X), ran(native.using(kernel="avx@1"), op, X)] == ["avx@2", "avx@1"]
    native.rollback(op, kernel="avx")
    assert [ran(native, op, X), ran(native.using(kernel="avx@2"), op, X)] == ["avx@1", "avx@2"]
    native.remove_kernel(op, "avx")
    assert "avx" not in ran(native, op, X)
    assert publish(FIRST) == 3


def test_on_a_tie_a_published_kernel_beats_a_built_in_one_and_the_newest_wins(native):
    built_in = ran(native, "negative", X)
    priority = next(k.priority for k in native.kernels("negative") if k.name == built_in)
    source = c_kernel(each("y[i] = -x[i]"))
    for name in ("older", "newer"):
        native.register_kernel("negative", name, source, when=SMALL, priority=priority)
        assert ran(native, "negative", X) == f"{name}@1"
    native.disable_kernel("negative", "newer")
    assert ran(native, "negative", X) == "older@1"
    native.enable_kernel("negative", "newer")
    assert ran(native, "negative", X) == "newer@1"


@heavy
def test_the_report_names_what_would_be_chosen_instead(native, op):
    def shadowed_by(name, priority):
        return native.register_kernel(op, name, FIRST, when=SMALL, priority=priority).shadowed_by

    assert shadowed_by("low", "default") == ["expander"]
    assert "low" not in ran(native, op, X)
    assert shadowed_by("high", 20) == []
    assert shadowed_by("middle", "optimized") == ["high"]
    assert shadowed_by("risky", "experimental") == ["experimental"]
    assert ran(native, op, X) == "high@1"
    assert ran(native.using(experimental=True), op, X) == "risky@1"


@heavy
def test_a_kernel_that_inherited_its_cases_is_the_same_after_others_bring_new_ones(native):
    op = new_op(native, None, signature="(n)->(n)")
    for name, cases in {"a": [((X,), 2 * X)], "b": [], "c": [((-X,), -2 * X)]}.items():
        native.register_kernel(op, name, FIRST, when=SMALL, cases=cases)
    assert native.register_kernel(op, "b", FIRST, when=SMALL).version == 1
