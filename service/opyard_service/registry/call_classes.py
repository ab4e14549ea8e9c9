"""Classes of calls. A published kernel is checked, timed and chosen a class at a time."""

import hashlib
from typing import NamedTuple

from opyard._core.dtypes import name_of
from opyard._core.spec import Shape
from opyard._core.wire.literals import exact_repr
from opyard_service.registry.op import Call


class CallClass(NamedTuple):
    dtypes: tuple[str | None, ...]
    """Of the inputs. None is one that is absent."""
    attrs: str
    """A digest."""
    shapes: tuple[Shape, ...]
    """Of the inputs. All but the last length of each is rounded up to a power of two."""

    @property
    def band(self) -> "CallClass":
        """With the last lengths rounded too."""
        return self._replace(shapes=tuple(tuple(map(_rounded, each)) for each in self.shapes))


def class_of(call: Call) -> CallClass:
    """Its lengths must be plain ints."""
    shapes = (spec.shape if spec else () for spec in call.inputs)
    return CallClass(
        tuple(name_of(spec.dtype) if spec else None for spec in call.inputs),
        hashlib.blake2b(exact_repr(call.attrs).encode(), digest_size=8).hexdigest(),
        tuple((*map(_rounded, shape[:-1]), *shape[-1:]) for shape in shapes),
    )


def size_of(call: Call) -> int:
    """Of its largest tensor."""
    return max(spec.size for spec in (*call.given, *call.outputs))


def _rounded(length: int) -> int:
    return length and 1 << (length - 1).bit_length()
