"""For each op whose result is a view: NumPy's own view, and how a write goes back through it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue


class Lens(NamedTuple):
    numpy_view: Callable[..., Any]
    """Takes the op's arguments. Gives something other than an array where NumPy copies."""
    put: Callable[..., Any]
    """`put(xp, base, new, output, *attributes)` is the base after `new` is written to its view."""
    reorders: bool = False
    """Whether a view of an array in C order may be in another."""
    may_copy: bool = False
    """Whether the lengths and the strides decide if it is a view at all."""

    @property
    def keeps_order(self) -> bool:
        """Whether the view has all of its base's elements, in the same order."""
        return self.put is _put_reshaped


def _reshaped(x: NDArray, shape: Any) -> NDArray | None:
    try:
        return np.reshape(x, shape, copy=False)
    except ValueError:
        return None


def _put_slice(xp: Any, base: Any, new: Any, _: None, key: Any) -> Any:
    return xp.update_slice(base, new, key)


def _put_permuted(xp: Any, base: Any, new: Any, _: None, axes: Any = None) -> Any:
    inverse = None if axes is None else np.argsort(np.mod(axes, max(base.ndim, 1)))
    return xp.permute_dims(new, inverse)


def _put_reshaped(xp: Any, base: Any, new: Any, *_: Any, **__: Any) -> Any:
    return xp.reshape(new, base.shape)


def _put_part(xp: Any, base: Any, new: Any, output: int, sections: Any, axis: int = 0) -> Any:
    if isinstance(sections, tuple | list) or np.ndim(sections):
        part = slice(*[None, *sections, None][output : output + 2])
    else:
        length = base.shape[axis] // sections
        part = slice(output * length, (output + 1) * length)
    return xp.update_slice(base, new, (*[slice(None)] * (axis % base.ndim), part))


def _refuse(*_: Any, **__: Any) -> Any:
    raise InvalidValue("The result of broadcast_to is read-only, as in NumPy. Copy it first.")


def _has_no_way_back(*_: Any, **__: Any) -> Any:
    raise InvalidValue("A write to this view would not reach its opyard.Array. Copy it first.")


ONE_WAY = Lens(lambda x, *_: x, _has_no_way_back)
"""Of a view that sees its base's writes, but takes none."""

LENSES = {
    "real": ONE_WAY,
    "imag": ONE_WAY,
    "slice": Lens(lambda x, key: x[tuple(key)], _put_slice),
    "permute_dims": Lens(np.transpose, _put_permuted, reorders=True),
    "matrix_transpose": Lens(
        np.matrix_transpose, lambda xp, _, new, __: xp.matrix_transpose(new), reorders=True
    ),
    "reshape": Lens(_reshaped, _put_reshaped, may_copy=True),
    "expand_dims": Lens(lambda x, axis=0: np.expand_dims(x, axis), _put_reshaped),
    "squeeze": Lens(np.squeeze, _put_reshaped),
    "split": Lens(lambda x, sections, axis=0: np.split(x, sections, axis), _put_part),
    "broadcast_to": Lens(np.broadcast_to, _refuse, reorders=True),
}

RAVEL = Lens(lambda x, _: x.ravel() if x.flags.c_contiguous else None, _put_reshaped, may_copy=True)
"""Unlike `reshape`, `ravel` copies whatever is not contiguous."""
