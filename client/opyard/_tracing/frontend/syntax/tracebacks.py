"""Tracebacks that show the user's functions, and not the evaluator that ran them."""

import types
from pathlib import Path
from typing import Any

_EVALUATOR = str(Path(__file__).parents[1])
TRACING = str(Path(__file__).parents[2])


def add_frame(error: BaseException, code: types.CodeType, line: int) -> None:
    """The exception is leaving that function, at that line."""
    stand_in = _idle.__code__.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=line
    )
    frame = types.FunctionType(stand_in, {})().gi_frame
    error.__traceback__ = types.TracebackType(without(_EVALUATOR, error), frame, -1, line)


def without(folder: str, error: BaseException) -> types.TracebackType | None:
    """Its traceback, from the first entry that is not in that folder. The innermost one stays."""
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_code.co_filename.startswith(folder):
        entry = entry.tb_next
    return entry


def _idle() -> Any:
    yield
