"""`opyard push`: publish a kernel or a model from a file."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from opyard._cli.catalog import declared_operands
from opyard._cli.options import AsJson, Token, Url
from opyard._cli.text import print_lines
from opyard._client.client import Client, connect
from opyard._client.publishing import outcome_of, path_part
from opyard._core.errors import InvalidValue, Rejected
from opyard._core.schema import OpInfo, decode_schema, short_forms

_LANGUAGES: dict[str, Literal["c", "cuda"]] = {".c": "c", ".cu": "cuda"}
_FOR_MODELS = ("file", "name", "replace", "as_json", "url", "token")

Size = Annotated[str | None, typer.Option(help="A number or an expression; CUDA may take three.")]


def push(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A kernel (.c or .cu), or a model (.onnx).")],
    op: Annotated[str | None, typer.Option(help="The op that a kernel computes.")] = None,
    name: Annotated[
        str | None,
        typer.Option(help="A model's, such as team.minilm. A kernel's defaults to the file's."),
    ] = None,
    when: Annotated[str, typer.Option(help="The calls that it takes.")] = "True",
    priority: Annotated[
        str, typer.Option(help="measured, fallback, default, optimized, experimental, or a number.")
    ] = "measured",
    case: Annotated[
        list[Path] | None,
        typer.Option(help="An .npz file with an array for each input and output, by name."),
    ] = None,
    scratch: Size = None,
    grid: Size = None,
    block: Size = None,
    shared: Size = None,
    replace: Annotated[bool, typer.Option("--replace", help="Add a version.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Verify and time it only.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Compile, verify, time and publish a kernel, or register an ONNX model as an op."""
    if file.suffix.lower() == ".onnx":
        _refuse_kernel_options(context)
        if name is None:
            raise InvalidValue("A model needs a name, as in --name team.minilm.")
        with connect(url, token) as yard:
            _push_model(yard, file, name, replace=replace, as_json=as_json)
        return
    if (language := _LANGUAGES.get(file.suffix.lower())) is None:
        raise InvalidValue(f"{file} is not a .c, a .cu or an .onnx file.")
    if op is None:
        raise InvalidValue("A kernel needs --op, the op that it computes.")
    # The compiler minds only the code, so a comment in another encoding does no harm.
    source = file.read_text(encoding="utf-8-sig", errors="replace")
    with connect(url, token) as yard, _naming(file):
        report = yard.register_kernel(
            op,
            name or file.stem,
            source,
            language=language,
            when=when,
            priority=int(priority) if priority.removeprefix("-").isdecimal() else priority,
            scratch=scratch,
            grid=grid,
            block=block,
            shared=shared,
            cases=[_case(yard.ops[op].schema, path) for path in case or ()],
            replace=replace,
            dry_run=dry_run,
        )
    print_lines(json.dumps(dataclasses.asdict(report), indent=2) if as_json else str(report))


def _push_model(yard: Client, file: Path, name: str, *, replace: bool, as_json: bool) -> None:
    from opyard._client.models import send_model

    route = f"PUT /v1/models/{path_part(name, 'a model')}"
    reply = send_model(yard._caller, route, file, replace=replace, progress=None)["op"]
    schema, owner = decode_schema(reply).info, reply["short_name_owner"]
    kernels = reply.get("kernels", [])
    lines = [f"Registered {schema.pinned_name}.", *declared_operands(schema)]
    lines += [outcome_of(kernel, reply) for kernel in kernels]
    if owner != name:
        short = short_forms(name)[-1]
        lines.append(f"The short name {short} is taken by {owner}. Over KServe, say {name}.")
    fields = {**dataclasses.asdict(schema), "short_name_owner": owner, "kernels": kernels}
    print_lines(json.dumps(fields, indent=2) if as_json else "\n".join(lines))


def _refuse_kernel_options(context: typer.Context) -> None:
    for each in context.command.params:
        if each.name not in _FOR_MODELS and context.params[str(each.name)] not in (
            each.default,
            (),
        ):
            raise InvalidValue(f"{each.opts[0]} is for kernels, and not for a model.")


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    """The server compiles every source under one name. An editor needs the author's."""
    try:
        yield
    except Rejected as error:
        raise Rejected(re.sub(r"(?m)^kernel\.c(?=:)", lambda _: str(file), str(error))) from None


def _case(schema: OpInfo, path: Path) -> tuple[dict[str, Any], tuple[Any, ...]]:
    with path.open("rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
        except Exception as error:  # as for an .npy file, nearly anything
            raise InvalidValue(f"{path} is not a whole .npz file of numbers: {error}") from None
    outputs = [each.name for each in schema.outputs]
    if missing := [name for name in outputs if name not in arrays]:
        raise InvalidValue(
            f"{path} has no array {missing[0]}, which is an output of {schema.name}."
        )
    return {k: v for k, v in arrays.items() if k not in outputs}, tuple(map(arrays.get, outputs))
