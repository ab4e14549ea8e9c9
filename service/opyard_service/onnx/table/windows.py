"""The attributes that place sliding windows, which convolutions and pools share."""

from opyard._core.spec import Shape
from opyard_service.ops.windows import Window, per_axis
from opyard_service.registry.signatures import Ints

AUTO_PADS = "auto_pad in ('', 'NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER')"


def padding_for(
    lengths: Shape, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> Ints:
    """All the befores and then all the afters, as our ops take them."""
    if not auto_pad.startswith("SAME"):
        return (0,) if auto_pad == "VALID" else pads
    given = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    columns = [per_axis(name, values, len(lengths)) for name, values in given.items()]
    windows = map(Window, lengths, *columns)
    totals = [max((w.length - 1) // w.stride * w.stride + w.span - w.length, 0) for w in windows]
    befores = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
    return (*befores, *(total - before for total, before in zip(totals, befores, strict=True)))
