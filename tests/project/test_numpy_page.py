"""docs/reference/numpy.md lists what of NumPy an Array lacks. Run this file to write the list."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
from numpy.testing import overrides

import opyard
from opyard._array.functions.creation import TAKING_LIKE
from opyard._array.functions.table import FUNCTIONS
from opyard._array.ufuncs import _UFUNCS
from opyard_service.ops import BUILTINS

PAGE = Path(__file__).parents[2] / "docs/reference/numpy.md"
TABLE = re.compile(r"^\| of \| left out \|\n(\|.*\n)+", re.MULTILINE)
MOST_LEFT_OUT = 30
OF_TEXT = ("numpy.char", "numpy.strings")
"""The page names these modules as wholes."""


def functions_left_out():
    """NumPy lists those of the modules that have been imported, and some of them twice."""
    for module in (
        "fft",
        "linalg",
        "lib.recfunctions",
        "lib.scimath",
        "lib.stride_tricks",
        "polynomial",
    ):
        importlib.import_module(f"numpy.{module}")
    known = overrides.get_overridable_numpy_array_functions()
    found = {(each.__module__, each.__name__) for each in known if each.__module__ not in OF_TEXT}
    return sorted(found - {(each.__module__, each.__name__) for each in {*FUNCTIONS, *TAKING_LIKE}})


def table():
    ops = {getattr(each, "name", None) for each in BUILTINS}
    ufuncs = {each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc)}
    rows = {}
    for module, name in functions_left_out():
        rows.setdefault(f"`{module}`", []).append(name)
    rows["the ufuncs in `numpy`"] = sorted(ufuncs - ops - _UFUNCS.keys())
    rows["`ndarray`"] = [x for x in dir(np.ndarray) if x[0] != "_" and not hasattr(opyard.Array, x)]
    lines = (f"| {of} | {' '.join(f'`{x}`' for x in names)} |\n" for of, names in rows.items())
    return "| of | left out |\n| --- | --- |\n" + "".join(lines)


def test_the_page_lists_what_is_left_out():
    assert TABLE.search(PAGE.read_text())[0] == table(), f"Run {sys.executable} {__file__}"


def test_little_is_left_out():
    assert len(functions_left_out()) <= MOST_LEFT_OUT


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
