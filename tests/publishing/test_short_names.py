"""A short name belongs to the op that took it first, on every server that shares its history."""

import json
import random

import numpy as np
import onnx
import pytest
import tritonclient.http as triton

from opyard._core.schema import short_forms
from opyard_service.publishing.short_names import ShortNames
from support.models import model
from support.stores import command, rows, serving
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


def test_a_name_may_have_a_version_in_it_or_start_with_a_digit(yard):
    names = {"resnet50-v1.5": 2, "3d_unet": 3, "bert.v1.2.3": 4}
    for name, factor in names.items():
        register(yard, f"zoo.{name}", factor)
    assert {name: answer(yard, name) for name in names} == names
    assert answer(yard, "5") == "404"
    assert yard.jit(lambda x: yard.ops["zoo.resnet50-v1.5@1"](x) + 1)(np.ones(1)).tolist() == [3]
    for name in names:
        yard.remove_op(f"zoo.{name}")


def test_an_export_carries_it(data_dir, sqlite, tmp_path):
    with serving(data_dir, sqlite) as yard:
        for name in ("gone", "renewed"):
            register(yard, f"a.{name}", 2)
            register(yard, f"b.{name}", 3)
        yard.remove_op("a.gone")
        register(yard, "a.renewed", 4)
        yard.remove_op("a.renewed@1")
        command("export", tmp_path / "all.zip", "--url", yard.url)
    with serving(data_dir, other := f"sqlite:///{tmp_path}/other.db") as yard:
        command("import", tmp_path / "all.zip", "--url", yard.url)
        assert (answer(yard, "gone"), answer(yard, "renewed")) == ("404", 4)
        before = rows(other)
        command("import", tmp_path / "all.zip", "--url", yard.url)
        assert rows(other) == before


def test_a_push_says_when_it_is_taken(yard, tmp_path):
    def push(name, *flags):
        return command("push", tmp_path / "m.onnx", "--name", name, "--url", yard.url, *flags)

    onnx.save(model("(float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    assert "taken" not in push("first.contested")
    assert "short name contested is taken by first.contested" in push("second.contested")
    assert "short name relu is taken by relu" in push("first.relu")
    assert "taken" not in push("first.net-v1.5") + push("first.other-v1.5")
    assert json.loads(push("second.contested", "--json"))["short_name_owner"] == "first.contested"
    for name in (
        "first.contested",
        "second.contested",
        "first.relu",
        "first.net-v1.5",
        "first.other-v1.5",
    ):
        yard.remove_op(name)


@pytest.mark.parametrize("seed", range(20))
def test_any_history_gives_an_import_the_same_owners(seed):
    rng = random.Random(seed)
    history = [".".join(rng.choices("ab", k=rng.randint(2, 4))) for _ in range(8)]
    exported = rng.sample(history, rng.randint(1, 8))
    here = ShortNames(history)
    there = ShortNames([*here.order_beyond(exported), *exported])
    for short in (each for name in exported for each in short_forms(name)):
        assert there.owner(short) == here.owner(short)
