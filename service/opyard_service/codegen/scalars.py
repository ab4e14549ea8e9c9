"""How one value is spelled in C and in its dialects. `scalar.h` defines what these call."""

from collections.abc import Callable, Iterable
from importlib import resources
from typing import TypeAlias

from opyard._core.dtypes import FLOATS, HALVES
from opyard_service.codegen.nest import Compute, Nest, Offset

Report: TypeAlias = Callable[[str, int], str]
"""Gives the line that reports a fault, from its condition and its number."""

OPERATORS = {"sum": "+", "prod": "*"}
_FLOAT_TYPES = {"float32": "float", "float64": "double"}


def headers(*names: str) -> str:
    return "\n".join(resources.files(__package__).joinpath(name).read_text() for name in names)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braced(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def stored_type(dtype: str) -> str:
    if dtype in HALVES:
        return "uint16_t"
    return "uint8_t" if dtype == "bool" else _FLOAT_TYPES.get(dtype, f"{dtype}_t")


def value_type(dtype: str) -> str:
    """A 16-bit float is held as the float that it equals, and a bool as an int that is 0 or 1."""
    return "float" if dtype in HALVES else "int" if dtype == "bool" else stored_type(dtype)


def loaded(dtype: str, memory: str) -> str:
    return f"from_{dtype}({memory})" if dtype in HALVES else memory


def stored(dtype: str, value: str) -> str:
    return f"to_{dtype}({value})" if dtype in HALVES else value


def declare(index: int, dtype: str, expression: str) -> str:
    return f"const {value_type(dtype)} v{index} = {expression};"


def rounded(dtype: str, expression: str) -> str:
    return f"round_{dtype}({expression})" if dtype in HALVES else expression


def noted(when: str, fault: int) -> str:
    """Reports a fault with no branch. GCC vectorises a loop with several only if each is a max."""
    return (
        f"{{ const int found = -(int)({when}) & {fault}; fault = found > fault ? found : fault; }}"
    )


def compute(index: int, statement: Compute, report: Report = noted) -> list[str]:
    names = [f"v{arg}" for arg in statement.args]
    lines = [
        declare(index, statement.dtype, rounded(statement.dtype, statement.code.format(*names)))
    ]
    if statement.fault_when is not None:
        lines.append(report(statement.fault_when.format(*names), statement.fault))
    return lines


def total_type(dtype: str) -> str:
    """Of a sum or a product."""
    return "double" if dtype in FLOATS else value_type(dtype)


def identity(kind: str, dtype: str) -> str:
    """What a fold starts from."""
    is_max = kind in ("max", "any")
    if kind in OPERATORS:
        return "0" if kind == "sum" else "1"
    if dtype in FLOATS:
        return "-INFINITY" if is_max else "INFINITY"
    if dtype == "bool":
        return "0" if is_max else "1"
    if dtype.startswith("uint"):
        return "0" if is_max else f"({dtype}_t)-1"
    largest = f"({dtype}_t)((u{dtype}_t)-1 >> 1)"
    return f"-{largest} - 1" if is_max else largest


def offset(
    index: int, statement: Offset, nest: Nest, length: str, stride: str, report: Report = noted
) -> list[str]:
    given = f"v{statement.args[0]}"
    is_signed = nest.statements[statement.args[0]].dtype.startswith("int")
    wrapped = f"{given} < 0 ? {given} + {length} : {given}" if is_signed else given
    return [
        f"const uint64_t w{index} = {wrapped};",
        report(f"w{index} >= (uint64_t){length}", statement.fault),
        declare(index, "int64", f"(w{index} < (uint64_t){length} ? w{index} : 0) * {stride}"),
    ]
