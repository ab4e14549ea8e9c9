"""Matrix products and convolutions of 8-bit integers, with exact sums."""

import functools
from collections.abc import Iterator
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, INT64, DType, kind_of, name_of
from opyard._core.errors import InvalidValue
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule
from opyard_service.ops.common import BUILTINS, cast
from opyard_service.ops.convolution import conv
from opyard_service.ops.matmul import matmul, matmul_axes
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Dims

BYTES = ("int8", "uint8")


def _with_zero_points(call: Call) -> list[DType | None]:
    """Each zero point has the dtype of its operand."""
    operands, zero_points = call.given[:2], call.inputs[2:]
    if any(name_of(each.dtype) not in BYTES or each.weak for each in operands):
        raise call.unsupported("Each operand is int8 or uint8.")
    for operand, zero_point in zip(operands, zero_points, strict=True):
        is_number = zero_point and zero_point.weak and kind_of(zero_point.dtype) in "iu"
        if zero_point and not is_number and zero_point.dtype != operand.dtype:
            raise call.unsupported("A zero point has the dtype of its operand.")
    return [operands[at % 2].dtype if spec else None for at, spec in enumerate(call.inputs)]


of_bytes = functools.partial(
    BUILTINS.op, dtypes=BYTES, promote=_with_zero_points, non_contiguous=True
)


def _centred(levels: Array, zero_point: Any) -> Any:
    """In float64, which holds every sum exactly, and has tuned products on every device."""
    wide = cast(levels, FLOAT64)
    return wide if zero_point is None else wide - zero_point


def _wrapped(sums: Array) -> Any:
    """Only a cast between integers wraps around, as a sum in 32 bits does."""
    return xp.astype(cast(sums, INT64), "int32")


def _has_plain_zero_points(call: Call) -> bool:
    """One for all of x1, and one for all of x2 or for each of its columns."""
    of_x1, of_x2 = call.inputs[2:]
    return (not of_x1 or of_x1.size == 1) and (not of_x2 or all(n == 1 for n in of_x2.shape[:-1]))


def _check_zero_point(name: str, zero_point: Spec | None, x: Spec, summed: int) -> None:
    shape = [1 if at == summed else n for at, n in enumerate(x.shape)]
    pairs = zip(reversed(zero_point.shape if zero_point else ()), reversed(shape), strict=False)
    if (zero_point and zero_point.ndim > x.ndim) or any(n not in (1, ours) for n, ours in pairs):
        raise InvalidValue(f"{name} must broadcast to {tuple(shape)}, and {zero_point} does not.")


@of_bytes(dimensions={**matmul.dimensions, "has_plain_zero_points": _has_plain_zero_points})
def quantized_matmul(
    x1: Spec, x2: Spec, x1_zero_point: Spec | None = None, x2_zero_point: Spec | None = None
) -> Spec:
    """(x1 - x1_zero_point) @ (x2 - x2_zero_point) of 8-bit integers, summed exactly in int32.

    Nothing saturates, and a sum that int32 cannot hold wraps around. A zero point broadcasts to its
    operand, and is the same all along the summed axis.
    """
    shape = matmul.infer(x1, x2).shape
    _check_zero_point("x1_zero_point", x1_zero_point, x1, x1.ndim - 1)
    _check_zero_point("x2_zero_point", x2_zero_point, x2, max(x2.ndim - 2, 0))
    return Spec(shape, "int32")


@BUILTINS.expander(quantized_matmul)
def quantized_matmul_in_doubles(
    x1: Array, x2: Array, x1_zero_point: Array | None, x2_zero_point: Array | None
) -> Any:
    return _wrapped(_centred(x1, x1_zero_point) @ _centred(x2, x2_zero_point))


@quantized_matmul.axes
def quantized_matmul_axes(call: Call) -> AxisRule:
    """A zero point's axes go where those of its operand do. The summed axis stays whole, since
    partial sums do not pass through the expansion's casts."""
    of_floats = matmul_axes(Call(matmul, call.inputs[:2], {}, outputs=call.outputs)).inputs
    operands = [tuple(at if type(at) is int else MIXED for at in each) for each in of_floats]

    def following(zero_point: Spec | None, own: tuple[AxisMapping, ...]) -> tuple[AxisMapping, ...]:
        shape = zero_point.shape if zero_point else ()
        pairs = zip(shape, own[len(own) - len(shape) :], strict=True)
        return tuple(MIXED if length == 1 else mapping for length, mapping in pairs)

    return AxisRule((*operands, *map(following, call.inputs[2:], operands)))


@quantized_matmul.samples
def quantized_matmul_samples(dtype: DType) -> Iterator[Sample]:
    def of(*shapes: Shape) -> Sample:
        return sample(*(Spec(shape, dtype) for shape in shapes))

    yield of((13, 21), (21, 35), (), (35,))
    yield sample(Spec((3, 4, 12), dtype), Spec((12, 70), "int8"), 3)
    yield of((2, 1, 7, 5), (3, 5, 18))
    yield of((2, 4, 9), (2, 9, 6), (4, 1), (2, 1, 6))
    yield of((9,), (9,), (), ())
    yield of((4, 0), (0, 6), (), ())
    yield of((0, 4), (4, 6))


def _conv_axes(call: Call) -> AxisRule:
    x, weight, of_x, of_weight = call.inputs
    assert conv.axis_rule is not None
    per_filter = of_weight if of_weight and of_weight.size > 1 else None
    like = Call(conv, [x, weight, per_filter], call.attrs, outputs=call.outputs)
    x_axes, weight_axes, filter_axes = conv.axis_rule(like).inputs
    whole = [(MIXED,) * (each.ndim if each else 0) for each in (of_x, of_weight)]
    return AxisRule((x_axes, weight_axes, whole[0], filter_axes or whole[1]))


@of_bytes(dimensions=conv.dimensions, axis_rule=_conv_axes)
def quantized_conv(
    x: Spec,
    weight: Spec,
    x_zero_point: Spec | None = None,
    weight_zero_point: Spec | None = None,
    stride: Dims = (1,),
    padding: Dims = (0,),
    dilation: Dims = (1,),
    groups: int = 1,
) -> Spec:
    """`conv` of x - x_zero_point and weight - weight_zero_point, summed exactly in int32.

    Both have 8 bits. x has one zero point, and weight has one, or one for each output channel.
    Nothing saturates, and a sum that int32 cannot hold wraps around.
    """
    shape = conv.infer(x, weight, None, stride, padding, dilation, groups).shape
    if x_zero_point and x_zero_point.shape not in ((), (1,)):
        raise InvalidValue(f"x_zero_point is one number, not {x_zero_point}.")
    if weight_zero_point and weight_zero_point.shape not in ((), (1,), weight.shape[:1]):
        raise InvalidValue(
            f"weight_zero_point is one number, or one for each of {weight.shape[0]} output "
            f"channels, not {weight_zero_point}."
        )
    return Spec(shape, "int32")


@BUILTINS.expander(quantized_conv)
def quantized_conv_in_doubles(
    x: Array,
    weight: Array,
    x_zero_point: Array | None,
    weight_zero_point: Array | None,
    **attrs: Any,
) -> Any:
    if weight_zero_point is not None:
        shape = (weight_zero_point.size, *[1] * (weight.ndim - 1))
        weight_zero_point = xp.reshape(weight_zero_point, shape)
    centred = _centred(x, x_zero_point), _centred(weight, weight_zero_point)
    return _wrapped(xp.conv(*centred, **attrs))


@quantized_conv.samples
def quantized_conv_samples(dtype: DType) -> Iterator[Sample]:
    def of(*shapes: Shape, **attrs: Any) -> Sample:
        return sample(*(Spec(shape, dtype) for shape in shapes), **attrs)

    yield of((2, 3, 9, 11), (7, 3, 3, 3), (), (7,), padding=1)
    yield of((3, 10, 7, 9), (6, 5, 2, 3), (), (), stride=(1, 2), padding=(1, 0, 0, 2), groups=2)
    yield sample(Spec((2, 5, 6, 7), dtype), Spec((5, 1, 3, 3), "int8"), 3, padding=1, groups=5)
    yield of((2, 9, 41), (4, 9, 5), stride=3, dilation=2)
    yield of((0, 3, 4), (2, 3, 2))
    yield of((2, 0, 4), (3, 0, 2), (), (3,))
