"""`opyard run` and `opyard explain`."""

import dataclasses
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from opyard._cli.arguments import parse_arguments
from opyard._cli.array_files import assign_outputs, is_stdout, write_arrays
from opyard._cli.options import AsJson, Device, OpName, Token, Url
from opyard._cli.text import array_text
from opyard._client.client import Client, connect
from opyard._client.local import local
from opyard._core.errors import Unavailable
from opyard._core.schema import Schema
from opyard._core.spec import Spec

Kernel = Annotated[str | None, typer.Option(help="Use the kernel of this name.")]
Fuse = Annotated[bool, typer.Option(help="Fuse ops into generated kernels.")]


def explain(
    op: OpName,
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Specs like 'float32[2,3]', numbers, name=value.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the generated code.")] = False,
    device: Device = None,
    kernel: Kernel = None,
    fuse: Fuse = True,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show which kernels a call would run, and why."""
    with _any_server(url, token) as yard:
        args, kwargs = parse_arguments(yard.ops[op].schema, arguments or [])
        plan = yard.using(device=device, kernel=kernel, fuse=fuse).explain(op, *args, **kwargs)
    print(json.dumps(dataclasses.asdict(plan), indent=2) if as_json else plan)
    if source and not as_json:
        for number, step in enumerate(plan.steps, 1):
            if step.source:
                print(f"\n// step {number}\n{step.source}")


def run(
    op: OpName,
    arguments: Annotated[
        list[str] | None, typer.Argument(help=".npy and .npz files, numbers, lists, name=value.")
    ] = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--output", "-o", help="A .npy or .csv file for each output, or one .npz for all."
        ),
    ] = None,
    device: Device = None,
    kernel: Kernel = None,
    fuse: Fuse = True,
    url: Url = None,
    token: Token = None,
) -> None:
    """Run an op on .npy and .npz files. `-` reads or writes a pipe."""
    with connect(url, token) as yard:
        schema = yard._caller.mirror.schema(op)
        view = yard.using(device=device, kernel=kernel, fuse=fuse)
        args, kwargs = parse_arguments(yard.ops[op].schema, arguments or [])
        if outputs:
            files = assign_outputs(outputs, _by_name(schema, yard.infer(op, *args, **kwargs)))
        results = _by_name(schema, view.ops[op](*args, **kwargs))
    if not outputs:
        for array in results.values():
            print(f"{Spec.of(array)}\n{array_text(array)}")
        return
    for path, names in files.items():
        write_arrays(path, {name: results[name] for name in names})
        specs = ", ".join(str(Spec.of(results[name])) for name in names)
        print(f"{path}: {specs}", file=sys.stderr if any(map(is_stdout, files)) else sys.stdout)


def _by_name(schema: Schema, result: Any) -> dict[str, Any]:
    outputs = [result] if schema.has_one_output else result
    return dict(zip(schema.output_labels(len(outputs)), outputs, strict=True))


def _any_server(url: str | None, token: str | None) -> Client:
    """With no server named and none running, a private one can still plan."""
    try:
        return connect(url, token)
    except Unavailable:
        if url or os.environ.get("OPYARD_URL") or not importlib.util.find_spec("opyard_service"):
            raise
    print("note: No server is running, so a private one answers.", file=sys.stderr)
    return local()
