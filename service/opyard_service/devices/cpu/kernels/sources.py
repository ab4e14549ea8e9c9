"""The source of a kernel that is written once for several dtypes."""

import functools
from importlib import resources

from opyard._core.dtypes import DType, kind_of, name_of
from opyard_service.codegen import scalars

MAIN_DTYPES = "dtype in ('float32', 'float64', 'int32', 'int64')"
"""A condition. Each dtype costs a compile, so the others stay with NumPy."""


@functools.cache
def source_for(file: str, dtype: DType) -> str:
    """In it, `stored` is the dtype and `bits` is a signed integer as wide."""
    lines = [
        scalars.headers("cpu.h", "scheduler.h"),
        f"typedef {scalars.stored_type(name_of(dtype))} stored;",
        f"typedef int{8 * dtype.itemsize}_t bits;",
        f"enum {{ IS_FLOAT = {int(kind_of(dtype) == 'f')} }};\n",
        resources.files(__package__).joinpath(file).read_text(),
    ]
    return "\n".join(lines)
