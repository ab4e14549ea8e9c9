"""`make bench ARGS="--programs DIR"`, on a small suite of our own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.cpu]

INITIALISER = "import numpy as np\ndef make(n): return np.arange(n) / n, np.ones(n)"
SCALE = "def kernel(factor, x, y):\n    y[1:] += factor * x[1:]\n    return x.sum(), x * 2"
UNREPEATABLE = "import numpy as np\nOFFSETS = np.random.default_rng().random(100)\n"
"""Each side imports its program in a process of its own."""
PROGRAMS = {
    "right": SCALE,
    "wrong_result": UNREPEATABLE + "def kernel(factor, x, y): return x + OFFSETS",
    "wrong_write": UNREPEATABLE + "def kernel(factor, x, y): y += OFFSETS",
    "endless": "def kernel(factor, x, y):\n    while True: pass",
    "not_chosen": SCALE,
}


def write_suite(root):
    (root / "bench_info").mkdir(parents=True)
    for name, source in PROGRAMS.items():
        (folder := root / "npbench/benchmarks/ours" / name).mkdir(parents=True)
        (folder / "program.py").write_text(INITIALISER)
        (folder / "program_numpy.py").write_text(source)
        description = {
            "relative_path": f"ours/{name}",
            "module_name": "program",
            "func_name": "kernel",
            "parameters": {"S": {"n": 100, "factor": 1.5}},
            "init": {"func_name": "make", "input_args": ["n"], "output_args": ["x", "y"]},
            "input_args": ["factor", "x", "y"],
            "output_args": ["y"],
        }
        (root / f"bench_info/{name}.json").write_text(json.dumps({"benchmark": description}))


def test_only_programs_that_are_right_and_in_time_get_figures(tmp_path):
    write_suite(suite := tmp_path / "suite")
    files = sorted(suite.rglob("*"))
    command = [sys.executable, "-m", "benchmarks", "--programs", suite, "--out", tmp_path]
    command += ["--size", "S", "--limit", "8", "--without", "numba", "--names", *[*PROGRAMS][:-1]]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    results = (tmp_path / "results.md").read_text()
    assert done.returncode == 1, done.stderr
    assert "| Programs that run, and are right | 1 of 4 | ≥ 4: **missed** |" in results
    assert "| 1 programs: mean speed beside NumPy |" in results
    assert "| The least of those, right |" in results
    assert "- wrong_result in opyard: wrong: result 0" in results
    assert "- wrong_write in opyard: wrong: the argument y" in results
    assert "- endless in NumPy: over 8 s" in results
    assert "not_chosen" not in results
    assert sorted(suite.rglob("*")) == files
