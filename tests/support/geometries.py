"""Shapes and layouts on which the tuned products and convolutions are tested."""

import numpy as np
from hypothesis import strategies as st

# Each gives the shape to store, and the view of it that has the shape asked for.
MATRIX_LAYOUTS = {
    "plain": (lambda b, r, c: (*b, r, c), lambda x, shape: x),
    "transposed": (lambda b, r, c: (*b, c, r), lambda x, shape: x.mT),
    "stepped": (lambda b, r, c: (*b, 2 * r, 3 * c), lambda x, shape: x[..., 1::2, ::3]),
    "padded": (lambda b, r, c: (*b, r + 1, c + 2), lambda x, shape: x[..., 1:, 2:]),
    "reversed": (lambda b, r, c: (*b, r, c), lambda x, shape: x[::-1][..., ::-1]),
    "batch-last": (lambda b, r, c: (c, r, *b[::-1]), lambda x, shape: np.permute_dims(x)),
    "one-row": (lambda b, r, c: (c,), np.broadcast_to),
    "one-column": (lambda b, r, c: (*b, r, 1), np.broadcast_to),
}
BATCHES = [((), ()), ((3,), ()), ((), (3,)), ((2, 3), (2, 3)), ((2, 1), (3,)), ((2, 3), (2, 1))]
IMAGE_LAYOUTS = {
    "plain": (lambda shape: shape, lambda x, shape: x),
    "transposed": (lambda shape: shape[::-1], lambda x, shape: np.permute_dims(x)),
    "stepped": (lambda shape: (*shape[:-1], 2 * shape[-1]), lambda x, shape: x[..., 1::2]),
    "reversed": (lambda shape: shape, lambda x, shape: x[::-1][..., ::-1]),
    "broadcast": (lambda shape: shape[-1:], np.broadcast_to),
}


@st.composite
def convolutions(draw, most_channels=3):
    """The shapes of x, the weight and perhaps the bias, and the attributes."""
    rank = draw(st.integers(1, 3))

    def several(*choices, count=rank):
        return [draw(st.sampled_from(choices)) for _ in range(count)]

    groups, channels, rows = (draw(st.sampled_from([1, 1, 2, n])) for n in (19, most_channels, 7))
    sizes, dilation = several(1, 2, 3), several(1, 1, 2, 5)
    padding = several(0, 1, 2, 7 if rank < 3 else 1, count=2 * rank)
    lengths = [
        max((size - 1) * spacing + 1 - before - after, 1) + more
        for size, spacing, before, after, more in zip(
            sizes, dilation, padding, padding[rank:], several(0, 1, 6, 70 // rank**2), strict=False
        )
    ]
    shapes = [(draw(st.integers(1, 3)), groups * channels, *lengths)]
    shapes += [(groups * rows, channels, *sizes), (groups * rows,)][: draw(st.integers(1, 2))]
    stride = several(1, 1, 2, 3)
    return shapes, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
