"""A call's arguments, as a command line writes them."""

import ast
import os
from typing import Any

import numpy as np

from opyard._dtypes import NDArray, as_ndarray
from opyard._errors import Error, InvalidValue, within
from opyard._schema import OpInfo
from opyard._spec import parse_spec


def parse_arguments(schema: OpInfo, arguments: list[str]) -> tuple[list[Any], dict[str, Any]]:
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
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return (parse_spec(text) or _load(text)) if is_tensor else text


def _load(path: str) -> NDArray:
    with open(path, "rb") as file:
        try:
            return as_ndarray(np.lib.format.read_array(file, allow_pickle=False))
        except Error as error:
            raise within(path, error) from None
        # NumPy reads a header with Python's own parser, so a damaged one raises nearly anything.
        except Exception as error:
            raise InvalidValue(f"{path} is not a whole .npy file of numbers: {error}") from None
