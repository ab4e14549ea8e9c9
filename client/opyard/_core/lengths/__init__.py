"""Symbolic lengths, by which one trace or plan serves calls of many shapes."""

from opyard._core.lengths.formulas import Formulas, formulas
from opyard._core.lengths.functions import (
    are_equal,
    as_int,
    bound,
    deferred,
    depends_on_data,
    divides,
    fixed,
    hint,
    is_supposed,
    is_symbolic,
    least,
    lengths_in,
    mapped,
    may_equal,
    most,
    same,
    supposed_length,
    symbolic,
    symbols_in,
)
from opyard._core.lengths.guards import GUARDS, SUPPOSED, Guard, Guards
from opyard._core.lengths.length import Length, structure
from opyard._core.lengths.owner import Owner
from opyard._core.lengths.polynomials import Binding, Interval, LengthSymbol
from opyard._core.lengths.real import Real, plain

__all__ = [
    "GUARDS",
    "SUPPOSED",
    "Binding",
    "Formulas",
    "Guard",
    "Guards",
    "Interval",
    "Length",
    "LengthSymbol",
    "Owner",
    "Real",
    "are_equal",
    "as_int",
    "bound",
    "deferred",
    "depends_on_data",
    "divides",
    "fixed",
    "formulas",
    "hint",
    "is_supposed",
    "is_symbolic",
    "least",
    "lengths_in",
    "mapped",
    "may_equal",
    "most",
    "plain",
    "same",
    "structure",
    "supposed_length",
    "symbolic",
    "symbols_in",
]
