"""The `opyard` command's client side, run as a user runs it."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opyard
from opyard._cli.calls import run as run_command
from opyard._cli.moving import export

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
@pytest.mark.slow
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
    "truncated-npz": saved(X, np.savez)[:-30],
    "pickle-in-npz": saved(np.array([{}]), np.savez),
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
        ("astype x.npy bfloat16", "a.npz", "bfloat16"),
        ("exp x.npy", "a.json", "End its name in"),
        ("exp x.npy", "a.npy.gz", "End its name in"),
        ("topk x.npy 1", "a missing/b", "a folder that exists"),
        ("topk x.npy 1", "a ../{folder}/a", "its own"),
        ("reshape x.npy [1,2,3]", "a.csv", "up to two axes"),
        ("astype x.npy complex64", "a.csv", "real numbers"),
        ("take x.npy [99]", "a.txt", "End its name in"),  # before the run, which would fail too
        ("sum x.npy --axis", "a", "name=value"),
        ("exp float32[2]", "a", "no data"),
    ],
)
def test_run_writes_nothing_when_it_cannot_write_all(server, tmp_path, arguments, outputs, message):
    op, *rest = arguments.split()
    paths = [tmp_path / name for name in outputs.format(folder=tmp_path.name).split()]
    with pytest.raises(opyard.InvalidCall, match=message):
        run_command(op, rest, paths, url=server.url)
    assert list(tmp_path.iterdir()) == [tmp_path / "x.npy"]


def test_an_npz_file_takes_every_output_by_name(server):
    run_command("topk", ["x.npy", "1"], [Path("top.NPZ")], url=server.url)
    with np.load("top.NPZ") as arrays:
        found = {name: array.tolist() for name, array in arrays.items()}
    assert found == {"values": [[2], [5]], "indices": [[2], [2]]}
    run_command("nonzero", ["[0, 7, 7]"], [Path("at.npz")], url=server.url)
    with np.load("at.npz") as arrays:
        assert [each.tolist() for each in arrays.values()] == [[1, 2]]


@pytest.mark.parametrize(
    "array",
    [
        X / 7,
        np.array([65504, 0.1, -np.inf, np.nan], np.float16),
        np.array([[2**64 - 1, 0]], np.uint64),
        np.array(1 / 3),
        X > 2,
    ],
    ids=lambda array: str(opyard.Spec.of(array)),
)
def test_a_csv_file_holds_the_exact_values(server, array):
    np.save("x.npy", array)
    run_command("copy", ["x.npy"], [Path("out.csv")], url=server.url)
    found = np.loadtxt("out.csv", np.uint64 if array.dtype == np.uint64 else float, delimiter=",")
    np.testing.assert_array_equal(found, array.squeeze())


@pytest.mark.parametrize(
    ("arrays", "arguments"),
    [
        ({"anything": X}, "in.npz 1"),
        ({"arr_0": X, "arr_1": 1}, "in.npz"),
        ({"x2": 1, "x1": X}, "in.npz"),
        ({"one": 1, "x": X}, "in.npz:x x2=in.npz:one"),
    ],
)
def test_run_reads_an_npz_file(server, arrays, arguments):
    np.savez_compressed("in.npz", **arrays)
    run_command("subtract", arguments.split(), [Path("out.npy")], url=server.url)
    np.testing.assert_array_equal(np.load("out.npy"), X - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.npz", "holds a, b. Say which, as in in.npz:a"),
        ("in.npz:c 1", "holds a, b"),
        ("x.npy:c 1", "no named arrays"),
        ("x1=1 x1=2 x2=3", "x1 is given twice"),
    ],
)
def test_run_does_not_guess_among_arrays(server, arguments, message):
    np.savez("in.npz", a=X, b=X)
    with pytest.raises(opyard.InvalidCall, match=message):
        run_command("subtract", arguments.split(), url=server.url)


def test_run_reads_and_writes_pipes(server):
    run = f"{sys.executable} -m opyard run --url {server.url}"
    script = f"cat x.npy | {run} add - - -o - | {run} subtract /dev/stdin <(cat x.npy) -o - | cat"
    piped = subprocess.run(["bash", "-c", script], capture_output=True, timeout=120)
    assert piped.stdout == saved(X), piped.stderr


def test_an_export_is_not_given_another_formats_name(server):
    with pytest.raises(opyard.InvalidCall, match="is a zip file"):
        export(Path("x.npy"), url=server.url)
    np.testing.assert_array_equal(np.load("x.npy"), X)


@pytest.mark.slow
def test_the_demo_tours_a_server_of_its_own():
    finished = opyard_command("demo")
    assert (finished.returncode, finished.stderr) == (0, "")
    for part in (" softmax", "won ", "lost ", "It matches NumPy"):
        assert part in finished.stdout
    assert re.search(r"NumPy +[\d.]+ ms\n +opyard +[\d.]+ ms", finished.stdout)
