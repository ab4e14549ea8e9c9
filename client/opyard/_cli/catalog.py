"""`opyard ops` and `opyard show`."""

import json
from typing import Annotated, Any

import typer

from opyard._cli.options import AsJson, Device, OpName, Token, Url
from opyard._cli.text import print_lines, print_table
from opyard._client.catalog import op_path
from opyard._client.client import Client, connect
from opyard._core.schema import OpInfo


def ops(
    query: Annotated[str | None, typer.Argument(help="Text to find in names and docs.")] = None,
    device: Device = None,
    dtype: Annotated[str | None, typer.Option(help="Only ops that run on this dtype.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List the server's ops."""
    with connect(url, token) as yard:
        listing = _get(yard, "/v1/ops", q=query, device=device, dtype=dtype)
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    print_table(
        ("op", "runs on", "summary"),
        (
            (op["name"], ", ".join(op["devices"]) or "nothing", op["doc"].partition("\n")[0])
            for op in listing["ops"]
        ),
    )


def show(op: OpName, as_json: AsJson = False, url: Url = None, token: Token = None) -> None:
    """Show an op's signatures, kernels, expander, adaptations and history."""
    with connect(url, token) as yard:
        schema = yard.ops[op].schema
        details = _get(yard, op_path(op)) | _get(yard, f"{op_path(op)}/kernels")
        for kernel in (each for each in details["kernels"] if each["version"]):
            path = f"{op_path(op)}/kernels/{kernel['name']}"
            kernel["versions"] = yard._caller.request(f"GET {path}", {})["versions"]
    if as_json:
        print(json.dumps(details, indent=2))
        return
    lines = [each["declaration"] for each in details["overloads"]]
    lines += ["", schema.doc, "", f"outputs: {', '.join(each.name for each in schema.outputs)}"]
    lines += declared_operands(schema)
    lines.append(f"runs on: {', '.join(details['devices']) or 'nothing'}")
    if schema.flags:
        lines.append(f"flags: {', '.join(schema.flags)}")
    if expander := details["expander"]:
        lines.append(f"expander: {expander['name']}, when {expander['when']}")
    lines += [f"adaptation: to {a['target']}, when {a['when']}" for a in details["adaptations"]]
    if schema.version:
        versions = ", ".join(str(each["version"]) for each in details["versions"])
        lines.append(f"version: {schema.version}, of {versions}")
        shown = (each for each in details["versions"] if each["version"] == schema.version)
        lines += [f"author: {each['author']}, at {each['created']}" for each in shown]
    print_lines("\n".join(lines))
    if kernels := details["kernels"]:
        _print_kernels(kernels)
    if history := details.get("history"):
        print()
        print_table(("when", "who", "what"), ((e["at"], e["author"], _deed(e)) for e in history))


def _print_kernels(kernels: list[dict[str, Any]]) -> None:
    print()
    print_table(
        ("kernel", "device", "priority", "available", "when"),
        (
            (
                _pinned(k),
                k["device"],
                "measured" if k["measured"] else k["priority"],
                k["available"],
                k["when"],
            )
            for k in kernels
        ),
    )
    published = [each for each in kernels if each["version"]]
    for kernel in published:
        for note in filter(None, (kernel["reason"], *kernel["notes"])):
            print_lines(f"{_pinned(kernel)}: {note}")
    if published:
        print()
        print_table(
            ("since the start", "calls", "ms saved", "checks", "wrong", "ops", "models", "tokens"),
            (_usage(k["name"], each) for k in published for each in k["versions"]),
        )


def _usage(name: str, version: dict[str, Any]) -> list[str]:
    usage = version["usage"]
    return [
        f"{name}@{version['version']}",
        f"{usage['calls']:,}",
        f"{usage['saved_seconds'] * 1e3:,.1f}",
        f"{usage['checks']:,}",
        f"{usage['mismatches']:,}",
        *(", ".join(usage[kind]) for kind in ("ops", "models", "tokens")),
    ]


def declared_operands(schema: OpInfo) -> list[str]:
    """Only a model declares their dtypes and shapes."""
    sides = (("takes", schema.inputs), ("gives", schema.outputs))
    return [f"{verb} {each}" for verb, side in sides for each in side if each.dtype]


def _pinned(kernel: dict[str, Any]) -> str:
    return f"{kernel['name']}@{kernel['version']}" if kernel.get("version") else kernel["name"]


def _deed(event: dict[str, Any]) -> str:
    what = f"the kernel {event['kernel']}@" if event["kernel"] else "version "
    return f"{event['action']} {what}{event['version']}"


def _get(yard: Client, path: str, **params: str | None) -> dict[str, Any]:
    reply: dict[str, Any] = yard._connection.query(path, timeout=None, etag=None, **params)
    del reply["etag"]
    return reply
