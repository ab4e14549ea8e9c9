"""What a new user does, in folders that hold nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.heavy


def output_of(*command, cwd):
    environment = {**os.environ, "OPYARD_DATA_DIR": str(cwd / "data")}
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True)


def installed(requirement, folder):
    output_of(sys.executable, "-m", "venv", "venv", cwd=folder)
    output_of("venv/bin/pip", "install", "-q", requirement, cwd=folder)
    return folder / "venv/bin/opyard"


def assert_is_the_whole_demo(printed):
    for expected in (" softmax ", "lost loops", "fused[", "It matches NumPy", "times the speed"):
        assert expected in printed


def test_make_demo_in_a_fresh_clone(tmp_path):
    output_of("git", "clone", "-q", ROOT, "clone", cwd=tmp_path)
    demo = output_of("make", "-C", "clone", "demo", f"PYTHON={sys.executable}", cwd=tmp_path)
    assert_is_the_whole_demo(demo)


def test_a_wheel_runs_the_demo(tmp_path):
    output_of(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("opyard-*.whl")
    assert_is_the_whole_demo(output_of(installed(wheel, tmp_path), "demo", cwd=tmp_path))


def test_an_install_from_git_runs_the_demo(tmp_path):
    command = installed(f"git+{ROOT.as_uri()}", tmp_path)
    assert_is_the_whole_demo(output_of(command, "demo", cwd=tmp_path))


def test_the_client_alone_calls_a_server(server, tmp_path):
    command = installed(ROOT / "client", tmp_path)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/fastapi"))
    printed = output_of(command, "run", "add", "[1, 2]", "3", "--url", server.url, cwd=tmp_path)
    assert "[4 5]" in printed
