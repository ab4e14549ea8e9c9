"""Subclasses of NumPy's array, which are sent as their elements alone."""

import functools

import numpy as np

from opyard._core.errors import InvalidType

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ARITHMETIC = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *(f"__{name}__" for name in "neg abs invert eq ne lt le gt ge".split()),  # noqa: SIM905
    "__array_ufunc__",
    "__array_function__",
)


def require_plain_arithmetic(kind: type) -> None:
    """Refuse a subclass whose results would not be those of its elements, unlike a memmap's."""
    if not _overrides_arithmetic(kind):
        return
    if hasattr(kind, "mask"):
        raise InvalidType("A masked array is not supported. Pass x.filled(value) instead.")
    raise InvalidType(
        f"A {kind.__module__}.{kind.__qualname__} is not supported, since its arithmetic is not "
        "that of a plain array. Pass np.asarray(x) to compute on its elements."
    )


@functools.lru_cache(maxsize=64)
def _overrides_arithmetic(kind: type) -> bool:
    return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _ARITHMETIC)
