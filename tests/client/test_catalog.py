"""The mirrored catalog, and the questions that a client can ask without running anything."""

import inspect
import pydoc

import numpy as np
import pytest

import opyard
from opyard import Spec
from support.servers import server_thread

X = np.ones((2, 3), np.float32)


def test_the_catalog_mirrors_the_servers(yard, rest):
    names = [op["name"] for op in rest.get("/v1/ops").json()["ops"]]
    assert list(yard.ops) == names
    assert len(yard.ops) == len(names)
    assert "softmax" in yard.ops
    assert "sofmax" not in yard.ops
    assert {"softmax", "add", "topk"} <= set(dir(yard.ops))
    assert yard.ops["add"](X, 1).tolist() == (X + 1).tolist()


@pytest.mark.parametrize(
    "declared",
    [
        "softmax(x, axis=-1)",
        "gelu(x, approximate='none')",
        "layer_norm(x, weight=None, bias=None, eps=1e-05)",
        "rms_norm(x, weight=None, eps=1e-06)",
        "attention(q, k, v, mask=None, causal=False, scale=None)",
        "topk(x, k, axis=-1, largest=True)",
        "add(x1, x2)",
    ],
)
def test_help_shows_the_real_signature_and_doc(yard, declared):
    name = declared.partition("(")[0]
    op = getattr(yard.ops, name)
    assert f"{name}{inspect.signature(op)}" == declared
    page = pydoc.render_doc(op, renderer=pydoc.plaintext)
    assert declared in page
    assert op.schema.doc and op.schema.doc.splitlines()[0] in page


def test_every_op_has_a_signature(yard):
    for name in yard.ops:
        schema = yard.ops[name].schema
        expected = [each.name for each in schema.inputs + schema.attributes]
        assert list(inspect.signature(yard.ops[name]).parameters) == expected


def test_a_schema_lists_inputs_outputs_attributes_and_flags(yard, rest):
    schema = yard.ops.topk.schema
    assert [each.name for each in schema.inputs] == ["x"]
    assert [each.name for each in schema.outputs] == ["values", "indices"]
    assert [(each.name, each.required) for each in schema.attributes[:2]] == [
        ("k", True),
        ("axis", False),
    ]
    assert list(yard.ops.take.schema.flags) == rest.get("/v1/ops/take").json()["flags"] != []


def test_an_unknown_op_is_not_found_and_gets_a_suggestion(yard):
    for ask in (yard.ops.__getitem__, yard.kernels, yard.has_kernel, yard.infer, yard.explain):
        with pytest.raises(opyard.NotFound, match="Did you mean softmax"):
            ask("sofmax")
    assert not hasattr(yard.ops, "sofmax")


def test_has_kernel_answers_for_a_dtype_and_a_device(any_yard):
    assert any_yard.has_kernel("add") is True
    assert any_yard.has_kernel("add", dtype="float16", device="cpu")
    assert any_yard.has_kernel("softmax", dtype=np.float32)
    assert any_yard.has_kernel("add", dtype="float16", device="cuda") is False
    assert not any_yard.using(device="cuda").has_kernel("add")
    assert not any_yard.has_kernel("bitwise_and", dtype="float32")


def test_has_kernel_is_exact_for_arrays_and_specs(any_yard):
    assert any_yard.has_kernel("matmul", X, Spec((3, 5), "float32"))
    assert any_yard.has_kernel("sum", any_yard.put(X), axis=1, dtype="float64")
    assert not any_yard.has_kernel("matmul", X, X)
    assert not any_yard.has_kernel("add", X, X, device="cuda")


def test_kernels_are_described_as_the_server_lists_them(yard, rest):
    fields = ("name", "device", "when", "priority", "available")
    listed = rest.get("/v1/ops/matmul/kernels").json()["kernels"]
    assert len(listed) > 1
    assert [[getattr(k, each) for each in fields] for k in yard.kernels("matmul")] == [
        [k[each] for each in fields] for k in listed
    ]
    assert {k.available for k in yard.kernels("matmul", device="cuda")} == {False}


def test_infer_gives_specs(any_yard):
    spec = any_yard.infer("matmul", Spec((2, 3), "float32"), Spec((3, 5), "float32"))
    assert (spec.shape, spec.dtype) == ((2, 5), np.float32)
    assert any_yard.infer("add", any_yard.put(X), 1.5) == Spec.of(X)
    assert any_yard.infer("topk", X, k=1) == (Spec((2, 1), "float32"), Spec((2, 1), "int64"))
    with pytest.raises(ValueError, match="matmul"):
        any_yard.infer("matmul", X, X)


def test_questions_send_no_data(yard):
    large, before = np.ones(10**6), yard.traffic.bytes_sent
    for ask in (yard.infer, yard.explain, yard.has_kernel):
        ask("add", large, large)
    assert yard.traffic.bytes_sent - before < 2000


def test_explain_says_why_every_candidate_won_or_lost(any_yard):
    plan = any_yard.explain("matmul", X, Spec((3, 5), "float32"))
    (step,) = plan.steps
    assert {each.kernel for each in step.candidates} == {k.name for k in any_yard.kernels("matmul")}
    assert [each.kernel for each in step.candidates if each.chosen] == [step.kernel]
    for each in step.candidates:
        assert each.reason and f"{each.kernel}: {each.reason}" in str(plan)


@pytest.fixture(scope="module")
def own_url(data_dir):
    with server_thread(data_dir) as (url, _):
        yield url


METADATA = {"signature": "(m,d),(n,d)->(m,n)", "inputs": ["x", "y"], "attrs": {"p": 2.0}}


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_another_client_sees_an_op_registered_by_metadata(own_url, transport):
    name = f"team.dist_{transport}"
    with opyard.connect(own_url, transport=transport) as author, opyard.connect(own_url) as other:
        assert name not in other.ops
        author.register_op(name, **METADATA, doc="Pairwise distances.")
        op = other.ops[name]
        assert (str(inspect.signature(op)), op.__doc__) == ("(x, y, p=2.0)", "Pairwise distances.")
        assert other.infer(name, X, X[:1], p=1).shape == (2, 1)
        assert other.kernels(name) == []
        assert not other.has_kernel(name)
        assert not other.has_kernel(name, X, X)
        for call in (op, other.jit(lambda x, y: op(x, y))):
            with pytest.raises(opyard.NoKernel, match="no kernels"):
                call(X, X)


def test_registering_again_does_nothing_unless_the_op_differs(own_url):
    with opyard.connect(own_url) as yard:
        first, second = (yard.register_op("team.twice", **METADATA) for _ in range(2))
        assert first.schema == second.schema
        with pytest.raises(opyard.AlreadyExists):
            yard.register_op("team.twice", signature="(n)->()")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bare", {}),
        ("..", {}),
        ("team/x.y", {}),
        ("team.bad", {"signature": "(m,d"}),
        ("team.bad", {"inputs": ["x"]}),
        ("team.bad", {"attrs": {"x": 1}}),
        ("team.bad", {"attrs": {"lambda": 1}}),
        ("team.bad", {"attrs": {"p": object()}}),
    ],
)
def test_bad_metadata_is_refused(own_url, name, changes):
    with opyard.connect(own_url) as yard:
        with pytest.raises(opyard.InvalidCall):
            yard.register_op(name, **METADATA | changes)
        assert name not in yard.ops
