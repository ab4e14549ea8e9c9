"""The `opyard` command's client side, run as a user runs it."""

import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import opyard
from opyard._cli.calls import run as run_command

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def opyard_command(*arguments):
    command = [sys.executable, "-m", "opyard", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture(autouse=True)
def in_a_folder_with_an_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


@pytest.fixture
def output_of(server):
    def run(*arguments):
        finished = opyard_command(*arguments, "--url", server.url)
        assert (finished.returncode, finished.stderr) == (0, "")
        return finished.stdout

    return run


def test_ops_lists_the_catalog(output_of, yard):
    yard.register_op(f"commands.{'long' * 9}", lambda x: -x)
    assert set(yard.ops) <= set(re.findall(r"^\S+", output_of("ops"), re.MULTILINE))
    found = json.loads(output_of("ops", "bitwise_and", "--json"))
    assert [op["name"] for op in found["ops"]] == ["bitwise_and"]


def test_show_gives_the_signature_the_doc_and_the_kernels(output_of, yard):
    page = output_of("show", "matmul")
    assert page.startswith("matmul(x1")
    assert yard.ops.matmul.__doc__.splitlines()[0] in page
    assert all(kernel.name in page for kernel in yard.kernels("matmul"))
    assert json.loads(output_of("show", "softmax", "--json"))["expander"]["op"] == "softmax"


def test_explain_prints_the_plan_for_specs(output_of, yard):
    spec = opyard.Spec((2, 3), "float32")
    expected = yard.explain("add", spec, -1)
    assert output_of("explain", "add", "float32[2,3]", "-1") == f"{expected}\n"
    plan = json.loads(output_of("explain", "softmax", "float32[512, 512]", "axis=-1", "--json"))
    assert any("exp" in (step["source"] or "") for step in plan["steps"])


def test_run_reads_npy_files_as_people_write_them(output_of):
    np.save("lr=0.1 é.npy", np.asfortranarray(X.astype(">f8")))
    with open("2024", "wb") as file:
        np.lib.format.write_array(file, X > 2, version=(2, 0))
    printed = output_of("run", "concat", "x.npy", "lr=0.1 é.npy", "2024", "axis=1", "-o", "out")
    assert printed == "out: float64[2,9]\n"
    np.testing.assert_array_equal(np.load("out"), np.hstack([X, X, X > 2]))


def test_run_writes_each_output_to_its_own_file(output_of):
    output_of("run", "topk", "x.npy", "1", "largest=false", "-o", "v.npy", "-o", "i.npy")
    assert (np.load("v.npy").tolist(), np.load("i.npy").tolist()) == ([[0], [3]], [[0], [0]])


def test_run_prints_the_result_and_takes_numbers_and_lists(output_of):
    assert output_of("run", "where", "[True, False]", "-2", "-inf") == "float64[2]\n[ -2. -inf]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show sofmax", "Did you mean softmax"),
        ("run exp missing.npy", "missing.npy"),
        pytest.param(f"run exp {'[(' * 100}1{')]:' * 100}", "[([(", id="too deep for the parser"),
        ("run matmul x.npy x.npy -o out.npy", "float32[2,3]"),
    ],
)
def test_a_mistake_is_a_message_and_a_failing_status(server, tmp_path, arguments, message):
    finished = opyard_command(*arguments.split(), "--url", server.url)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert finished.stderr.startswith("error: ")
    assert message in finished.stderr
    assert not (tmp_path / "out.npy").exists()


def saved(array, save=np.save):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


BAD_FILES = {
    "empty": b"",
    "text": b"1,2,3\n",
    "truncated": saved(X)[:-1],
    "unclosed-header": saved(X).replace(b"}", b" "),
    "huge-shape": saved(X).replace(b"(2, 3), }" + b" " * 14, b"(2, 300000000000000), }"),
    "npz": saved(X, np.savez),
    "pickle": saved(np.array([{}])),
    "strings": saved(np.array(["a"])),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_by_name(server, tmp_path, kind):
    (tmp_path / "bad.npy").write_bytes(BAD_FILES[kind])
    with pytest.raises(opyard.InvalidCall, match=r"^bad\.npy"):
        run_command("add", ["x.npy", "bad.npy"], url=server.url)


@pytest.mark.parametrize(
    ("arguments", "outputs", "message"),
    [
        ("topk x.npy 1", "a", "2 outputs"),
        ("topk x.npy 1", "a a", "its own"),
        ("exp x.npy", "a a", "its own"),
        ("astype x.npy bfloat16", "a", "bfloat16"),
        ("sum x.npy --axis", "a", "name=value"),
        ("exp float32[2]", "a", "no data"),
    ],
)
def test_run_writes_nothing_when_it_cannot_write_all(server, tmp_path, arguments, outputs, message):
    op, *rest = arguments.split()
    with pytest.raises(opyard.InvalidCall, match=message):
        run_command(op, rest, [tmp_path / name for name in outputs.split()], url=server.url)
    assert not (tmp_path / "a").exists()


def test_the_demo_tours_a_server_of_its_own():
    finished = opyard_command("demo")
    assert (finished.returncode, finished.stderr) == (0, "")
    for part in (" softmax", "won ", "lost ", "It matches NumPy"):
        assert part in finished.stdout
    assert re.search(r"NumPy +[\d.]+ ms\n +opyard +[\d.]+ ms", finished.stdout)
