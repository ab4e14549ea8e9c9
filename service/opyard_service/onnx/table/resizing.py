"""Resize, and Upsample, which it replaced."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.lengths import is_symbolic
from opyard._core.spec import Shape
from opyard_service.onnx.table.common import adapts, on_axis, require_lengths
from opyard_service.ops.common import cast, positions
from opyard_service.ops.resizing import LINEAR, PLACES, cubic, interpolated, nearest, resizing_order
from opyard_service.registry.signatures import Floats, Ints

_MAX_DENOMINATOR = 1000
_TIE = 1e-6
"""As in ONNX Runtime, a place that is this near to a half counts as one."""
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - (0.5 + _TIE)),
    "round_prefer_ceil": lambda places: np.floor(places + (0.5 + _TIE)),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"
_CONVENTIONS = (
    *PLACES,
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    _CROP,
)


class _Scale(NamedTuple):
    """A fraction whose terms may be symbolic lengths."""

    numerator: int
    denominator: int

    def compared(self, other: "_Scale") -> int:
        return self.numerator * other.denominator - other.numerator * self.denominator


class _Axis(NamedTuple):
    """How one axis is resized. `new` is `old * scale`, made whole."""

    old: int
    new: int
    scale: _Scale
    region: tuple[float, float] = (0, 1)

    def places(self, convention: str) -> Any:
        """Where the new elements lie in the old axis."""
        at = xp.arange(self.new) if is_symbolic(self) else positions(self.new)
        start, end = self.region
        ratio = [n if is_symbolic(n) else float(n) for n in reversed(self.scale)]
        match convention:
            case "tf_crop_and_resize":
                steps = at / (self.new - 1) if self.new > 1 else at + 0.5
                return (start + steps * (end - start)) * (self.old - 1)
            case "half_pixel_symmetric":
                return ((2.0 * at - (self.new - 1)) * ratio[0] / ratio[1] + (self.old - 1)) / 2
            case "pytorch_half_pixel":
                return self.places("half_pixel") * (self.new > 1)
            case "tf_half_pixel_for_nn":
                return self.places("half_pixel") + 0.5
            case "align_corners":
                return PLACES[convention](at, self.old, self.new)
        return PLACES[convention](at, *ratio)

    def float32_places(self, convention: str) -> Any:
        """The same, rounded at each step as ONNX Runtime does. Next to a tie, that decides which
        element is the nearest."""
        at = (xp.arange(self.new) if is_symbolic(self) else positions(self.new)).astype(FLOAT32)
        old, new, top, bottom, start, end = map(
            _float32, (self.old, self.new, *self.scale, *self.region)
        )
        scale = top / bottom
        match convention:
            case "tf_crop_and_resize" if self.new > 1:
                return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            case "tf_crop_and_resize":
                return at + (start + end) * 0.5 * (old - 1)
            case "half_pixel_symmetric":
                offset = old / 2 * (1 - new / (scale * old))
                return (offset + (at.astype(FLOAT64) + 0.5) / scale - 0.5).astype(FLOAT32)
            case "align_corners" | "pytorch_half_pixel" if self.new == 1:
                return at
            case "align_corners":
                return at * (old - 1) / (new - 1)
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
        return (at + 0.5) / scale - 0.5


def _float32(number: float) -> Any:
    return xp.astype(number, FLOAT32) if is_symbolic(number) else np.float32(number)


def _meant(scale: float) -> _Scale:
    """The float32 0.7 is a little less than 7/10, and yet ten elements are to become seven."""
    if not 0 < scale < math.inf:
        raise InvalidValue(f"A scale is a positive number, not {scale}.")
    simple = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    return _Scale(*(simple if np.float32(float(simple)) == scale else scale).as_integer_ratio())


def _scaled(old: int, scale: _Scale) -> int:
    """The whole part of float32's product. A fraction keeps a length symbolic, and gives the same
    if float32 is so near it that a whole product is rounded back."""
    top, bottom = scale
    given = np.float32(top / bottom)
    error = Fraction(float(given)) / Fraction(top, bottom) - 1
    if bottom <= _MAX_DENOMINATOR and (not error or (error > -(2**-25) and old * top < 2**22)):
        return old * top // bottom
    return int(given * np.float32(int(old)))


def _by_scales(lengths: Shape, scales: Floats) -> list[_Axis]:
    require_lengths(len(lengths), scales=scales)
    pairs = zip(lengths, map(_meant, scales), strict=True)
    return [_Axis(old, _scaled(old, scale), scale) for old, scale in pairs]


def _by_sizes(lengths: Shape, sizes: Ints, policy: str) -> list[_Axis]:
    require_lengths(len(lengths), sizes=sizes)
    pairs = list(zip(lengths, sizes, strict=True))
    if any(new < 0 or (new and not old) for old, new in pairs):
        raise InvalidValue(f"The lengths {lengths} cannot be resized to {sizes}.")
    scales = [_Scale(new, old or 1) for old, new in pairs]
    if policy == "stretch":
        return list(map(_Axis, lengths, sizes, scales))
    choose = min if policy == "not_larger" else max
    top, bottom = scale = choose(scales, key=functools.cmp_to_key(_Scale.compared))
    return [_Axis(old, (2 * old * top + bottom) // (2 * bottom), scale) for old in lengths]


def _cropped(changes: Sequence[_Axis], roi: Floats) -> list[_Axis]:
    require_lengths(2 * len(changes), roi=roi)
    regions = zip(roi, roi[len(changes) :], strict=False)
    return [each._replace(region=region) for each, region in zip(changes, regions, strict=True)]


@adapts(
    "Resize",
    when=f"mode in ('nearest', 'linear', 'cubic') and nearest_mode in {tuple(_ROUNDINGS)} "
    f"and coordinate_transformation_mode in {_CONVENTIONS} "
    "and keep_aspect_ratio_policy in ('stretch', 'not_larger', 'not_smaller')",
)
def resize(
    x: Array,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Ints = (),
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    opset: int,
) -> Any:
    """Opset 10 has the scales in place of `roi`. It rounds up in an axis that shrinks."""
    convention = coordinate_transformation_mode
    if opset < 11:
        scales, convention = roi, "asymmetric"
    if bool(scales) == bool(sizes):
        raise InvalidValue("It needs either scales or sizes.")
    axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    lengths, policy = tuple(x.shape[axis] for axis in axes), keep_aspect_ratio_policy
    listed = _by_scales(lengths, scales) if scales else _by_sizes(lengths, sizes, policy)
    listed = _cropped(listed, roi) if convention == _CROP and roi else listed
    changes = {
        axis: change
        for axis, change in zip(axes, listed, strict=True)
        if change.scale.numerator != change.scale.denominator or change.region != (0, 1)
    }
    shape = tuple(changes[axis].new if axis in changes else n for axis, n in enumerate(x.shape))
    if not math.prod(shape):
        return xp.zeros(shape, x.dtype)

    wide = widened(x.dtype) if kind_of(x.dtype) == "f" else FLOAT64
    y, outsides = x, []
    for axis in resizing_order(changes, x.shape, shape):
        change = changes[axis]
        top, bottom = change.scale
        if mode == "nearest":
            places = change.float32_places(convention).astype(FLOAT64)
            rounding = nearest_mode if opset >= 11 else "ceil" if top < bottom else "floor"
            y = nearest(y, axis, _ROUNDINGS[rounding](places))
        else:
            places = change.places(convention)
            by = LINEAR if mode == "linear" else cubic(cubic_coeff_a)
            stretch = bottom / top if antialias and top < bottom else 1
            y = interpolated(
                cast(y, wide), axis, places, by, stretch=stretch, repeats_edges=not exclude_outside
            )
        if convention == _CROP:
            outsides.append(on_axis((places < 0) | (places > change.old - 1), axis, x.ndim))
    for is_outside in outsides:
        y = xp.where(is_outside, xp.astype(extrapolation_value, y.dtype), y)
    if y.dtype != x.dtype and kind_of(x.dtype) in "iu":
        y = xp.clip(xp.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return cast(y, x.dtype)


@adapts("Upsample", when="mode in ('nearest', 'linear')")
def upsample(x: Array, scales: Floats, *, mode: str = "nearest") -> Any:
    return resize(x, scales, mode=mode, opset=10)
