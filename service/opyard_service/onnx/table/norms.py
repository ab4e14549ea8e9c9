"""Norms over channels, and along one axis."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, DType
from opyard_service.onnx.table.common import adapts
from opyard_service.ops.common import in_wide_floats
from opyard_service.ops.pooling import window_sums
from opyard_service.ops.windows import Window


@adapts("InstanceNormalization", to="instance_norm")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Any:
    return xp.instance_norm(x, scale, bias, eps=epsilon)


@adapts("GroupNormalization", to="group_norm", when="num_groups > 0")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    opset: int,
) -> Any:
    """Before opset 21, `scale` and `bias` have an entry for each group, not for each channel."""
    if opset < 21:
        shape = (num_groups, x.shape[1] // num_groups)
        scale, bias = (xp.broadcast_to(each[:, None], shape).reshape(-1) for each in (scale, bias))
    return xp.group_norm(x, scale, bias, num_groups=num_groups, eps=epsilon)


@adapts("LRN", when="size > 0")
@in_wide_floats
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    channels = x.shape[normalize_axis_index(1, x.ndim)]
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    window = Window(channels, before + 1 + after, before=before, after=after)
    return x / (bias + alpha / size * window_sums(x * x, [window], first_axis=1)) ** beta


@adapts("LpNormalization", when="p in (1, 2)")
@in_wide_floats
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Any:
    total = xp.sum(abs(x) if p == 1 else x * x, axis=axis, keepdims=True)
    return xp.where(total == 0, 0, x / (total if p == 1 else xp.sqrt(total)))
