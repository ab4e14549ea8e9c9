"""Multiply the integers themselves where both factors of a product have been dequantized.

That is how a QDQ model spells a quantized layer. The scales then apply to the exact sums. The
bytes also stay bytes through the pools and the views between such layers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, name_of
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.inspection import constant_of
from opyard_service.ir.program import Fragment, Node
from opyard_service.ir.value import Value
from opyard_service.ops.convolution import windows_of
from opyard_service.ops.quantized_products import BYTES
from opyard_service.registry.selection import Selector

_MOST_TERMS = (2**31 - 1) // 255**2
"""Of a sum that cannot wrap around."""
_TRANSPOSES = ("permute_dims", "matrix_transpose")
_VIEWS = ("reshape", *_TRANSPOSES)


class _Quantized(NamedTuple):
    levels: Array
    scale: Array
    zero_point: Array | None

    @property
    def known(self) -> tuple[float, int] | None:
        return _known(self.scale, self.zero_point)

    def varies_only_along(self, *axes: int) -> bool:
        """The axes count from the end."""
        shapes = (each.shape for each in self[1:] if each is not None)
        return all(at in axes or n == 1 for x in shapes for at, n in enumerate(x, -len(x)))


def _known(scale: Array, zero_point: Array | None) -> tuple[float, int] | None:
    """As numbers, if they are constants and the scale is positive and far from overflow."""
    step, zero = constant_of(scale), 0 if zero_point is None else constant_of(zero_point)
    is_known = step is not None and zero is not None and 2.0**-100 < step < 2.0**100
    return (step, zero) if is_known else None


class QuantizedProducts:
    """A rule of `lower`, which alone sees a model's `dequantize` whole, just as it expands it."""

    def __init__(self, selector: Selector, builder: Builder) -> None:
        self._selector, self._builder = selector, builder
        self._makers: dict[Value, Node] = {}

    def note(self, node: Node, outputs: Sequence[Value]) -> None:
        """`outputs` stand for the node's from here on."""
        key = node.call.op.key
        if key == "dequantize" or (key in _VIEWS and node.inputs[0] in self._makers):
            self._makers[outputs[0]] = node

    def rule(self, node: Node) -> Fragment | None:
        """Only where a kernel takes the integers, and nobody has chosen another for the floats."""
        selector, builder = self._selector, self._builder
        count, code = _RULES.get(node.call.op.key, (0, None))
        if code is None or not all(value in self._makers for value in node.inputs[:count]):
            return None
        kernel = selector.choose(node.call).kernel
        if selector.pin or node.call.is_empty or (kernel and not kernel.is_built_in):
            return None

        def traced() -> Any:
            factors = [_quantized(value, self._makers, builder) for value in node.inputs[:count]]
            others = map(builder.as_arrays, node.inputs[count:])
            return code(*factors, *others, **node.call.attrs) if all(factors) else ()

        made = builder.fragment(Scope.of(node), builder.trace, traced, (), {})
        if made.mismatch(node):
            return None
        products = (x.call for x in made.nodes if x.call.op.key.startswith("quantized_"))
        return made.named_as(node) if all(selector.choose(x).claims for x in products) else None


def _quantized(value: Any, makers: Mapping[Value, Node], builder: Builder) -> _Quantized | None:
    """The bytes that a value was dequantized from, with any views since then applied to them."""
    if value.spec.dtype != FLOAT32:
        return None
    call = (node := makers[value]).call
    if call.op.key == "dequantize":
        is_plain = name_of(call[0].dtype) in BYTES and call.attrs["block_size"] is None
        is_plain &= not call.inputs[2] or call[2].dtype == call[0].dtype
        return _Quantized(*map(builder.as_arrays, node.inputs)) if is_plain else None
    if (source := _quantized(node.inputs[0], makers, builder)) is None:
        return None

    def viewed(x: Array) -> Any:
        whole = xp.reshape(x, (1,) * (source.levels.ndim - x.ndim) + x.shape)
        return getattr(xp, call.op.key)(whole, **call.attrs)

    if source.varies_only_along():
        return _Quantized(viewed(source.levels), *_reshaped(source[1:], ()))
    if call.op.key not in _TRANSPOSES:
        return None
    return _Quantized._make(x if x is None else viewed(x) for x in source)


def _reshaped(parameters: Sequence[Array | None], shape: tuple[int, ...]) -> list[Any]:
    return [x if x is None or x.shape == shape else xp.reshape(x, shape) for x in parameters]


def _rescaled(sums: Array, first: Array, second: Array) -> Any:
    """By the smaller scale and then the larger, which leaves float32's range only if the result
    does. The product of the two scales may leave it sooner."""
    is_smaller = abs(first) < abs(second)
    smaller, larger = xp.where(is_smaller, first, second), xp.where(is_smaller, second, first)
    return xp.astype(sums, FLOAT32) * smaller * larger


def _matmul(x1: _Quantized, x2: _Quantized) -> Any:
    if min(x1.levels.ndim, x2.levels.ndim) < 2 or x1.levels.shape[-1] > _MOST_TERMS:
        return ()
    if not (x1.varies_only_along(*range(-x1.levels.ndim, -1)) and x2.varies_only_along(-1)):
        return ()
    sums = xp.quantized_matmul(x1.levels, x2.levels, x1.zero_point, x2.zero_point)
    return _rescaled(sums, x1.scale, x2.scale)


def _conv(x: _Quantized, weight: _Quantized, bias: Array | None, **attrs: Any) -> Any:
    rank, terms = x.levels.ndim, math.prod(weight.levels.shape[1:])
    if not (x.varies_only_along() and weight.varies_only_along(-rank)) or terms > _MOST_TERMS:
        return ()
    x_scale, x_zero_point = _reshaped(x[1:], ())
    scale, zero_point = _reshaped(weight[1:], (-1,))
    sums = xp.quantized_conv(x.levels, weight.levels, x_zero_point, zero_point, **attrs)
    scale, bias = _reshaped([scale, bias], (-1, *[1] * (rank - 2)))
    y = _rescaled(sums, x_scale, scale)
    return y if bias is None else y + bias


def _max_pool(x: _Quantized, *, ceil_mode: bool, **attrs: Any) -> Any:
    """A positive scale keeps the order. A window that holds only padding would give -inf."""
    attrs["stride"] = attrs["stride"] or attrs["kernel_size"]
    windows = windows_of(x.levels.shape[2:], attrs["kernel_size"], attrs)
    if ceil_mode or any(w.dilation > 1 or max(w.before, w.after) >= w.size for w in windows):
        return ()
    if not (x.varies_only_along() and x.known):
        return ()
    return xp.dequantize(xp.max_pool(x.levels, **attrs), x.scale, x.zero_point)


def _quantize(x: _Quantized, scale: Array, zero_point: Array | None, **attrs: Any) -> Any:
    """With the same scale and zero point, it gives the same bytes back."""
    is_undone = x.known and x.known == _known(scale, zero_point) and attrs["block_size"] is None
    return x.levels if is_undone else ()


_RULES: dict[str, tuple[int, Callable[..., Any]]] = {
    "matmul": (2, _matmul),
    "conv": (2, _conv),
    "max_pool": (1, _max_pool),
    "quantize": (1, _quantize),
}
"""For an op: how many of its first inputs must be quantized, and array code that takes them so."""
