"""The Python Array API standard, spelled with ops. Importing a family adds it to its table.

NumPy's functions of the same meaning call these, so each is written once.
"""

from opyard._array.namespace import (
    creation,
    dtypes,
    elementwise,
    fft,
    inspection,
    linalg,
    manipulation,
    products,
    searching,
    sets,
    special,
    statistics,
)
from opyard._array.namespace.module import Namespace

__all__ = [
    "Namespace",
    "creation",
    "dtypes",
    "elementwise",
    "fft",
    "inspection",
    "linalg",
    "manipulation",
    "products",
    "searching",
    "sets",
    "special",
    "statistics",
]
