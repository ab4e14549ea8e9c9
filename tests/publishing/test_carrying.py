"""A replaced op keeps the kernels that are right for it, and its author learns of the others."""

import contextlib
import json

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from opyard_service.publishing.served import REPOSITORY
from support.kserve import write_model
from support.models import model
from support.native import DOUBLE, F32, c_kernel, each, new_op, publish, ran
from support.stores import command, serving, stored_bytes
from support.waiting import eventually

heavy = pytest.mark.heavy
X = np.arange(8, dtype=np.float32)
WHEN = f"{F32} and x.shape == (8,)"


@pytest.fixture(scope="module")
def yard(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


@pytest.fixture
def op(yard):
    publish(yard, name := new_op(yard), DOUBLE, WHEN)
    return name


def left_behind(because):
    return pytest.warns(UserWarning, match=f"(?s)The kernel mine gets no calls of .*{because}")


@pytest.mark.filterwarnings("error")
def test_a_kernel_serves_each_version_that_it_is_right_for(yard, op):
    yard.register_op(op, lambda x: x + x, doc="Twice `x`.", replace=True)
    assert ran(yard, op, X) == "mine@2"
    with left_behind("is right"):
        yard.register_op(op, lambda x: x * 3, replace=True)
    assert_array_equal(yard.ops[op](X), 3 * X)
    assert f"It was not carried over to {op}@3" in yard.kernels(op)[0].reason
    assert ran(yard, f"{op}@1", X) == "mine@1"
    yard.rollback(op)
    assert ran(yard, op, X) == "mine@2"


@heavy
def test_a_kernel_that_was_left_behind_is_tried_on_the_next_version(yard, op):
    with left_behind("is right"):
        yard.register_op(op, lambda x: x * 3, replace=True)
    yard.register_op(op, lambda x: x * 2, replace=True)
    assert ran(yard, op, X) == "mine@3"


@heavy
def test_a_kernel_takes_the_place_of_one_that_was_carried_over_without_replace(yard, op):
    yard.register_op(op, lambda x: x * 2, replace=True)
    assert publish(yard, op, DOUBLE, WHEN).version == 2
    assert publish(yard, op, each("y[i] = x[i] + x[i]"), WHEN).version == 3
    with pytest.raises(opyard.AlreadyExists):
        publish(yard, op, DOUBLE, WHEN)
    yard.disable_kernel(op, "mine")
    with left_behind("disabled it"):
        yard.register_op(op, lambda x: x + x, replace=True)
    publish(yard, op, each("y[i] = x[i] + x[i]"), WHEN)
    assert ran(yard, op, X) == "mine@5"


@heavy
@pytest.mark.parametrize(
    ("body", "options", "because"),
    [
        (lambda z: z + z, {}, "nothing named 'x.shape'"),
        (lambda x: x[x > 0], {}, "can have no kernel"),
        (lambda x: (x + x)[2:], {}, "is right"),
        (lambda x: (x + x, x), {}, "wrote nothing"),
        (None, {"signature": "(n)->(n)"}, "Nothing can check"),
    ],
)
def test_an_op_of_another_form_gets_no_kernel_and_a_reason(yard, op, body, options, because):
    with left_behind(f"({because})"):
        yard.register_op(op, body, replace=True, **options)
    assert not [kernel for kernel in yard.kernels(op) if kernel.available]


@heavy
def test_the_reply_has_each_current_kernel_and_their_order_holds(yard):
    op, url = new_op(yard, None, signature="(n)->(n)"), f"{yard.url}/v1/ops"
    options = {"when": WHEN, "priority": 10, "cases": [((X,), 2 * X)], "replace": True}
    for name, comment in [("b", ""), ("b", "// again"), ("a", ""), ("off", "")]:
        yard.register_kernel(op, name, c_kernel(DOUBLE + comment), **options)
    yard.disable_kernel(op, "off")
    declaration = {"signature": "(n)->(n)", "doc": "Twice `x`.", "replace": True}
    first, again = (httpx.put(f"{url}/{op}", json=declaration, trust_env=False) for _ in range(2))
    assert first.json()["kernels"] == [
        {"name": "b", "version": 3, "reason": None},
        {"name": "a", "version": 2, "reason": None},
        {"name": "off", "version": 2, "reason": "It is disabled. anonymous disabled it."},
    ]
    assert again.json()["kernels"] == []
    yard.remove_op(f"{op}@1")
    assert ran(yard, op, X) == "a@2"
    assert "carried over the kernel a@2" in command("show", op, "--url", yard.url)


@heavy
def test_the_cases_of_a_kernel_that_was_left_behind_bind_no_other(yard):
    publish(yard, op := new_op(yard, None, signature="(n)->(n)"), DOUBLE, cases=[((X,), 2 * X)])
    with left_behind("A case expects"):
        yard.register_op(op, signature="(n)->()", replace=True)
    with pytest.raises(opyard.Rejected, match="Give cases"):
        publish(yard, op, "*y = 0;", WHEN)


@heavy
def test_push_says_what_became_of_a_models_kernels(yard, tmp_path):
    def push(nodes, *flags):
        proto = model(f"(float[8] x) => (float[8] y) {{ {nodes} }}")
        (file := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
        return command("push", file, "--name", "carried.m", "--replace", "--url", yard.url, *flags)

    push("y = Add(x, x)")
    publish(yard, "carried.m", DOUBLE, WHEN)
    assert "mine was verified against carried.m@2, and is version 2" in push("y = Sum(x, x)")
    assert "mine gets no calls of carried.m@3" in push("y = Mul(x, x)")
    (kernel,) = json.loads(push("y = Neg(x)", "--json"))["kernels"]
    assert "is right" in kernel["reason"]


@heavy
def test_a_repositorys_new_version_keeps_its_kernels(data_dir, sqlite, tmp_path):
    def write(version, nodes):
        write_model(folder, "m", {version: model(f"(float[8] x) => (float[8] y) {{ {nodes} }}")})

    folder, name = tmp_path / "models", f"{REPOSITORY}.m"
    write(1, "y = Add(x, x)")
    with serving(data_dir, sqlite, allow_native_kernels=True, model_repository=folder) as yard:
        publish(yard, name, DOUBLE, WHEN)
        write(2, "y = Sum(x, x)")
        httpx.post(f"{yard.url}/v2/repository/models/m/load", trust_env=False).raise_for_status()
        assert ran(yard, f"{name}@2", X) == "mine@2"


@heavy
def test_without_the_scope_kernel_only_a_new_doc_keeps_kernels_running(data_dir, sqlite):
    with serving(data_dir, sqlite, token="root", allow_native_kernels=True) as admin:
        publish(admin, op := new_op(admin), DOUBLE, WHEN)
        flags = ("--scope", "write", "--url", admin.url, "--token", "root")
        with opyard.connect(admin.url, command("token", "create", "ann", *flags).strip()) as ann:
            ann.register_op(op, lambda x: x + x, doc="Twice.", replace=True)
            assert ran(admin, op, X) == "mine@2"
            for doc in ("", "Twice."):
                with left_behind("ann lacks the scope kernel"):
                    ann.register_op(op, lambda x: x * 2, doc=doc, replace=True)
        admin.enable_kernel(op, "mine")
        eventually(lambda: ran(admin, op, X) == "mine@4")


@heavy
def test_it_holds_on_every_replica_and_in_an_export(data_dir, database, tmp_path):
    with contextlib.ExitStack() as stack:

        def server(folder, store=database, allow=True):
            return stack.enter_context(serving(folder, store, allow_native_kernels=allow))

        one, two, plain = server(data_dir), server(tmp_path / "two"), server(data_dir, allow=False)
        op = new_op(one, None, signature="(n)->(n)")
        publish(one, op, DOUBLE, WHEN, cases=[((X,), 2 * X)])
        before = stored_bytes(database)
        with left_behind("without --allow-native-kernels"):
            plain.register_op(op, signature="(n)->(n)", doc="Twice.", replace=True)
        plain.remove_op(f"{op}@1")
        assert stored_bytes(database) == before
        for yard in (one, two):
            eventually(lambda yard=yard: f"{op}@2" in yard.ops)
            assert ran(yard, op, X) == "mine@2"

        with left_behind("is right"):
            two.register_op(op, lambda x: x * 3, replace=True)
        eventually(lambda: "was not carried over" in (one.kernels(op)[0].reason or ""))

        moved = server(data_dir, f"sqlite:///{tmp_path}/moved.db")
        command("export", archive := tmp_path / "registry.zip", "--url", one.url)
        command("import", archive, "--url", moved.url)
        assert ran(moved, f"{op}@2", X) == "mine@2"
        assert_array_equal(moved.ops[op](X), 3 * X)
