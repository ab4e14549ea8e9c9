"""Schemathesis makes requests from the OpenAPI document, and holds the replies to it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fuzz.rounds import FIRST_SEED, SECONDS
from server.doors import JSON, graph_of, ref

pytestmark = [pytest.mark.heavy, pytest.mark.cpu]

CONFIG = """
request-timeout = 120
suppress-health-check = ["all"]
warnings = false
continue-on-failure = true
generation = { database = "none", no-shrink = true }
# What the schema allows is often no valid call, as when shapes do not match.
checks.positive_data_acceptance.enabled = false
# A request may set a timeout that is too short for any call.
checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "504"]
"""
BRIEFLY = ["--phases=fuzzing", "--max-examples=3"]
AT_LENGTH = [f"--max-time={round(5 * SECONDS)}"]


def in_json_only(document):
    """It cannot write our other formats, and the other fuzzers do."""
    for operation in (each for path in document["paths"].values() for each in path.values()):
        if body := operation.get("requestBody"):
            body["content"] = {JSON: body["content"][JSON]}
    return document


def schemathesis(target, folder, options, **names):
    """`names` are likely values for the parameters in paths, where others only get a 404."""
    config = CONFIG
    for name, values in names.items():
        config += f"dictionaries.{name}.values = {json.dumps(values)}\n"
        config += f'parameters."path.{name}" = {{ dictionary = "{name}", probability = 0.8 }}\n'
    (folder / "schemathesis.toml").write_text(config)
    document = in_json_only(target.http[JSON].client.get("/openapi.json").json())
    (folder / "openapi.json").write_text(json.dumps(document))
    program = Path(sys.executable).with_name("schemathesis")
    command = [program, "run", "openapi.json", f"--url={target.url}", f"--seed={FIRST_SEED}"]
    environment = {**os.environ, "no_proxy": "*"}
    return subprocess.run([*command, *options], cwd=folder, env=environment).returncode


def test_every_operation(target, tmp_path):
    nodes = graph_of("exp", ref("x"))
    target.stream("PUT /v1/ops/team.exp", body={"nodes": nodes})
    target.stream("PUT /v1/arrays/team.array", data=[1])
    ids = [target.stream("POST /v1/graphs", nodes=nodes), target.stream("POST /v1/tensors", data=1)]
    ops = ["add", "softmax", "zeros", "concat", "team.exp", "team.new"]
    assert (
        schemathesis(
            target,
            tmp_path,
            AT_LENGTH if SECONDS else BRIEFLY,
            op=ops,
            model=ops,
            version=["1"],
            name=["numpy", "team.array"],
            id=[each["id"] for each in ids],
        )
        == 0
    )
    assert target.judged(lambda: target.stream("POST /v1/ops/add/run", args=[1, 2]))


def test_it_sees_a_failure(target, tmp_path, capfd):
    options = ["--phases=fuzzing", "--max-examples=20", "--include-operation-id=infer_op"]
    assert schemathesis(target, tmp_path, options, op=["planted.failure"]) == 1
    assert "failed with RuntimeError" in capfd.readouterr().out
