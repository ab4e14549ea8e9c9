"""What is released is a promise. A name, a flag or a route changes only with its entry here, or in
docs/reference/python.md."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import typer

import opyard
import opyard.onnx_backend
from opyard._cli.app import build_app
from opyard._core.reports import ArrayInfo, Report, Timed
from opyard_service import plugin
from opyard_service.registry.declarations import Adaptation

PAGE = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()
SERVER = "--url --token"
FLAGS = {
    "": "--version",
    "migrate": "--data-dir --database",
    "admin-token": "--data-dir --database",
    "demo": "",
    "doctor": f"{SERVER} --json --data-dir --database",
    "ops": f"{SERVER} --json --device --dtype",
    "show": f"{SERVER} --json",
    "push": f"{SERVER} --json --op --name --when --priority --case --scratch --grid --block "
    "--shared --replace --dry-run",
    "export": SERVER,
    "import": SERVER,
    "explain": f"{SERVER} --json --source --device --kernel --fuse --no-fuse",
    "run": f"{SERVER} --output -o --device --kernel --fuse --no-fuse",
    "bench": f"{SERVER} --json --device",
    "token": "",
    "token create": f"{SERVER} --json --scope --scopes --namespace --namespaces "
    "--read-namespace --read-namespaces",
    "token list": f"{SERVER} --json",
    "token revoke": SERVER,
}
ROUTES = """
    GET /healthz /readyz /v1/server /v1/stream /v1/support /v1/functions /v1/expanders
    GET /v1/activity
    GET /v1/adaptations /v1/ops /v1/ops/{op} /v1/ops/{op}/example /v1/ops/{op}/kernels
    GET /v1/ops/{op}/kernels/{name} /v1/ops/{op}/kernels/{name}/report /v1/tensors /v1/tensors/{id}
    GET /v1/tensors/{id}/shards/{index} /v1/arrays /v1/arrays/{name} /v1/tokens /v1/registry
    GET /v1/registry/{digest}
    POST /v1/ops/{op}/run /v1/ops/{op}/infer /v1/ops/{op}/explain /v1/ops/{op}/dataflow
    POST /v1/ops/{op}/rollback /v1/ops/{op}/kernels/{name}/rollback
    POST /v1/ops/{op}/kernels/{name}/disable /v1/ops/{op}/kernels/{name}/enable
    POST /v1/graphs /v1/graphs/{id}/run /v1/graphs/{id}/infer /v1/graphs/{id}/explain /v1/infer
    POST /v1/calls /v1/tensors /v1/tensors/{id}/wait /v1/leases/{id} /v1/tokens /v1/registry
    PUT /v1/ops/{op} /v1/ops/{op}/kernels/{name} /v1/models/{op} /v1/arrays/{name}
    DELETE /v1/ops/{op} /v1/ops/{op}/kernels/{name} /v1/tensors/{id} /v1/leases/{id}
    DELETE /v1/arrays/{name} /v1/tokens/{name}
    GET /v2 /v2/health/live /v2/health/ready
    GET /v2/models/{model} /v2/models/{model}/ready /v2/models/{model}/config
    GET /v2/models/{model}/versions/{version} /v2/models/{model}/versions/{version}/ready
    GET /v2/models/{model}/versions/{version}/config
    GET /v2/models/stats /v2/models/{model}/stats /v2/models/{model}/versions/{version}/stats
    POST /v2/repository/models/{model}/load /v2/repository/models/{model}/unload
    POST /v2/repository/index /v2/models/{model}/infer /v2/models/{model}/versions/{version}/infer
"""


def tables(heading):
    """The names in each row, by its label, of the tables whose first column has this heading."""
    found = re.findall(rf"^\| {heading} \| names \|\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    rows = (line.strip("| ").split(" | ") for table in found for line in table.splitlines())
    return {label.replace("`", ""): set(re.findall(r"`(\w+)`", names)) for label, names in rows}


def public(thing, base=object):
    return {name for name in dir(thing) if not name.startswith("_")} - set(dir(base))


def fields(record):
    return {each.name for each in dataclasses.fields(record)}


def test_the_public_names_are_those_in_the_reference(yard):
    x, function = np.ones(3), yard.jit(np.exp)
    plan, schema = function.explain(x), yard.ops.softmax.schema
    found = {
        "opyard": public(opyard),
        "Client": public(yard),
        "AsyncClient, besides": public(opyard.AsyncClient(yard.url)) - public(yard),
        "Array": public(yard.put(x)),
        "Spec": public(opyard.Spec.of(x)),
        "Error": public(opyard.Error("why"), Exception),
        "opyard.onnx_backend": set(opyard.onnx_backend.__all__),
        "a jit function": public(function),
        "an op": public(yard.ops.softmax),
        "a schema": public(schema),
        "an input or output": public(schema.inputs[0]),
        "an attribute": public(schema.attributes[0]),
        "a kernel": public(yard.kernels("add")[0]),
        "a plan": public(plan),
        "a plan's batching": public(plan.batching),
        "a step": public(plan.steps[0]),
        "a candidate": public(plan.steps[0].candidates[0]),
        "a kernel's report": public(Report) | fields(Report),
        "a timing": public(Timed) | fields(Timed),
        "a named array": fields(ArrayInfo),
        "traffic": public(yard.traffic, tuple),
        "Library": public(plugin.Library()),
    }
    listed, op = tables("of"), plugin.Library().op()(lambda x: x)
    assert listed.pop("a declared op") <= public(op)
    assert listed.pop("an op's options") <= fields(op)
    assert listed.pop("an adaptation's options") <= fields(Adaptation)
    assert found == listed
    assert public(opyard) == set(opyard.__all__)


def test_a_plugin_can_import_just_what_is_in_the_reference():
    assert public(plugin) == set(plugin.__all__) == set().union(*tables("for").values())


def test_the_commands_have_just_these_flags():
    def commands(command, name=""):
        shown = (each for each in command.params if not getattr(each, "hidden", False))
        spellings = (spelled for each in shown for spelled in (*each.opts, *each.secondary_opts))
        yield name, {each for each in spellings if each.startswith("-")}
        for word, inner in getattr(command, "commands", {}).items():
            yield from commands(inner, f"{name} {word}".strip())

    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    expected = {name: set(flags.split()) for name, flags in FLAGS.items()}
    expected["serve"] = set(re.findall(r"`(--[\w-]+)`", page))
    assert dict(commands(typer.main.get_command(build_app()))) == expected


def test_the_server_has_just_these_routes(rest):
    paths = rest.get("/openapi.json").json()["paths"]
    found = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    lines = map(str.split, ROUTES.strip().splitlines())
    assert found == {(method, path) for method, *each in lines for path in each}
