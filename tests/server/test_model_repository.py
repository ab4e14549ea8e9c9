"""--model-repository and --warm, and Triton's extensions, through its clients of both protocols."""

import contextlib
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import httpx
import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

import opyard
from opyard_service.cli import models as starting
from opyard_service.publishing.repository.pbtxt import parse_pbtxt
from support.kserve import Triton, grpc_address, write_model
from support.metrics import growth
from support.models import model, normal, session_of
from support.servers import fresh_database, server_thread
from support.stores import rows
from support.waiting import PATIENCE, eventually

X, W = normal(3, 4), normal(4, 3, seed=1)
SCORES = """
# As a deployment would have it.
name: "scores"  platform: "onnxruntime_onnx"
max_batch_size: 8
input [{ name: "x", data_type: TYPE_FP32, format: FORMAT_NCHW, dims: [2, 2]
         reshape: { shape: [4] } allow_ragged_batch: false }]
output { name: 'y' data_type: TYPE_FP32 dims: 3 label_filename: "lab" "els.txt" }
version_policy: { specific: { versions: [3, 20250102030405] } }
dynamic_batching { preferred_batch_size: [4, 8] };
instance_group [ < count: 2 kind: KIND_CPU >, { count: 1 } ]
parameters { key: "a#b" value: { string_value: "\\303\\251\\"" } }
"""
BROKEN = {
    "python": ('backend: "python"', "only ONNX models"),
    "stateful": ("sequence_batching {}", "no state is kept"),
    "unclosed": ("\ninput [{ name: 'x' }", "Line 2 has the end, and needs a comma or ]"),
    "wordy": ("max_batch_size: many", "max_batch_size: Input should be a valid integer"),
    "renamed": ('name: "other"', "unlike its folder"),
    "retyped": ('input { name: "x" data_type: TYPE_FP16 dims: [-1, 4] }', "has x as float32"),
    "misnamed": ('input { name: "z" dims: [-1, 4] }', "lists 'z', and the model has only x"),
    "lopsided": ('input { name: "x" dims: [3] reshape { shape: [2, 2] } }', "reshapes 'x'"),
    "versionless": ("version_policy { specific { versions: 2 } }", "names 2, which has no"),
    "nameless": ('default_model_filename: "\\0"', "It raised ValueError"),
    "fileless": ('default_model_filename: "net.onnx"', "Cannot read fileless/1/net.onnx"),
}


def scores(factor=1):
    text = "(float[n, 4] x) => (float[n, 3] y, float[n, 4] z) { y = MatMul(x, w) z = Identity(x) }"
    return model(text, w=factor * W)


NEGATIVE = model("(float[n] x) => (float[n] y) { y = Neg(x) }")


def assert_close(result, name, expected):
    np.testing.assert_allclose(result.as_numpy(name), expected, atol=1e-5, strict=True)


@contextlib.contextmanager
def serving(data_dir, repository, database=None, **settings):
    database = database or fresh_database(data_dir)
    settings |= {"model_repository": repository, "database": database}
    with server_thread(data_dir, **settings) as (url, engine), Triton("http", url) as triton:
        yield SimpleNamespace(url=url, engine=engine, triton=triton, folder=repository)


@pytest.fixture(scope="module")
def own(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    versions = {1: scores(), 3: scores(3), 20250102030405: scores(2)}
    write_model(folder, "scores", versions, SCORES, **{"labels.txt": "cat\ndog\nowl\n"})
    write_model(folder, "abs", {2: NEGATIVE})
    (folder / ".git").mkdir()
    for name, (config, _) in BROKEN.items():
        write_model(folder, name, {1: scores()}, config)
    with (
        mock.patch.object(logging.getLogger("opyard"), "handle") as handle,
        serving(data_dir, folder, grpc_port=0) as own,
    ):
        own.log = [call.args[0].getMessage() for call in handle.call_args_list]
        yield own


@pytest.fixture(scope="module", params=["http", "grpc"])
def triton(request, own):
    with Triton(request.param, grpc_address(own.url) if request.param == "grpc" else own.url) as x:
        yield x


def test_the_first_calls_need_no_plan_and_no_compile(own, triton):
    grown = growth(own.url)
    for count in (1, 2, 5):
        x = normal(count, 4)
        result = triton.run("scores", {"x": x.reshape(-1, 2, 2)})
        assert_close(result, "y", session_of(scores(2)).run(["y"], {"x": x})[0])
    assert (grown("plannings_total"), grown("compiles_total")) == (0, 0)


def test_names_and_versions_are_the_folders(triton):
    metadata = triton.get_model_metadata("scores")
    assert (metadata["name"], metadata["versions"]) == ("scores", ["3", "20250102030405"])
    assert_close(triton.run("scores", {"x": X.reshape(3, 2, 2)}, "3"), "y", X @ W * 3)
    with triton.refused(404, "no version '1'"):
        triton.run("scores", {"x": X}, "1")
    assert_close(triton.run("abs", {"x": X[0]}, "2"), "y", -X[0])


def test_the_config_shapes_the_tensors_and_bounds_the_batch(triton):
    config, metadata = triton.get_model_config("scores"), triton.get_model_metadata("scores")
    (x,), (y,) = config["input"], config["output"]
    assert (config["max_batch_size"], x["dims"], y["dims"]) == (8, [2, 2], [3])
    assert (x["format"], x["reshape"]) == ("FORMAT_NCHW", {"shape": [4]})
    assert [each["shape"] for each in metadata["inputs"] + metadata["outputs"]] == [
        [-1, 2, 2],
        [-1, 3],
    ]
    assert triton.run("scores", {"x": normal(8, 2, 2)}).as_numpy("z") is None
    with triton.refused(400, "9 rows, and max_batch_size is 8"):
        triton.run("scores", {"x": normal(9, 2, 2)})
    best = [triton.module.InferRequestedOutput("y", class_count=1)]
    classes = triton.run("scores", {"x": X.reshape(3, 2, 2)}, outputs=best).as_numpy("y")
    expected = [[str(at), ["cat", "dog", "owl"][at]] for at in (X @ W).argmax(1)]
    assert [row[0].decode().split(":")[1:] for row in classes] == expected


def test_with_no_config_a_batch_of_scalars_has_a_second_axis_as_on_triton(triton):
    config = triton.get_model_config("abs")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (1024, [1])
    assert_close(triton.run("abs", {"x": X[:, :1]}), "y", -X[:, :1])


def test_the_log_names_what_is_ignored_and_what_is_shadowed(own):
    ignored = "dynamic_batching, instance_group, parameters, input.allow_ragged_batch"
    assert f"These settings in scores/config.pbtxt are ignored: {ignored}." in own.log
    assert "Over KServe, abs means the repository's model, not abs." in own.log


def test_the_index_lists_models_first_and_says_why_one_is_left_out(own, triton):
    index = triton.get_model_repository_index()
    first = {x["name"]: x for x in index[: [x["name"] for x in index].index("acos")]}
    assert first.keys() >= {"abs", "scores", *BROKEN}
    assert first["abs"] == {"name": "abs", "version": "2", "state": "READY"}
    assert len({(each["name"], each.get("version")) for each in index}) == len(index)
    for name, (_, cause) in BROKEN.items():
        assert first[name]["state"] == "UNAVAILABLE"
        assert cause in first[name]["reason"]
        assert any(name in line and cause in line for line in own.log)
    assert not triton.is_model_ready("python")
    with triton.refused(404, "python is not loaded.*only ONNX"):
        triton.run("python", {"x": X})


def test_statistics_count_rows_runs_and_failures_of_each_version(triton):
    def counts(version):
        (found,) = triton.get_inference_statistics("scores", version)["model_stats"]
        stages = found["inference_stats"]
        numbers = [found.get(key, 0) for key in ("inference_count", "execution_count")]
        numbers += [stages[key].get("count", 0) for key in ("success", "fail")]
        return np.array([*numbers, *(stages[x].get("ns", 0) for x in ("compute_infer", "success"))])

    before, other, start = counts("3"), counts("20250102030405"), time.time()
    for _ in range(2):
        triton.run("scores", {"x": X.reshape(3, 2, 2)}, "3")
    with triton.refused(400, "max_batch_size"):
        triton.run("scores", {"x": normal(9, 2, 2)}, "3")
    *numbers, computing, whole = counts("3") - before
    assert numbers == [6, 2, 2, 1]
    assert 0 < computing < whole < 1e9 * (time.time() - start)
    assert (counts("20250102030405") == other).all()
    every = {(x["name"], x["version"]): x for x in triton.get_inference_statistics()["model_stats"]}
    assert every.keys() >= {("abs", "2"), ("scores", "3")}
    assert start - 0.01 < every["scores", "3"]["last_inference"] / 1e3 < time.time() + 0.01


def test_a_load_reads_the_folder_again_and_an_unload_frees_memory(own, triton):
    name, quota = f"late-v1.{triton.is_grpc:d}", own.engine.hardware.cpu.quota
    text = "(float[1, 4] x) => (float[1, 40] y) { y = MatMul(x, w) }"
    w, before = normal(4, 40), quota.used
    folder = write_model(own.folder, name, {1: model(text, w=w)})
    assert not triton.is_model_ready(name)
    triton.load_model(name)
    assert_close(triton.run(name, {"x": X[:1]}), "y", X[:1] @ w)
    triton.unload_model(name)
    eventually(lambda: quota.used == before)
    with triton.refused(404, "has been unloaded"):
        triton.run(name, {"x": X[:1]})

    write_model(own.folder, name, {1: model(text, w=-w)})
    triton.load_model(name)
    (folder / "1/model.onnx").write_bytes(b"half a copy")
    with triton.refused(400, f"{name}/1/model.onnx is truncated"):
        triton.load_model(name)
    assert_close(triton.run(name, {"x": X[:1]}, "1"), "y", X[:1] @ -w)
    triton.unload_model(name)
    with triton.refused(400, "config and files are not offered"):
        triton.load_model(name, config="{}")
    with triton.refused(404, "no op named"):
        triton.load_model(".git")
    with triton.refused(400, "built in"):
        triton.unload_model("add")


def test_a_pushed_model_has_a_batch_only_if_its_rows_stay_apart(own, triton):
    texts = {
        "apart": "(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 1>(x) }",
        "mixed": "(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }",
        "flat": "(float[n] x) => (float[n] y) { y = Neg(x) }",
        "large": "(float[n, 999999] x) => (float[n, 999999] y) { y = Neg(x) }",
    }
    with opyard.connect(own.url) as yard:
        for name, text in texts.items():
            yard.load_onnx(model(text), f"team.{name}")
    configs = list(map(triton.get_model_config, texts))
    found = [(each.get("max_batch_size", 0), each["input"][0]["dims"]) for each in configs]
    assert found == [(1024, [4]), (0, [-1, 4]), (0, [-1]), (1024, [999999])]
    triton.unload_model("large")
    assert not triton.is_model_ready("large")
    with mock.patch("opyard_service.publishing.repository.loading.warm"):
        triton.load_model("large")
    assert triton.is_model_ready("large")


def test_the_text_format_is_read_as_protobuf_reads_it():
    def plain(value):
        if isinstance(value, dict):
            return {
                key: [*map(plain, x if isinstance(x, list) else [x])] for key, x in value.items()
            }
        return str(value)

    config = text_format.Parse(SCORES, model_config_pb2.ModelConfig())
    ours = parse_pbtxt(SCORES)
    assert ours.pop("parameters") == [{"key": ["a#b"], "value": [{"string_value": ['é"']}]}]
    assert ours["input"][0].pop("allow_ragged_batch") == ["false"]
    assert config.parameters.pop("a#b").string_value == 'é"'
    assert ours == plain(json_format.MessageToDict(config, preserving_proto_field_name=True))


@pytest.mark.heavy
def test_a_second_start_changes_nothing_and_a_changed_file_is_served(data_dir, tmp_path):
    def results(triton):
        versions = triton.get_model_metadata("net")["versions"]
        found = {v: triton.run("net", {"x": X}, v).as_numpy("y") for v in [*versions, ""]}
        return {version: round(float((y / (X @ W)).mean())) for version, y in found.items()}

    database, weight = fresh_database(data_dir), np.pad(W, ((0, 0), (0, 2000)))
    folder = write_model(tmp_path, "net", {1: scores(), 2: scores(), 7: scores(7)})
    wide = model("(float[n, 4] x) => (float[n, 2003] y) { y = MatMul(x, w) }", w=weight)
    (inner := tmp_path / "wide/1/model.onnx").mkdir(parents=True)
    onnx.save(wide, inner / "model.onnx", save_as_external_data=True, location="weights")
    with serving(data_dir, tmp_path, database) as own, opyard.connect(own.url) as yard:
        assert results(own.triton) == {"1": 1, "2": 1, "7": 7, "": 7}
        assert_close(own.triton.run("wide", {"x": X}), "y", X @ weight)
        assert yard.ops["repository.net"].schema.version == 7
    stored = rows(database)
    with serving(data_dir, tmp_path, database) as own:
        assert results(own.triton) == {"1": 1, "2": 1, "7": 7, "": 7}
    assert rows(database) == stored

    write_model(tmp_path, "net", {2: scores(5)})
    (folder / "7").rename(folder / "old")
    (tmp_path / "wide").rename(tmp_path / ".wide")
    for start in range(2):
        with serving(data_dir, tmp_path, database) as own, opyard.connect(own.url) as yard:
            assert results(own.triton) == {"1": 1, "2": 5, "": 5}
            assert yard.ops["repository.net"].schema.version == 8
            assert not own.triton.is_model_ready("wide")
        assert (rows(database) == stored) == bool(start)
        stored = rows(database)


@pytest.mark.heavy
def test_with_no_policy_an_old_version_that_triton_never_read_spoils_nothing(data_dir, tmp_path):
    config = 'max_batch_size: 8 input { name: "x" dims: [4] } output { name: "y" dims: [3] }'
    for name, policy in (("net", ""), ("strict", " version_policy { all {} }")):
        folder = write_model(
            tmp_path, name, {2: NEGATIVE, 3: scores(), 4: scores()}, config + policy
        )
        (folder / "1").mkdir()
    with serving(data_dir, tmp_path) as own:
        assert own.triton.get_model_metadata("net")["versions"] == ["3", "4"]
        assert_close(own.triton.run("net", {"x": X}), "y", X @ W)
        assert not own.triton.is_model_ready("strict")


@pytest.mark.heavy
def test_a_config_has_each_batch_planned_and_fixes_the_models_open_lengths(data_dir, tmp_path):
    text = "(float[n, 3, h, 16] x) => (float[n, 8, 1, 1] y) {"
    text += " c = Conv(x, k) y = GlobalAveragePool(c) }"
    config = 'max_batch_size: 100 input { name: "x" dims: [3, 16, 16] }'
    write_model(tmp_path, "net", {1: (net := model(text, k=normal(8, 3, 3, 3)))}, config)
    with serving(data_dir, tmp_path) as own:
        grown = growth(own.url)
        for count in (16, 40, 100):
            feed = {"x": normal(count, 3, 16, 16)}
            assert_close(own.triton.run("net", feed), "y", session_of(net).run(None, feed)[0])
        assert (grown("plannings_total"), grown("compiles_total")) == (0, 0)
        with own.triton.refused(400, r"\[1, 3, 20, 16\], and needs \[-1, 3, 16, 16\]"):
            own.triton.run("net", {"x": normal(1, 3, 20, 16)})


@pytest.mark.heavy
def test_a_scalar_that_the_config_has_as_one_element_keeps_the_other_reshapes(data_dir, tmp_path):
    text = "(float[4] x, float s) => (float[4] y, float t) { y = Mul(x, s) t = Neg(s) }"
    config = 'input [{ name: "x" dims: [2, 2] reshape { shape: [4] } }, { name: "s" dims: 1 }]'
    config += 'output [{ name: "y" dims: 4 }, { name: "t" dims: 1 }]'
    write_model(tmp_path, "net", {1: model(text)}, config)
    with serving(data_dir, tmp_path) as own:
        for shape, negated in (((2, 2), [-2]), ((4,), -2)):
            result = own.triton.run("net", {"x": X[0].reshape(shape), "s": np.float32([2])})
            assert_close(result, "y", 2 * X[0])
            assert_close(result, "t", np.array(negated, np.float32))


@pytest.mark.heavy
def test_it_is_live_while_it_warms_and_ready_only_then(data_dir, tmp_path):
    text = "(int64[b, s] ids, float[b2, s2] mask) => (float[b, s] y) {"
    text += " x = Cast<to = 1>(ids) y = Mul(x, mask) }"
    database, opened, ports = fresh_database(data_dir), threading.Event(), []
    with serving(data_dir, None, database) as own, opyard.connect(own.url) as yard:
        yard.load_onnx(model(text), "team.masked")
        port = int(own.url.rpartition(":")[2])
    write_model(tmp_path, "net", {1: NEGATIVE})

    def load(catalog, *rest):
        ports.append(catalog.served.grpc_port)
        assert opened.wait(PATIENCE)
        real(catalog, *rest)

    def probe():
        try:
            eventually(lambda: ports)
            for way in (("http", own.url), ("grpc", f"127.0.0.1:{ports[0]}")):
                with Triton(*way) as triton:
                    assert (triton.is_server_live(), triton.is_server_ready()) == (True, False)
                    with triton.refused(503, "still being loaded"):
                        triton.run("net", {"x": X[0]})
            assert httpx.get(f"{own.url}/readyz", trust_env=False).status_code == 503
        finally:
            opened.set()

    real, settings = starting.load_from_repository, {"warm": ("masked",), "grpc_port": 0}
    with mock.patch.object(starting, "load_from_repository", load), ThreadPoolExecutor(1) as pool:
        probing = pool.submit(probe)
        with serving(data_dir, tmp_path, database, port=port, **settings) as again:
            probing.result()
            assert again.triton.is_server_ready()
            grown = growth(again.url)
            for shape in ((1, 17), (4, 40)):
                feed = {"ids": np.full(shape, 2), "mask": normal(*shape)}
                assert_close(again.triton.run("masked", feed), "y", 2 * feed["mask"])
            assert (grown("plannings_total"), grown("compiles_total")) == (0, 0)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--warm=softmax", "--warm: softmax is not a model"),
        ("--model-repository=absent", "Cannot read --model-repository"),
    ],
)
def test_a_wrong_name_ends_the_start(data_dir, tmp_path, flag, cause):
    command = [sys.executable, "-m", "opyard", "serve", "--port=0", flag]
    command.append(f"--database={fresh_database(data_dir)}")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr.splitlines()[-1]
