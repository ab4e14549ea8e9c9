"""A model's file, its weights and its life in the store."""

import base64
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import opyard
from support.models import assert_matches, load, model, normal
from support.servers import ServerProcess
from support.stores import command, serving

X = normal(3, 80, seed=1)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


def layer(seed=0):
    """It has a weight that is sent apart, one that is stored, and one that is a constant."""
    return model(
        "(float[batch, 80] x) => (float[batch, 70] y) "
        "{ product = Gemm(x, w, b) y = Mul(product, s) }",
        w=normal(80, 70, seed=seed),
        b=normal(70),
        s=normal(1),
    )


def saved(folder, **options):
    onnx.save(layer(), path := folder / "model.onnx", size_threshold=0, **options)
    return path


def with_external_data(folder):
    return saved(folder, save_as_external_data=True, location="weights.bin")


def push(yard, *arguments):
    line = [sys.executable, "-m", "opyard", "push", *map(str, arguments), "--url", yard.url]
    return subprocess.run(line, capture_output=True, text=True)


def test_a_proto_is_loaded_and_left_as_it_was(any_yard):
    proto = layer()
    assert_matches(load(any_yard, proto), proto, X)
    assert proto == layer()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_as_external_data": True, "location": "weights.bin"},
        {"save_as_external_data": True, "all_tensors_to_one_file": False},
    ],
    ids=["one-file", "external", "a-file-each"],
)
def test_a_file_is_loaded_with_its_weights_wherever_they_are(yard, tmp_path, options):
    told = []
    path = saved(tmp_path, **options)
    op = yard.load_onnx(str(path), "loading.file", progress=lambda *both: told.append(both))
    assert_matches(op, layer(), X)
    assert (told[0], told[-1]) == ((0, 80 * 70 * 4), (80 * 70 * 4, 80 * 70 * 4))


def test_a_file_that_is_cut_anywhere_is_called_truncated(yard, tmp_path):
    whole = (path := saved(tmp_path)).read_bytes()
    for length in (*range(40), *range(40, len(whole), 997), *range(len(whole) - 4, len(whole))):
        path.write_bytes(whole[:length])
        with pytest.raises(opyard.InvalidCall, match=r"model\.onnx is truncated"):
            load(yard, path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.onnx", LFS_POINTER, r"model\.onnx is a Git LFS pointer"),
        ("model.onnx", b"<!doctype html><title>404</title>", "not an ONNX model"),
        ("weights.bin", LFS_POINTER, r"weights\.bin is a Git LFS pointer"),
        ("weights.bin", bytes(100), r"weights\.bin is truncated: it has 100 bytes"),
        ("weights.bin", None, r"weights\.bin, which is missing"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(yard, tmp_path, file, content, message):
    path = with_external_data(tmp_path)
    (tmp_path / file).write_bytes(content) if content else (tmp_path / file).unlink()
    with pytest.raises(opyard.InvalidCall, match=message):
        load(yard, path)


@pytest.mark.parametrize("prefix", ["../", "{folder}/"])
def test_external_data_stays_inside_the_models_folder(yard, tmp_path, prefix):
    proto = onnx.load(with_external_data(tmp_path), load_external_data=False)
    for entry in (each for x in proto.graph.initializer for each in x.external_data):
        if entry.key == "location":
            entry.value = prefix.format(folder=tmp_path) + entry.value
    (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(opyard.InvalidCall, match="outside the model's folder"):
        load(yard, path)


def test_the_server_takes_a_model_as_json_and_opens_no_path(yard, rest, tmp_path):
    def put(path):
        body = {"model": base64.b64encode(path.read_bytes()).decode()}
        return rest.put("/v1/models/loading.json", json=body)

    refusal = put(with_external_data(tmp_path))
    assert refusal.status_code == 422
    assert "the server opens no files" in refusal.json()["detail"]
    assert put(saved(tmp_path)).is_success
    assert_matches(yard.ops["loading.json"], layer(), X)


def test_names_need_not_be_utf_8(yard, rest):
    proto = model("(float[n] QQx) => (QQy) { QQt = Neg(QQx) QQy = Add(QQt, QQw) }", QQw=normal(80))
    proto.doc_string = proto.graph.node[0].name = "QQ"
    data = proto.SerializeToString().replace(b"QQ", "层".encode("gbk"))
    body = {"model": base64.b64encode(data).decode()}
    assert rest.put("/v1/models/loading.gbk", json=body).is_success
    assert_matches(yard.ops["loading.gbk"], proto, X[0])


def test_a_model_has_versions_like_any_op(yard):
    assert yard.load_onnx(layer(), "loading.versions").schema.version == 1
    assert yard.load_onnx(layer(), "loading.versions").schema.version == 1
    with pytest.raises(opyard.AlreadyExists, match="replace"):
        yard.load_onnx(layer(seed=2), "loading.versions")
    op = yard.load_onnx(layer(seed=2), "loading.versions", replace=True)
    assert_matches(op, layer(seed=2), X)
    assert_matches(yard.ops["loading.versions@1"], layer(), X)


def test_a_model_outlives_its_server_and_moves_to_another(data_dir, tmp_path):
    first, second = (f"sqlite:///{tmp_path}/{name}.db" for name in "ab")
    with serving(data_dir, first) as yard:
        schema = yard.load_onnx(layer(), "team.layer").schema
    with serving(data_dir, first) as yard:
        assert_matches(yard.ops["team.layer"], layer(), X)
        command("export", tmp_path / "export.zip", "--url", yard.url)
    with serving(data_dir, second) as yard:
        command("import", tmp_path / "export.zip", "--url", yard.url)
        assert_matches(yard.ops["team.layer"], layer(), X)
        assert yard.ops["team.layer"].schema == schema


@pytest.mark.slow
def test_push_registers_a_model_and_says_what_it_takes(yard, tmp_path):
    path = with_external_data(tmp_path)
    done = push(yard, path, "--name", "loading.pushed")
    assert done.stderr == ""
    assert done.stdout.splitlines() == [
        "Registered loading.pushed@1.",
        "takes x as float32[batch,80]",
        "gives y as float32[batch,70]",
    ]
    assert_matches(yard.ops["loading.pushed"], layer(), X)
    assert json.loads(push(yard, path, "--name", "loading.pushed", "--json").stdout)["version"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "needs a name"), (["--name", "a.b", "--dry-run"], "--dry-run is for kernels")],
)
def test_push_says_which_flag_is_wrong(yard, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        command("push", saved(tmp_path), *flags, "--url", yard.url)


@pytest.mark.slow
def test_weights_over_the_quota_are_refused_with_their_size(data_dir):
    with ServerProcess(data_dir, "--resident-quota", "20KB") as server:
        refusal = pytest.raises(opyard.LimitExceeded, match=r"has 22,400 bytes of weights.*quota")
        with opyard.connect(server.url) as yard, refusal:
            load(yard, layer())


@pytest.mark.heavy
def test_weights_may_be_over_2_gib(data_dir, tmp_path):
    shape = (2**21 + 3, 256)
    table = np.memmap(tmp_path / "table.bin", np.float32, "w+", shape=shape)
    rows = np.array([0, 2**20, shape[0] - 1])
    table[rows] = normal(3, 256)
    table.flush()
    proto = model("(int64[n] rows) => (float[n, 256] y) { y = Gather(table, rows) }")
    stored = proto.graph.initializer.add(name="table", dims=shape, data_type=TensorProto.FLOAT)
    stored.data_location = TensorProto.EXTERNAL
    stored.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    store = {"OPYARD_DATABASE": f"sqlite:///{tmp_path}/store.db"}
    with ServerProcess(data_dir, env=store) as server, opyard.connect(server.url) as yard:
        np.testing.assert_array_equal(load(yard, tmp_path / "model.onnx")(rows), normal(3, 256))
    (tmp_path / "store.db").unlink()
