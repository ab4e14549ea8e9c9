"""Naming the line of the user's code that led to a node or an error."""

import contextlib
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

import numpy as np

_PACKAGES = (Path(__file__).parents[1], Path(np.__file__).parent)
_LIBRARIES = (*(f"{each}{os.sep}" for each in _PACKAGES), contextlib.__file__)
_EVALUATOR = str(Path(__file__).with_name("frontend"))

EVALUATING: ContextVar[Callable[[], str]] = ContextVar("evaluating")
"""Gives the line that the front end is at, for which Python has no frame."""


def users_line() -> str:
    """The innermost one that is neither ours nor NumPy's, as `file:line`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_filename.startswith(_EVALUATOR) and (line := EVALUATING.get(None)):
            return line()
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
