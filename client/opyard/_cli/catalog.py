"""`opyard ops` and `opyard show`."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from opyard._cli.options import AsJson, Device, OpName, Token, Url
from opyard._client.catalog import op_path
from opyard._client.client import Client, connect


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
    _print_table(
        ("op", "runs on", "summary"),
        (
            (op["name"], ", ".join(op["devices"]) or "nothing", op["doc"].partition("\n")[0])
            for op in listing["ops"]
        ),
    )


def show(op: OpName, as_json: AsJson = False, url: Url = None, token: Token = None) -> None:
    """Show an op's signatures, kernels, expander and adaptations."""
    with connect(url, token) as yard:
        schema = yard.ops[op].schema
        details = _get(yard, op_path(op)) | _get(yard, f"{op_path(op)}/kernels")
    if as_json:
        print(json.dumps(details, indent=2))
        return
    lines = [each["declaration"] for each in details["overloads"]]
    lines += ["", schema.doc, "", f"outputs: {', '.join(each.name for each in schema.outputs)}"]
    lines.append(f"runs on: {', '.join(details['devices']) or 'nothing'}")
    if schema.flags:
        lines.append(f"flags: {', '.join(schema.flags)}")
    if expander := details["expander"]:
        lines.append(f"expander: {expander['name']}, when {expander['when']}")
    lines += [f"adaptation: to {a['target']}, when {a['when']}" for a in details["adaptations"]]
    for line in "\n".join(lines).splitlines():
        print(_printable(line))
    if details["kernels"]:
        columns = ("name", "device", "priority", "available", "when")
        print()
        _print_table(
            ("kernel", *columns[1:]), ([k[c] for c in columns] for k in details["kernels"])
        )


def _get(yard: Client, path: str, **params: str | None) -> dict[str, Any]:
    reply: dict[str, Any] = yard._connection.query(path, timeout=None, etag=None, **params)
    del reply["etag"]
    return reply


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for row in rows:
        table.add_row(*(_printable(str(cell)) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def _printable(text: str) -> str:
    """Any client may write an op's doc, which must not drive the reader's terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
