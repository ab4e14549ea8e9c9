"""Printing arrays, and what other clients may have written, which must not drive a terminal."""

from collections.abc import Iterable, Sequence

import numpy as np

from opyard._core.dtypes import NDArray, kind_of


def array_text(array: NDArray) -> str:
    """In NumPy's layout, with each float exact as a float64. NumPy's own digits would show the
    float16 32768 as 3.277e+04."""
    wide = {"f": np.float64, "c": np.complex128}.get(kind_of(array.dtype), array.dtype)
    with np.printoptions(floatmode="unique"):
        return str(array.astype(wide, copy=False))


def print_lines(text: str) -> None:
    for line in text.splitlines():
        print(_printable(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    table.columns[0].no_wrap = True  # it has the names, which people copy
    for row in rows:
        table.add_row(*(_printable(str(cell)) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
