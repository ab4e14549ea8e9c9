"""A kernel is given only what verification tried, and its author is told of the rest."""

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from opyard_service.publishing.verification import verifier
from support.models import normal
from support.native import DOUBLE, F32, SMALL, c_kernel, each, native_server, new_op, publish, ran
from support.servers import server_thread

pytestmark = pytest.mark.heavy

LINEAR = """const float *w = in[1].data, *b = in[2].data;
  const int64_t depth = in[0].shape[1], width = in[1].shape[1];""" + each(
    "double sum = b[i % width]; for (int k = 0; k < depth; k++)"
    " sum += (double)x[i / width * depth + k] * w[k * width + i % width]; y[i] = sum"
)
ROW_SCALE = "const float *g = in[1].data;" + each("y[i] = x[i] * g[i / in[0].shape[1]]")


@pytest.fixture(scope="module")
def yard(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


# Broadcasting


def test_a_kernel_that_broadcasts_only_leading_axes_is_given_no_other_kind(yard):
    op = new_op(yard, lambda a, b, c: a * b + c)
    body = "const float *b = in[1].data, *c = in[2].data;"
    body += each("y[i] = x[i % in[0].size] * b[i % in[1].size] + c[i % in[2].size]")
    assert "broadcast" in publish(yard, op, body).notes[0]
    a, b, c = normal(2, 3), normal(2, 1), normal(3)
    assert_allclose(yard.ops[op](a, b, c), a * b + c, rtol=1e-5)
    assert ran(yard, op, a, a, a) == "mine@1"


@pytest.mark.parametrize(
    ("function", "body", "when", "plain", "stretched"),
    [
        (
            lambda x, w, b: x @ w + b,
            LINEAR,
            "x.ndim == 2 and w.ndim == 2 and b.ndim <= 1",
            [[(2, 3), (3, 5), (5,)], [(4, 4), (4, 4), (4,)], [(1, 3), (3, 1), (1,)]],
            [[(2, 3), (3, 5), (1,)], [(2, 3), (3, 1), (5,)], [(2, 3), (3, 5), ()]],
        ),
        (
            lambda x, g: x * g[:, None],
            ROW_SCALE,
            "x.ndim == 2 and g.ndim == 1",
            [[(3, 2), (3,)], [(1, 2), (1,)]],
            [[(3, 2), (1,)], [(1, 2), (3,)]],
        ),
    ],
    ids=["linear", "row scale"],
)
def test_broadcasting_inside_a_body_is_withheld(yard, function, body, when, plain, stretched):
    op = new_op(yard, function)
    assert "length of 1" in publish(yard, op, body, f"{SMALL} and {when}").notes[0]
    for shapes in plain + stretched:
        args = [normal(*shape) for shape in shapes]
        assert_allclose(yard.ops[op](*args), function(*args), atol=1e-5)
        assert (ran(yard, op, *args) == "mine@1") == (shapes in plain)


def test_a_kernel_whose_condition_asks_for_broadcasting_must_get_it_right(yard):
    op = new_op(yard, lambda x, g: x * g)
    when = f"{SMALL} and x.ndim == 2 and g.ndim == 2 and g.shape == (x.shape[0], 1)"
    with pytest.raises(opyard.Rejected):
        publish(yard, op, ROW_SCALE.replace("i / in[0].shape[1]", "i"), when)


# Ops with no reference


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (each("y[i] = 2 * x[i]; if (n % 8) y[n] = 0"), "past the end"),
        (each("if (i < n / 8 * 8) y[i] = 2 * x[i]"), "wrote nothing"),
        (DOUBLE + each("if (x[i] < 0) ((float *)x)[i] = 0"), "changed its input"),
        (DOUBLE + "if (n > 100000) *(volatile int *)0 = 1;", "SIGSEGV"),
    ],
    ids=["overruns", "drops the tail", "changes its input", "crashes when long"],
)
def test_a_kernel_with_only_cases_is_still_watched_on_other_calls(yard, body, says):
    op, x = new_op(yard, None, signature="(n)->(n)"), np.arange(8, dtype=np.float32)
    with pytest.raises(opyard.Rejected, match=says):
        publish(yard, op, body, F32, cases=[((x,), 2 * x)])


def test_the_note_on_cases_names_the_attribute_values_that_they_leave_out(yard):
    op = new_op(yard, None, signature="(n),(m)->(m)", attrs={"scale": 2.0})
    body = "const int64_t *at = in[1].data;"
    body += each("if (at[i] < 0 || at[i] >= in[0].size) return 1; y[i] = attrs->scale * x[at[i]]")
    x, at = normal(4), np.array([3, 0])
    when = f"{F32} and x1.ndim == 1 and x2.ndim == 1 and x2.dtype == 'int64'"
    (note,) = publish(yard, op, body, when, cases=[((x, at), 2 * x[at])]).notes
    assert "only on the cases" in note
    assert "scale=4.0" in note
    assert "scale=2.0" not in note
    assert ran(yard, op, normal(200_000), at) == "mine@1"


def test_a_kernel_of_a_built_in_op_with_a_0_d_sample_is_given_long_calls(yard):
    body = "const float *z = in[1].data;" + each("y[i] = x[i] - z[i]")
    yard.register_kernel("subtract", "spare", c_kernel(body), when=F32, priority="fallback")
    a, b = normal(2, 2**18)
    assert_array_equal(yard.using(kernel="spare").ops.subtract(a, b), a - b)
    yard.remove_kernel("subtract", "spare")


def test_a_kernel_that_got_through_no_long_call_is_given_none(yard):
    op, x = new_op(yard, None, signature="(n)->(n)"), normal(8)
    publish(yard, op, f"if (n > 99) return 1; {DOUBLE}", F32, cases=[((x,), 2 * x)])
    with pytest.raises(opyard.NoKernel, match="over 100,000 long"):
        yard.ops[op](normal(200_000))


# Trials that cannot be run


def test_a_kernel_is_not_given_long_calls_if_its_reference_has_no_room_for_them(tmp_path):
    with (
        native_server(tmp_path, "--memory-limit", 20_000_000) as server,
        opyard.connect(server.url) as yard,
    ):
        op = new_op(yard, lambda x: np.stack([x] * 64).cumsum(0)[1])
        body = each("y[i] = n > 70000 ? 0 : 2 * x[i]")
        notes = publish(yard, op, body, f"{F32} and ndim == 1").notes
        assert any("over 100,000 long, since it was not tried" in note for note in notes)
        assert_array_equal(yard.ops[op](x := normal(9)), 2 * x)
        with pytest.raises(opyard.NoKernel, match="over 100,000 long"):
            yard.using(kernel="mine").ops[op](normal(200_000))


@pytest.fixture
def inside(tmp_path):
    """A client, and the engine of its server."""
    with (
        server_thread(tmp_path, allow_native_kernels=True) as (url, engine),
        opyard.connect(url) as client,
    ):
        yield client, engine


def test_a_full_queue_gives_no_verdict(inside, tmp_path, monkeypatch):
    def full(*_, **__):
        raise opyard.LimitExceeded("Too many calls wait.", status=429)

    yard, engine = inside
    op = new_op(yard)
    monkeypatch.setattr(engine, "evaluate", full)
    with pytest.raises(opyard.Unavailable, match="too busy"):
        publish(yard, op, DOUBLE)
    assert not list(tmp_path.rglob("*.verified"))


def test_trials_that_slowness_cuts_short_are_noted_and_withheld(inside, monkeypatch):
    yard, _ = inside
    monkeypatch.setattr(verifier, "_SLOW_SECONDS", 0)
    notes = publish(yard, op := new_op(yard), DOUBLE, f"{F32} and ndim == 1 and size > 0").notes
    assert "already slow" in notes[0]
    assert ran(yard, op, normal(9)) == "mine@1"
    assert ran(yard, op, normal(200_000)) != "mine@1"


def test_a_server_so_busy_that_every_trial_is_slow_still_rejects_a_wrong_kernel(
    inside, monkeypatch
):
    yard, _ = inside
    monkeypatch.setattr(verifier, "_SLOW_SECONDS", 0)
    with pytest.raises(opyard.Rejected, match="past the end of out"):
        publish(yard, new_op(yard), f"{DOUBLE} if (n > 16) y[n] = 0;")


# Processes


def test_closing_the_sandbox_ends_its_workers_and_disables_nothing(inside):
    yard, engine = inside
    publish(yard, op := new_op(yard), DOUBLE)
    assert ran(yard, op, normal(3)) == "mine@1"
    engine.keeper.sandbox.close()
    assert not [x for x in psutil.Process().children() if x.name() == "opyard-kernel"]
    with pytest.raises(opyard.Unavailable, match="shutting down"):
        yard.ops[op](normal(3))


def test_the_compiler_does_not_see_the_secrets_of_the_server(tmp_path, monkeypatch):
    compiler, seen = tmp_path / "cc", tmp_path / "seen"
    compiler.write_text(f'#!/bin/sh\nenv >> {seen}\nexec cc "$@"\n')
    compiler.chmod(0o755)
    for name in ("OPYARD_ADMIN_TOKEN", "OPYARD_DATABASE", "PGPASSWORD"):
        monkeypatch.setenv(name, "not-for-compilers")
    with (
        server_thread(tmp_path, allow_native_kernels=True, compiler=str(compiler)) as (url, _),
        opyard.connect(url) as yard,
    ):
        publish(yard, new_op(yard), DOUBLE)
    assert "PATH=" in seen.read_text()
    assert "not-for-compilers" not in seen.read_text()
