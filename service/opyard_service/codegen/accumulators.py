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


def accumulator(index: int, fold: Fold, given: str, *, is_in_cache: bool = False) -> Accumulator:
    """`given` is the dtype of the elements. A row that `is_in_cache` is first summed in short
    runs of floats, since widening each element would then take longer than reading."""
    total, value, ctype = f"fold{index}", f"v{fold.args[0]}", scalars.value_type(fold.dtype)
    if fold.kind.startswith("arg"):
        return _position(index, fold, given)
    if fold.kind in scalars.OPERATORS:
        has_part = fold.kind == "sum" and (given == "float64" or (ctype == "float" and is_in_cache))
        operator, part = scalars.OPERATORS[fold.kind], f"part{index}" * has_part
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
        fields | {nan: ("int64_t" if ctype == "double" else "int", "0")},
        [step, f"{nan}[@] = {value} != {value} ? -1 : {nan}[@];"],
        [meet, f"{nan}[@] |= #{nan};"],
        f"{nan}[@] ? NAN : {total}[@]",
    )


def _position(index: int, fold: Fold, given: str) -> Accumulator:
    """Floats are compared as integers, of which NaN is the best. If nothing beats the start, every
    element equals it, and the first wins."""
    best, place, kind = f"fold{index}", f"place{index}", fold.kind.removeprefix("arg")
    beats, value = ">" if kind == "max" else "<", f"v{fold.args[0]}"
    if given in FLOATS:
        suffix, given = ("", "int64") if given == "float64" else ("f", "int32")
        value = f"ranked{suffix}({value}, {int(kind == 'max')})"

    def taken(key: str, position: str, or_else: str = "") -> list[str]:
        return [
            f"const {ctype} key{index} = {key};",
            f"{place}[@] = (key{index} {beats} {best}[@]){or_else} ? {position} : {place}[@];",
            f"{best}[@] = key{index} {beats} {best}[@] ? key{index} : {best}[@];",
        ]

    ctype = scalars.value_type(given)
    is_earlier = f" | ((key{index} == {best}[@]) & (#{place} < {place}[@]))"
    return Accumulator(
        {best: (ctype, scalars.identity(kind, given)), place: ("int64_t", "0")},
        taken(value, "position"),
        taken(f"#{best}", f"#{place}", is_earlier),
        f"{place}[@]",
    )
