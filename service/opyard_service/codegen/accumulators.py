"""How the CPU's code spells a fold. In its lines, `@` stands for the lane, and `#` for another."""

from collections.abc import Mapping
from typing import NamedTuple

from opyard._core.dtypes import FLOATS
from opyard_service.codegen import scalars
from opyard_service.codegen.nest import Fold


class Accumulator(NamedTuple):
    fields: Mapping[str, tuple[str, str]]
    """Its arrays by name, each with its type and what it starts from."""
    step: list[str]
    """These take in one more element, which is at `position` in its row."""
    meet: list[str]
    """These take in the fields of another lane, or of another part of the row."""
    result: str
    part: tuple[str, str] | None = None
    """A sum's array that starts from zero every so often, so that a long one does not drift, and
    that array's type."""


def accumulator(index: int, fold: Fold, given: str) -> Accumulator:
    """`given` is the dtype of the elements."""
    total, value, ctype = f"fold{index}", f"v{fold.args[0]}", scalars.value_type(fold.dtype)
    if fold.kind.startswith("arg"):
        return _position(index, fold, given)
    if fold.kind in scalars.OPERATORS:
        operator, part = scalars.OPERATORS[fold.kind], f"part{index}" * (fold.kind == "sum")
        return Accumulator(
            {total: (scalars.total_type(fold.dtype), scalars.identity(fold.kind, fold.dtype))},
            [f"{part or total}[@] {operator}= {value};"],
            [f"{total}[@] {operator}= #{total};"],
            scalars.rounded(fold.dtype, f"{total}[@]"),
            (part, ctype) if part else None,
        )
    beats = ">" if fold.kind in ("max", "any") else "<"
    fields = {total: (ctype, scalars.identity(fold.kind, fold.dtype))}
    step, meet = (
        f"{total}[@] = {other} {beats} {total}[@] ? {other} : {total}[@];"
        for other in (value, f"#{total}")
    )
    if fold.dtype not in FLOATS:
        return Accumulator(fields, [step], [meet], f"{total}[@]")
    # A vector max drops NaN, so it is carried beside it.
    nan = f"nan{index}"
    return Accumulator(
        fields | {nan: ("int", "0")},
        [step, f"{nan}[@] |= -({value} != {value});"],
        [meet, f"{nan}[@] |= #{nan};"],
        f"{nan}[@] ? NAN : {total}[@]",
    )


def _position(index: int, fold: Fold, given: str) -> Accumulator:
    """If nothing beats the start, every element equals it, and the first wins."""
    best, place, kind = f"fold{index}", f"place{index}", fold.kind.removeprefix("arg")

    def beats(a: str, b: str) -> str:
        wins = f"({a} {'>' if kind == 'max' else '<'} {b})"
        return f"({wins} | (({a} != {a}) & ({b} == {b})))" if given in FLOATS else wins

    def taken(condition: str, value: str, position: str) -> list[str]:
        return [
            f"const int wins{index} = {condition};",
            f"{best}[@] = wins{index} ? {value} : {best}[@];",
            f"{place}[@] = wins{index} ? {position} : {place}[@];",
        ]

    ours, theirs, value = f"{best}[@]", f"#{best}", f"v{fold.args[0]}"
    is_earlier = f"!{beats(ours, theirs)} & (#{place} < {place}[@])"
    return Accumulator(
        {best: (scalars.value_type(given), scalars.identity(kind, given)), place: ("int64_t", "0")},
        taken(beats(value, ours), value, "position"),
        taken(f"{beats(theirs, ours)} | ({is_earlier})", theirs, f"#{place}"),
        f"{place}[@]",
    )
