"""The namespace that reference kernels get on a GPU: CuPy, mended where it differs from NumPy."""

from typing import Any

import cupy


def __getattr__(name: str) -> Any:
    return getattr(cupy, name)
