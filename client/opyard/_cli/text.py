"""Printing what other clients may have written, which must not drive the reader's terminal."""

from collections.abc import Iterable, Sequence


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
