"""A short name belongs to the op that took it first, on every server that shares its history."""

import json

import numpy as np
import onnx
import tritonclient.http as triton

from support.models import model
from support.stores import command, serving
from support.waiting import eventually


def answer(yard, name):
    """The factor of the op that tritonclient reaches, or else the status."""
    x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
    with triton.InferenceServerClient(yard.url.removeprefix("http://")) as client:
        try:
            result = client.infer(name, [x])
        except triton.InferenceServerException as error:
            return error.status()
    return result.as_numpy(result.get_response()["outputs"][0]["name"]).item()


def register(yard, name, factor):
    yard.register_op(name, lambda x: x * factor, replace=True)


def test_it_stays_with_the_first_across_replicas_removals_and_restarts(data_dir, database):
    with serving(data_dir, database) as yard, serving(data_dir, database) as replica:
        register(yard, "z.ranker", 2)
        register(replica, "b.ranker", 3)
        assert (answer(yard, "ranker"), answer(replica, "ranker")) == (2, 2)
        yard.remove_op("z.ranker")
        eventually(lambda: "z.ranker" not in list(replica.ops))
        assert (answer(yard, "ranker"), answer(replica, "ranker")) == ("404", "404")
    with serving(data_dir, database) as yard:
        register(yard, "c.ranker", 4)
        assert (answer(yard, "ranker"), answer(yard, "b.ranker")) == ("404", 3)
        register(yard, "z.ranker", 5)
        assert answer(yard, "ranker") == 5


def test_a_push_says_when_it_is_taken(yard, tmp_path):
    def push(name, *flags):
        return command("push", tmp_path / "m.onnx", "--name", name, "--url", yard.url, *flags)

    onnx.save(model("(float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    assert "taken" not in push("first.contested")
    assert "short name contested is taken by first.contested" in push("second.contested")
    assert "short name relu is taken by relu" in push("first.relu")
    assert json.loads(push("second.contested", "--json"))["short_name_owner"] == "first.contested"
    for name in ("first.contested", "second.contested", "first.relu"):
        yard.remove_op(name)
