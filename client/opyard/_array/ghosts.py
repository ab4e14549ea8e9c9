"""Ghosts: arrays with no data, of which NumPy takes the same views, to say which ones it copies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.layouts import Layout, empty, layout_of, likely_shape, of_copy, untouched
from opyard._array.lenses import LENSES, Lens
from opyard._core.dtypes import NDArray
from opyard._core.lengths import hint, is_supposed, lengths_in
from opyard._core.spec import Shape


def ghost_array(shape: Shape, layout: Layout | None) -> NDArray:
    """Its pages are never touched. A symbolic length has its hint."""
    return empty(likely_shape(shape), layout, untouched)


class Ghost:
    """It follows a chain of views, from their base."""

    def __init__(self, shape: Shape, layout: Layout | None) -> None:
        self.array: NDArray | None = ghost_array(shape, layout)
        """None once NumPy would have made a copy."""
        self.guessed: list[Any] = []
        """Symbolic lengths whose hints decided that. Other values may decide otherwise."""
        self.is_open = is_supposed(shape)
        """Data decides some length, so the hints need not fit together."""
        self._lengths = list(lengths_in(shape))
        self._is_contiguous = layout is None

    def take(
        self, lens: Lens, args: Sequence[Any], kwargs: Mapping[str, Any], output: int | None
    ) -> None:
        """The next view."""
        if given := list(lengths_in([args, kwargs])):
            args, kwargs = hint(args), hint(kwargs)
        taken = lens.numpy_view(self.array, *args, **kwargs)
        self._become(taken if output is None else taken[output], lens, args, given)

    def take_open(
        self, lens: Lens, args: Sequence[Any], kwargs: Mapping[str, Any], shape: Shape
    ) -> None:
        """The next view, which has this shape, where data decides some length. Only the order of
        the axes is followed, and a reshape is taken to be a view."""
        assert self.array is not None
        if lens in (LENSES["permute_dims"], LENSES["matrix_transpose"]):
            taken = lens.numpy_view(self.array, *args, **kwargs)
        elif (
            lens is LENSES["slice"] and not shape and not any(x is ... for key in args for x in key)
        ):
            taken = None  # an element
        else:
            keeps_order = not lens.may_copy and len(shape) == self.array.ndim
            taken = ghost_array(shape, of_copy(layout_of(self.array)) if keeps_order else None)
        self.is_open = True
        self._become(taken, lens, args, list(lengths_in([shape, args])))

    def _become(self, taken: Any, lens: Lens, args: Sequence[Any], lengths: list[Any]) -> None:
        self.array = taken if isinstance(taken, np.ndarray) else None
        self._lengths += lengths
        if lens.may_copy and not self._is_contiguous:
            self.guessed = list(self._lengths)
        self._is_contiguous = self._is_contiguous and _stays_contiguous(lens, args)


def _stays_contiguous(lens: Lens, args: Sequence[Any]) -> bool:
    """Whether this view of a contiguous array is so too, whatever the lengths."""
    if lens is not LENSES["slice"] or not args:
        return lens.may_copy or lens in (LENSES["expand_dims"], LENSES["squeeze"])
    *rows, last = args[0] or [0]
    is_range = isinstance(last, slice) and last.step is None
    return all(isinstance(each, int) for each in rows) and (is_range or isinstance(last, int))
