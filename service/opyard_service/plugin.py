"""What a plugin imports. Nothing else in `opyard_service` is public.

A plugin is a package whose `opyard.plugins` entry point names a `Library`.
"""

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import COMPLEXES, FLOATS, INTEGERS, DType
from opyard._core.spec import Spec
from opyard_service.ir.rules import MIXED, AxisRule, Summed, all_but
from opyard_service.ops.common import (
    broadcast_axes,
    common_dtype,
    common_float,
    in_wide_floats,
    on_wide_floats,
    unary_samples,
)
from opyard_service.ops.elementwise import elementwise
from opyard_service.registry.declarations import (
    DEFAULT,
    EXPERIMENTAL,
    FALLBACK,
    OPTIMIZED,
    Library,
)
from opyard_service.registry.op import sample
from opyard_service.registry.signatures import Axes, Axis, Dims, Header, Host, Ints, NoGrad, Number

__all__ = [
    "COMPLEXES",
    "DEFAULT",
    "EXPERIMENTAL",
    "FALLBACK",
    "FLOATS",
    "INTEGERS",
    "MIXED",
    "OPTIMIZED",
    "Array",
    "Axes",
    "Axis",
    "AxisRule",
    "DType",
    "Dims",
    "Header",
    "Host",
    "Ints",
    "Library",
    "NoGrad",
    "Number",
    "Spec",
    "Summed",
    "all_but",
    "broadcast_axes",
    "common_dtype",
    "common_float",
    "elementwise",
    "in_wide_floats",
    "on_wide_floats",
    "sample",
    "unary_samples",
    "xp",
]
