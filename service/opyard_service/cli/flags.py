"""Options of the server's commands. Each is also an OPYARD_* variable."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])
Group = TypeVar("Group")


def parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MB or 8GiB.") from None


def flag(variable: str, help: str, **options: Any) -> Any:
    return _option(envvar=f"OPYARD_{variable}", help=help, **options)


def _option(*names: str, **options: Any) -> Any:
    return typer.Option(*names, callback=_not_nan if "min" in options else None, **options)


def _not_nan(number: float | None) -> float | None:
    """Older releases of Typer take it to be within any range."""
    if isinstance(number, float) and math.isnan(number):
        raise typer.BadParameter("nan is not a number.")
    return number


def size_flag(variable: str, help: str, **options: Any) -> Any:
    return flag(variable, help, parser=parse_size, metavar="SIZE", **options)


def with_flags_for(*groups: type[Any]) -> Callable[[Command], Command]:
    """The command's `**given` gets a flag for each field of some dataclasses."""

    def extend(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(field) for group in groups for field in dataclasses.fields(group)]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return command

    return extend


def from_flags(group: type[Group], given: Mapping[str, Any]) -> Group:
    return group(**{name: given[name] for name in inspect.signature(group).parameters})


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """`json_bytes` is set by `--max-json-bytes`, and `idle_seconds` by `--idle-seconds`."""
    is_time = field.name.endswith("seconds")
    name = field.name if is_time else f"max_{field.name}"
    options: dict[str, Any] = {"rich_help_panel": "Limits", **field.metadata}
    if field.name.endswith("bytes"):
        options |= {"parser": parse_size, "metavar": "SIZE"}
    else:
        options.setdefault("min", 0.1 if is_time else 1)
    option = _option(f"--{name.replace('_', '-')}", envvar=f"OPYARD_{name.upper()}", **options)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[field.type, option],
    )
