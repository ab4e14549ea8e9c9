"""A plugin with one of each thing that a plugin may add. Install it beside the server."""

import numpy as np

from opyard_service.plugin import (
    FLOATS,
    OPTIMIZED,
    Array,
    Library,
    Number,
    Spec,
    broadcast_axes,
    common_float,
    sample,
    unary_samples,
    xp,
)

library = Library()


@library.op("signal.moving_sum", dtypes=("float32", "float64"), promote=common_float)
def moving_sum(x: Spec, window: int = 3) -> Spec:
    """The sum of each `window` neighbours along the last axis."""
    if not x.ndim or not 1 <= window <= x.shape[-1]:
        raise ValueError(f"A window of {window} does not fit in {x}.")
    return Spec((*x.shape[:-1], x.shape[-1] - window + 1), x.dtype)


@moving_sum.reference
def by_slices(xp, x, *, out, window):
    """`xp` is NumPy or CuPy, so this serves every device."""
    out[...] = xp.sum(xp.stack([x[..., at : at + out.shape[-1]] for at in range(window)]), axis=0)


@moving_sum.gradient
def moving_sum_gradient(g, out, x, *, window):
    """Each element gets the gradients of the windows that hold it."""
    padded = xp.pad(g, [0, 0] * (g.ndim - 1) + [window - 1] * 2)
    return xp["signal.moving_sum"](padded, window=window)


@moving_sum.samples
def moving_sum_samples(dtype):
    yield sample(Spec((4, 9), dtype), window=2)


@library.kernel(moving_sum, when="window >= 16", priority=OPTIMIZED)
def by_convolution(x, *, out, window):
    for row in np.ndindex(x.shape[:-1]):
        out[row] = np.convolve(x[row], np.ones(window), "valid")


@library.op(
    "signal.decibels",
    dtypes=FLOATS,
    promote=common_float,
    axis_rule=broadcast_axes,
    sample_rule=unary_samples,
)
def decibels(power: Spec) -> Spec:
    """10 log10(power)."""
    return power


@library.expander(decibels)
def decibels_from_log(power):
    return 10 * xp.log10(power)


@library.function("signal.decibels")
def relative_to(power: Array, reference: Number) -> Array:
    """An overload: `decibels(power, 1e-3)`."""
    return xp["signal.decibels"](power / reference)


library.adaptation("signal.moving_sum", target="signal.same", when="window == 1")


@library.op(
    "signal.same",
    reference_kernel=lambda xp, x, *, out, window: xp.copyto(out, x),
    gradient_rule=lambda g, out, x, *, window: g,
)
def same(x: Spec, window: int = 1) -> Spec:
    """What a window of one comes to."""
    return x


@library.imports("onnx.signal.Decibels", target="signal.decibels")
def decibels_in_a_model(power: Array, *, reference: float = 1.0) -> Array:
    """For nodes of the type Decibels, in the domain signal."""
    return xp["signal.decibels"](power, reference)
