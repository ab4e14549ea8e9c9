"""The GPU kit, on the simulated GPU, in a Python that has only CuPy and pytest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_kit import run

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", run.PARTS)
def test_a_part_names_files_that_exist(name):
    paths = [each for each in run.PARTS[name].arguments.split() if each.startswith("tests/")]
    assert paths or (ROOT / run.PARTS[name].module).is_dir()
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.heavy
def test_the_kit_needs_no_index(tmp_path):
    kit, python = tmp_path / "kit", tmp_path / "venv/bin/python"
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    build = [sys.executable, ROOT / "tests/gpu_kit/build.py", kit, "--python", version]
    subprocess.run(build, check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run(
        [python, "-m", "pip", "-q", "install", "cupy-cuda13x[ctk]", "pytest"], check=True
    )

    parts = ["smoke", "cuda", "conformance", "onnx", "programs"]
    some = "test_smoke or subnormals or (silu and float32) or inverse_dft or sbp_signatures"
    command = [python, kit / "run.py", *parts, "--device", "simulated", "-k", some]
    offline = os.environ | {"PIP_NO_INDEX": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    subprocess.run(command, cwd=tmp_path, env=offline, check=True)
    assert (tmp_path / "gpu-report/report.md").read_text().count("| passed |") == len(parts)
