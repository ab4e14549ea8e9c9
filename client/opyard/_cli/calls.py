"""`opyard run` and `opyard explain`."""

import dataclasses
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from opyard._cli.arguments import parse_arguments
from opyard._cli.options import AsJson, Device, OpName, Token, Url
from opyard._client.client import Client, connect
from opyard._client.local import local
from opyard._dtypes import name_of
from opyard._errors import InvalidValue, Unavailable
from opyard._spec import Spec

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
        list[str] | None, typer.Argument(help=".npy files, numbers, lists, name=value.")
    ] = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .npy file for each output. With none, print them."),
    ] = None,
    device: Device = None,
    kernel: Kernel = None,
    fuse: Fuse = True,
    url: Url = None,
    token: Token = None,
) -> None:
    """Run an op on .npy files."""
    with connect(url, token) as yard:
        args, kwargs = parse_arguments(yard.ops[op].schema, arguments or [])
        result = yard.using(device=device, kernel=kernel, fuse=fuse).ops[op](*args, **kwargs)
    results = result if isinstance(result, tuple) else (result,)
    if not outputs:
        for array in results:
            print(f"{Spec.of(array)}\n{array}")
        return
    if not len(outputs) == len(set(outputs)) == len(results):
        raise InvalidValue(f"{op} has {len(results)} outputs here. Give each its own -o file.")
    if any(name_of(array.dtype) == "bfloat16" for array in results):
        raise InvalidValue("A .npy file cannot hold bfloat16. Ask for another dtype.")
    for path, array in zip(outputs, results, strict=True):
        with path.open("wb") as file:
            np.save(file, array)
        print(f"{path}: {Spec.of(array)}")


def _any_server(url: str | None, token: str | None) -> Client:
    """With no server named and none running, a private one can still plan."""
    try:
        return connect(url, token)
    except Unavailable:
        if url or os.environ.get("OPYARD_URL") or not importlib.util.find_spec("opyard_service"):
            raise
    print("note: No server is running, so a private one answers.", file=sys.stderr)
    return local()
