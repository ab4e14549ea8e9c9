"""`opyard run` and `opyard explain`."""

import ast
import dataclasses
import json
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from opyard._cli.options import AsJson, Device, OpName, Token, Url
from opyard._client.client import connect
from opyard._dtypes import NDArray, as_ndarray, name_of
from opyard._errors import Error, InvalidValue
from opyard._schema import Schema
from opyard._spec import Spec, parse_spec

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
    with connect(url, token) as yard:
        args, kwargs = _parse(yard.ops[op].schema, arguments or [])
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
        args, kwargs = _parse(yard.ops[op].schema, arguments or [])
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


def _parse(schema: Schema, arguments: list[str]) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    variadic = bool(schema.inputs) and schema.inputs[0].arity == "variadic"
    for text in arguments:
        if text.startswith("--"):
            raise InvalidValue(f"There is no option {text}. Write an attribute as name=value.")
        name, equals, value = text.partition("=")
        if equals and name.isidentifier() and not os.path.isfile(text):
            kwargs[name] = _value(value, is_tensor=any(name == each.name for each in schema.inputs))
        else:
            args.append(_value(text, is_tensor=variadic or len(args) < len(schema.inputs)))
    return [args] if variadic and args else args, kwargs


def _value(text: str, *, is_tensor: bool) -> Any:
    if is_tensor and os.path.isfile(text):
        return _load(text)
    if text.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(text)
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, TypeError, SyntaxError):
        return (parse_spec(text) or _load(text)) if is_tensor else text


def _load(path: str) -> NDArray:
    with open(path, "rb") as file:
        try:
            return as_ndarray(np.lib.format.read_array(file, allow_pickle=False))
        except Error as error:
            raise error.within(path) from None
        # NumPy reads a header with Python's own parser, so a damaged one raises nearly anything.
        except Exception as error:
            raise InvalidValue(f"{path} is not a whole .npy file of numbers: {error}") from None
