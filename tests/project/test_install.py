"""What a new user does, in folders that hold nothing else."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from support.kserve import Triton, grpc_address
from support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
ALONE = """
import asyncio, sys, ml_dtypes, numpy as np, opyard

x = np.arange(3, dtype=ml_dtypes.bfloat16)

async def awaiting(transport):
    async with opyard.AsyncClient(sys.argv[1], transport=transport) as yard:
        return await (await yard.jit(np.negative)(await yard.put(x + 1))).tolist()

for transport in ("stream", "http"):
    with opyard.connect(sys.argv[1], transport=transport) as yard:
        print(yard.jit(np.square)(yard.put(x)).tolist(), asyncio.run(awaiting(transport)))
try:
    opyard.local()
except opyard.Unavailable as error:
    print(error)
"""
EVERY_PART = """
import sys, httpx, numpy as np, onnx.parser, opyard

text = '<ir_version: 8, opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
with opyard.connect(sys.argv[1]) as yard, httpx.Client(base_url=yard.url, trust_env=False) as web:
    print(yard.load_onnx(onnx.parser.parse_model(text), "team.model")([1]).tolist())
    reply = web.post("/v2/models/model/infer", json={"inputs": [tensor]})
    print(reply.json()["outputs"][0]["data"])
    print(yard.put(np.ones(3), sbp="S(0)").sum().item())
    for path in ("/", "/docs", "/openapi.json", "/metrics"):
        print(web.get(path).status_code)
"""

pytestmark = pytest.mark.heavy


def output_of(*command, cwd):
    environment = {**os.environ, "OPYARD_DATA_DIR": str(cwd / "data")}
    environment.pop("PYTHONPATH", None)
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True)


def installed(requirement, folder, *options):
    output_of(sys.executable, "-m", "venv", "venv", cwd=folder)
    output_of("venv/bin/pip", "install", "-q", *options, requirement, cwd=folder)
    return folder / "venv/bin/opyard"


def assert_is_the_whole_demo(printed):
    assert "softmax" in printed.split()
    for expected in ("lost loops", "fused[", "It matches NumPy", "times the speed"):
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


def requirements_of(folder, *extras):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    return project["dependencies"] + [each for extra in extras for each in optional[extra]]


def test_the_lowest_versions_run_the_demo_with_a_log_that_is_all_json(tmp_path):
    """The client's own bounds are among these, so they are tried too."""
    extras = ("cluster", "grpc", "onnx", "postgres")
    requirements = requirements_of(ROOT, *extras)
    assert set(requirements_of(ROOT / "client", "onnx")) <= set(requirements)
    lowest = ["==".join(re.fullmatch(r"(.+)>=([\d.]+)", each).groups()) for each in requirements]
    command = installed(f"{ROOT}[{','.join(extras)}]", tmp_path, "--no-compile", *lowest)

    demo = subprocess.run([command, "demo"], capture_output=True, text=True, check=True)
    assert_is_the_whole_demo(demo.stdout)
    assert demo.stderr == ""
    assert "--data-dir" in output_of(command, "serve", "--help", cwd=tmp_path)

    serve = [command, "serve", "--port=0", "--exit-with-stdin", "--log-level=debug"]
    serve += [f"--data-dir={tmp_path / 'data'}", "--cluster=local:1", "--grpc-port=0"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(serve, text=True, **pipes) as server:
        url = server.stdout.readline().split()[-1]
        printed = output_of("venv/bin/python", "-W", "error", "-c", EVERY_PART, url, cwd=tmp_path)
        with Triton("grpc", grpc_address(url)) as triton:
            assert triton.get_model_config("model")["input"][0]["data_type"] == "TYPE_FP32"
            assert triton.run("model", {"x": np.float32([1])}).as_numpy("y") == -1
        _, log = server.communicate(timeout=PATIENCE)
    assert printed.split() == ["[-1.0]", "[-1.0]", "3.0", "200", "200", "200", "200"]
    assert "POST /v2/models/{model}/infer" in {json.loads(x).get("route") for x in log.splitlines()}


def test_the_client_alone_calls_a_server(server, tmp_path):
    command = installed(ROOT / "client", tmp_path)
    packages = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/*")}
    assert packages & {"opyard", "opyard_service", "fastapi", "scipy", "uvicorn"} == {"opyard"}
    script = output_of("venv/bin/python", "-W", "error", "-c", ALONE, server.url, cwd=tmp_path)
    *results, refusal = script.splitlines()
    assert results == ["[0.0, 1.0, 4.0] [-1.0, -2.0, -3.0]"] * 2
    assert "local() needs the server" in refusal
    printed = output_of(command, "run", "add", "[1, 2]", "3", "--url", server.url, cwd=tmp_path)
    assert "[4 5]" in printed
    report = output_of(command, "doctor", "--url", server.url, cwd=tmp_path)
    assert "the client alone" in report
    assert [line.split()[0] for line in report.splitlines()] == ["ok", *["skipped"] * 3, "ok"]
