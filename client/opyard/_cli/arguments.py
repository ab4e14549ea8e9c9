"""A call's arguments, as a command line writes them."""

import ast
import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from opyard._cli.array_files import PIPE, read_arrays
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue
from opyard._core.schema import OpInfo
from opyard._core.spec import parse_spec

Reader: TypeAlias = Callable[[str], dict[str, NDArray]]


def parse_arguments(schema: OpInfo, arguments: list[str]) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    named: list[tuple[str, Any]] = []
    variadic = bool(schema.inputs) and schema.inputs[0].arity == "variadic"
    inputs = {key for each in schema.inputs for key in (each.name, each.label)}
    read = functools.cache(read_arrays)  # a pipe can be read only once
    for text in arguments:
        if text.startswith("--"):
            raise InvalidValue(f"There is no option {text}. Write an attribute as name=value.")
        name, equals, value = text.partition("=")
        if equals and name.isidentifier() and not _is_file(text):
            named.append((name, _tensor(value, read) if name in inputs else _literal(value)))
        elif not variadic and len(args) >= len(schema.inputs):
            args.append(_literal(text))
        elif not _is_file(text) or len(arrays := read(text)) < 2:
            args.append(_tensor(text, read))
        elif list(arrays) == [f"arr_{at}" for at in range(len(arrays))]:  # np.savez(file, a, b)
            args += arrays.values()
        elif arrays.keys() <= inputs:
            named += arrays.items()
        else:
            raise _needs_choice(text, arrays)
    if len(kwargs := dict(named)) < len(named):
        names = [name for name, _ in named]
        raise InvalidValue(f"{max(names, key=names.count)} is given twice.")
    return [args] if variadic and args else args, kwargs


def _tensor(text: str, read: Reader) -> Any:
    path, colon, name = text.rpartition(":")
    if colon and _is_file(path) and not _is_file(text):
        if name not in read(path):
            raise _needs_choice(path, read(path))
        return read(path)[name]
    if not _is_file(text):
        if (value := _literal(text)) is not text:
            return value
        if spec := parse_spec(text):
            return spec
    if len(arrays := read(text)) != 1:
        raise _needs_choice(text, arrays)
    return next(iter(arrays.values()))


def _literal(text: str) -> Any:
    """The text itself, if it is no number, list or the like."""
    if text.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(text)
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _is_file(text: str) -> bool:
    """A pipe is one, and a folder is not."""
    return text == PIPE or (os.path.exists(text) and not os.path.isdir(text))


def _needs_choice(path: str, arrays: dict[str, NDArray]) -> InvalidValue:
    if not (names := list(filter(None, arrays))):
        return InvalidValue(f"{path} holds no named arrays.")
    return InvalidValue(f"{path} holds {', '.join(names)}. Say which, as in {path}:{names[0]}.")
