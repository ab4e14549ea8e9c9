"""NumPy's functions, spelled with ops. Each has NumPy's name and NumPy's parameters."""

from opyard._array.functions import (
    creation,
    elementwise,
    fourier,
    linalg,
    ordering,
    products,
    reductions,
    selections,
    shapes,
)
from opyard._array.functions.table import call_function

__all__ = [
    "call_function",
    "creation",
    "elementwise",
    "fourier",
    "linalg",
    "ordering",
    "products",
    "reductions",
    "selections",
    "shapes",
]
