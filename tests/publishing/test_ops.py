"""Ops that clients register with a body, against the same functions in NumPy."""

import functools
import inspect
import itertools
import pydoc
import threading

import httpx
import numpy as np
import pytest
from scipy import special

import opyard
from opyard import Spec
from support.placed_ops import library
from support.servers import server_thread
from support.traces import Traces

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 4, 6), np.float32)
W = RNG.standard_normal((6, 3), np.float32)
NAMES = (f"team.op{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir, library) as (url, engine):
        yield url, engine


@pytest.fixture(scope="module")
def author(served):
    with opyard.connect(served[0]) as yard:
        yield yard


@pytest.fixture(scope="module")
def other(served):
    with opyard.connect(served[0], transport="http") as yard:
        yield yard


@pytest.fixture(scope="module")
def web(served):
    with httpx.Client(base_url=served[0], trust_env=False) as client:
        yield client


@pytest.fixture
def name():
    return next(NAMES)


def swiglu(gate, up):
    """A gated unit."""
    return gate / (1 + np.exp(-gate)) * up


def halves(x, *, axis=-1):
    first, second = np.split(x, 2, axis=axis)
    return first * special.expit(second), np.argmax(x, axis=axis)


def blend(x, y, alpha=0.25, *, flip=False, keep=2, order=(1, 0)):
    mixed = np.where(flip, y, x) * (1 - alpha) + np.sqrt(alpha) * y
    return np.transpose(mixed[..., : keep + 1], order)


def assert_like(actual, expected):
    several = isinstance(expected, tuple)
    for found, wanted in zip(actual, expected, strict=True) if several else [(actual, expected)]:
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("body", "args", "kwargs"),
    [
        (swiglu, (X, Y), {}),
        (swiglu, (X[0].astype("f8"), Y[:, :1]), {}),
        (swiglu, (X[:0], Y[0]), {}),
        (swiglu, (X, 2.0), {}),
        (halves, (X,), {}),
        (halves, (X,), {"axis": 0}),
        (lambda x: np.tanh(x @ W + np.float32(2)), (X,), {}),
        (lambda x, ids: x[ids], (X, np.array([3, 0])), {}),
        (lambda x: x.reshape(-1, 2).T, (X,), {}),
        (lambda x: (x, x), (X,), {}),
        (lambda x: W, (X,), {}),
        (lambda x, p=2: abs(x) ** p, (X,), {"p": 3}),
        (lambda x, axis=0: x.sum(axis=axis + 1, keepdims=True), (X,), {"axis": -2}),
    ],
)
def test_a_body_computes_what_numpy_does_for_any_shape(author, other, name, body, args, kwargs):
    author.register_op(name, body)
    assert_like(other.ops[name](*args, **kwargs), body(*args, **kwargs))


def test_a_body_that_indexes_refuses_a_mask_and_loses_no_write(author, other, name):
    def clear_row(x, row=0):
        y = x * 2
        y[row][...] = 0
        return y

    with pytest.raises(TypeError, match="reads a shape"):
        author.register_op(name, clear_row)
    author.register_op(name, lambda x, ids: x[ids])
    with pytest.raises(TypeError, match="bool"):
        other.ops[name](X, X[:, 0] > 0)


def test_parameters_with_defaults_are_typed_attributes(author, other, name):
    author.register_op(name, blend)
    op = other.ops[name]
    types = {each.name: each.type for each in op.schema.attributes}
    assert types == {"alpha": "Float", "flip": "Bool", "keep": "Int", "order": "Ints"}
    for kwargs in ({}, {"alpha": 1, "flip": True}, {"keep": 4, "order": (0, 1)}):
        np.testing.assert_allclose(op(X, Y, **kwargs), blend(X, Y, **kwargs), 1e-5, 1e-6)
    with pytest.raises(TypeError, match="keep must be Int"):
        op(X, Y, keep=1.5)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, axis=-1: x.sum(axis) if isinstance(axis, int) else x * 0,
        lambda x, axis=-1: x.sum(axis if isinstance(axis, tuple) else (axis,)),
        lambda x, by=2.0: x * by if np.isscalar(by) else x * 0,
        lambda x, w=W: x @ w,
        functools.partial(lambda x, w, by: x @ w * by, w=W, by=3.0),
    ],
)
def test_a_body_sees_its_defaults_as_python_would(author, other, name, body):
    author.register_op(name, body)
    np.testing.assert_allclose(other.ops[name](X), body(X), 1e-5, 1e-6)


def test_a_body_that_reads_an_output_which_an_input_lacks_is_refused(author, name):
    nodes = [{"name": "v", "op": "input"}, {"name": "r", "op": "output", "args": [{"ref": "v/z"}]}]
    reply = httpx.put(f"{author.url}/v1/ops/{name}", json={"body": {"nodes": nodes}})
    assert "has no output 'z'" in reply.json()["detail"]


def test_a_string_passes_through_and_an_annotation_makes_a_float(author, name):
    def body(x, *, how="none", gain: float = 2):
        return author.ops.gelu(x, approximate=how) * gain

    expected = author.ops.gelu(X, approximate="tanh") * np.float32(0.5)
    assert_like(author.register_op(name, body)(X, how="tanh", gain=0.5), expected)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: x.reshape(x.shape[::-1]), r"test_ops.py:\d+: This reads a shape.*yard.jit"),
        (lambda x: x.astype(x.dtype), "reads a shape or a dtype"),
        (lambda x, how="a": x if how == "a" else -x, "attribute how"),
        (lambda x, n=2: sum([x] * n), "attribute n"),
        (lambda x, bias=None: x, "bias would be an attribute"),
        (lambda x, *, eps: x, "eps would be an attribute"),
        (lambda *xs: xs[0], r"cannot take \*xs"),
        (lambda x: {"y": x}, "not a dict"),
        (lambda x: None, "not a NoneType"),
        ("x + 1", "not a str"),
    ],
)
def test_a_body_that_cannot_be_traced_once_is_told_what_to_do(author, name, body, advice):
    with pytest.raises(opyard.InvalidCall, match=advice):
        author.register_op(name, body)
    assert name not in author.ops


def test_others_see_it_at_once_in_listings_help_and_rest(author, other, web, name):
    assert name not in other.ops
    author.register_op(name, swiglu)
    assert name in list(other.ops)
    assert str(inspect.signature(other.ops[name])) == "(gate, up)"
    assert "A gated unit." in pydoc.render_doc(other.ops[name])
    assert web.get("/v1/ops", params={"q": name, "dtype": "float32"}).json()["ops"][0]["devices"]
    assert other.has_kernel(name)
    assert other.infer(name, Spec((2, 1), "int8"), Spec((5,), "float32")) == Spec((2, 5), "float32")
    reply = web.post(f"/v1/ops/{name}/run", json={"args": [[0.0], [3.0]]}).json()
    assert (reply["op"], reply["outputs"][0]["data"]) == (f"{name}@1", [0.0])


def test_it_fuses_with_its_neighbours(author, other, name):
    author.register_op(name, swiglu)
    function = other.jit(lambda x, y: other.ops[name](x + 1, y) * 2)
    (step,) = function.explain(X, Y).steps
    assert (step.ops[0], step.ops[-1], "exp" in step.ops) == ("add", "multiply", True)
    assert_like(function(X, Y), swiglu(X + 1, Y) * 2)


def test_captured_arrays_belong_to_the_op_and_not_to_its_author(served, other, name):
    weights = W.copy()
    with opyard.connect(served[0]) as passer_by:
        resident = passer_by.put(W)[:, ::-1]
        passer_by.register_op(name, lambda x: x @ weights + x @ resident)
    weights[:] = 0
    assert_like(other.ops[name](X), X @ W + X @ W[:, ::-1])
    with pytest.raises(ValueError, match=rf"{name}\(float32\[4,5\]\).*5 and 6"):
        other.ops[name](X[:, :5])


def test_a_signature_beside_a_body_names_lengths_and_must_agree(author, name):
    def distances(x, y):
        return np.sqrt(((x[..., None, :] - y[..., None, :, :]) ** 2).sum(axis=-1))

    op = author.register_op(name, distances, signature="(m,d),(n,d)->(m,n)")
    integers = np.arange(12).reshape(2, 6)
    assert_like(op(integers, integers), distances(integers, integers))
    with pytest.raises(ValueError, match="dimension d is 6, but 1"):
        op(X, X[:, :1])
    with pytest.raises(opyard.InvalidCall, match="the signature says"):
        author.register_op(f"{name}b", distances, signature="(m,d),(n,d)->(m,d)")
    with pytest.raises(opyard.InvalidCall, match="signature has 1 inputs"):
        author.register_op(f"{name}b", distances, signature="(m)->(m)")


def test_versions_pins_and_rollback(author, other, name):
    traced = other.jit(lambda x: other.ops[name](x) + 0)

    def results():
        return [float(f(np.float64(0))) for f in (other.ops[name], author.ops[name], traced)]

    for _ in range(2):
        assert author.register_op(name, lambda x: x + 1).schema.version == 1
    assert results() == [1] * 3
    with pytest.raises(opyard.AlreadyExists, match="replace=True"):
        author.register_op(name, lambda x: x + 1.0)
    for _ in range(2):
        assert author.register_op(name, lambda x: x + 2, replace=True).schema.version == 2
    assert results() == [2] * 3
    assert (other.ops[f"{name}@1"](0), f"{name}@1" in other.ops) == (1, True)
    author.rollback(name, to=1)
    assert results() == [1] * 3
    with pytest.raises(opyard.NotFound, match="no version 9, only 1, 2"):
        author.rollback(name, to=9)
    with pytest.raises(opyard.NotFound, match=f"only {name}@1, {name}@2"):
        other.ops[f"{name}@3"]

    author.remove_op(name)
    with pytest.raises(opyard.NotFound):
        other.ops[name](0)
    assert author.register_op(name, lambda x: x + 3).schema.version == 3
    assert results() == [3] * 3
    assert f"{name}@1" not in other.ops


@pytest.mark.parametrize(
    ("old", "new", "use"),
    [
        (lambda x: x[:2], lambda x: x[:3], lambda op, x: op(x) / op(x).shape[0]),
        (lambda x: x > 0, lambda x: x + 1, lambda op, x: x.astype(op(x).dtype)),
        (lambda x: (x, -x), lambda x: (x, -x, x + 1), lambda op, x: op(x)[-1]),
        (lambda x: -x, lambda x: (x, -x), lambda op, x: op(x)[0]),
    ],
    ids=["shape", "dtype", "more-outputs", "a-tuple"],
)
def test_a_jit_function_is_traced_again_for_another_version(author, other, name, old, new, use):
    author.register_op(name, old)
    traces = Traces()
    function = other.jit(lambda x: traces.note() or use(other.ops[name], x))
    assert_like(function(X), use(old, X))
    author.register_op(name, new, replace=True)
    assert_like(function(X), use(new, X))
    author.rollback(name)
    assert function.explain(X).steps
    assert_like(function(X), use(old, X))
    author.register_op(f"{name}b", new)
    before = other.traffic.round_trips
    assert_like(function(X), use(old, X))
    assert (other.traffic.round_trips - before, len(traces)) == (1, 3)
    author.remove_op(name)
    with pytest.raises(opyard.NotFound, match="no op named"):
        function(X)


def test_a_jit_function_follows_an_op_that_it_only_infers(author, other, name):
    function = other.jit(lambda x: x * other.infer(name, x).shape[0])
    for rows in (2, 3):
        author.register_op(name, lambda x, rows=rows: x[:rows], replace=True)
        assert_like(function(X), X * rows)


def test_a_jit_function_whose_op_is_replaced_during_every_trace_gives_up(author, other, name):
    author.register_op(name, lambda x: -x)
    steps = Traces()

    def overtaken(x):
        result = other.ops[name](x)
        steps.note()
        author.register_op(name, lambda x: x + len(steps), replace=True)
        return result

    with pytest.raises(opyard.Rejected, match=f"version 3 of {name}, which is now {name}@4"):
        other.jit(overtaken)(X)


def test_a_graph_is_refused_only_for_versions_that_it_assumes(author, web, name):
    nodes = [
        {"name": "f", "op": name, "args": [0]},
        {"name": "y", "op": "output", "args": [{"ref": "f/out"}]},
    ]
    uploads = [{"nodes": nodes}, *({"nodes": nodes, "assumes": {name: n}} for n in (1, 2))]
    paths = [f"/v1/graphs/{web.post('/v1/graphs', json=each).json()['id']}" for each in uploads]
    for step, statuses in ((1, [200, 200, 409]), (2, [200, 409, 200])):
        author.register_op(name, lambda x, step=step: x + step, replace=True)
        for action in ("run", "infer", "explain"):
            replies = [web.post(f"{path}/{action}", json={}) for path in paths]
            assert [reply.status_code for reply in replies] == statuses
            assert replies[statuses.index(409)].json()["op"] == name
    for bad in ([name], {name: "1"}, {name: 2**64}, {"": 1}):
        assert web.post("/v1/graphs", json={"nodes": nodes, "assumes": bad}).status_code == 422


def test_a_rollback_that_is_sent_twice_goes_back_once(author, web, name):
    for step in (1, 2, 3):
        author.register_op(name, lambda x, step=step: x + step, replace=True)
    for _ in range(2):
        web.post(f"/v1/ops/{name}/rollback", json={"request_id": "once"})
    assert author.ops[name](0) == 2
    author.rollback(name)
    assert author.ops[name](0) == 1


def test_a_client_that_knows_an_old_version_calls_the_new_one_as_it_is(author, other, name):
    author.register_op(name, lambda x, y=1.0: x * y)
    op = other.ops[name]
    author.register_op(name, lambda x, y: (x * y, x), replace=True)
    assert_like(op(X, Y), (X * Y, X))
    author.register_op(name, lambda x, y: x - y, doc="Newest.", replace=True)
    assert_like(op(X, Y), X - Y)
    assert op.__doc__ == "Newest."


def test_a_body_pins_what_it_calls_and_keeps_it_from_going(author, name):
    inner = author.register_op(name, lambda x: x + 1)
    outer = author.register_op(f"{name}_user", lambda x: inner(x) * 10)
    author.register_op(name, lambda x: x + 2, replace=True)
    assert (inner(0), outer(0)) == (2, 10)
    for spelled in (name, f"{name}@1"):
        with pytest.raises(opyard.Rejected, match=f"used by {name}_user@1"):
            author.remove_op(spelled)
    with pytest.raises(opyard.Rejected, match="Roll back first"):
        author.remove_op(f"{name}@2")
    # A new version may build on an old one of the same op.
    assert author.register_op(name, lambda x: inner(x) + 5, replace=True)(0) == 7
    author.remove_op(f"{name}_user")
    author.remove_op(name)
    assert name not in author.ops


def test_nesting_is_refused_before_it_can_multiply_the_work(author, name):
    op = author.register_op(name, lambda x: x + 1)
    with pytest.raises(opyard.LimitExceeded, match="100,000 calls"):
        for level in range(6):
            op = author.register_op(
                f"{name}_{level}", (lambda f: lambda x: sum(f(x + n) for n in range(10)))(op)
            )


def test_a_call_in_flight_finishes_on_the_plan_it_began_with(author, other, name, tmp_path):
    author.register_op(name, lambda x: author.ops["t.hold"](x, folder=str(tmp_path)) @ W)
    results = []
    caller = threading.Thread(target=lambda: results.append(other.ops[name](X)))
    caller.start()
    while caller.is_alive() and not (tmp_path / "held").exists():
        caller.join(0.01)
    author.remove_op(name)
    (tmp_path / "released").touch()
    caller.join()
    assert_like(results[0], X @ W)


def test_weights_leave_memory_with_their_last_op(served, author, name):
    quota, weights = served[1].hardware.cpu.quota, RNG.standard_normal(50_000)
    for each in (name, f"{name}b"):
        author.register_op(each, lambda x: x + weights)(1.0)
    author.ops.add(1, 1)  # which carries the frees of the captured copies
    held = quota.used
    author.remove_op(name)
    np.testing.assert_array_equal(author.ops[f"{name}b"](0.0), weights)
    assert quota.used == held
    author.remove_op(f"{name}b")
    assert weights.nbytes <= held - quota.used < 2 * weights.nbytes


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ({"op": "nonesuch", "args": [{"ref": "x/out"}]}, "no op named 'nonesuch'"),
        ({"op": "add", "args": [{"ref": "x/out"}, {"attribute": "k"}]}, "attribute 'k'"),
        ({"op": "variable", "kwargs": {"id": "gone"}}, "is lost"),
    ],
)
def test_a_bad_graph_over_rest_registers_nothing(web, name, call, complaint):
    result = {"name": "y", "op": "output", "args": [{"ref": "f/out"}]}
    body = {"nodes": [{"name": "x", "op": "input"}, {"name": "f", **call}, result]}
    reply = web.put(f"/v1/ops/{name}", json={"body": body})
    assert reply.is_client_error
    assert complaint in reply.json()["detail"]
    assert web.get(f"/v1/ops/{name}").status_code == 404


def test_a_named_array_is_shared_until_it_is_deleted(served, author, other, web):
    quota = served[1].hardware.cpu.quota
    first = author.put(X.T, name="team.vectors")
    held = quota.used
    second = other.get("team.vectors")
    assert quota.used <= held
    first.free()
    np.testing.assert_array_equal(second.numpy(), X.T)
    with pytest.raises(ValueError, match="cannot be written"):
        second += 1
    reply = web.post("/v1/ops/sum/run", json={"args": [{"id": "team.vectors"}]}).json()
    assert reply["outputs"][0]["data"] == pytest.approx([X.sum()], 1e-5)
    assert [(a["name"], a["shape"]) for a in web.get("/v1/arrays").json()["arrays"]] == [
        ("team.vectors", [6, 4])
    ]

    author.put(X.T, name="team.vectors")
    with pytest.raises(opyard.AlreadyExists, match="replace=True"):
        author.put(Y, name="team.vectors")
    author.put(author.put(Y)[::2], name="team.vectors", replace=True)
    np.testing.assert_array_equal(other.get("team.vectors").numpy(), Y[::2])
    np.testing.assert_array_equal(second.numpy(), X.T)
    other.delete("team.vectors")
    for action in (author.get, author.delete):
        with pytest.raises(opyard.NotFound, match=r"team\.vectors"):
            action("team.vectors")
    with pytest.raises(opyard.InvalidCall, match=r"namespace\.name"):
        author.put(X, name="vectors")


@pytest.mark.slow
def test_a_private_server_keeps_nothing():
    for body in (lambda x: x + 1, lambda x: x + 2):
        with opyard.local() as yard:
            assert yard.register_op("team.mine", body).schema.version == 1
