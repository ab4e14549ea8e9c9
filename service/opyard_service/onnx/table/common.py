"""The library of adaptations, and what several of its families share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.schema import EXPANSION
from opyard._core.spec import Spec
from opyard_service.registry.declarations import Library

F = TypeVar("F", bound=Callable[..., Any])
Header: TypeAlias = Annotated[Array, "Header"]
"""An input of which only the shape and the dtype are read."""
Sizing: TypeAlias = Annotated[Array, "Sizing"]
"""An input from which the code itself computes a shape."""

IMPORTS = Library()


def adapts(op_type: str, *, to: str = EXPANSION, when: str = "True") -> Callable[[F], F]:
    """Decorates the array code for an op type. `to` is the op that does its work, if one does.

    Positional parameters are the node's inputs, in order, and keyword-only ones its attributes.
    An input that is annotated as a number or a list decides a shape: if it depends on data it is
    measured, and its integers are symbolic lengths. Where an older opset has that as an attribute,
    the parameter takes the attribute's name. `opset` is the version of the op type, and `outputs`
    is how many the node has, beyond which any that the code returns are dropped. A model with
    attributes that fail `when` is refused as it loads.
    """
    return IMPORTS.imports(f"onnx.{op_type}", target=to, when=when)


def along(x: Array, axis: int, item: Any) -> Array:
    """`x[:, :, item]`, with `item` at `axis`."""
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), item)]


def distinct_axes(axes: Iterable[int], ndim: int) -> tuple[int, ...]:
    """ONNX Runtime lets a reduction or a squeeze name an axis twice."""
    return tuple(dict.fromkeys(normalize_axis_index(axis, ndim) for axis in axes))


def moved(x: Any, source: int, destination: int) -> Any:
    """As `np.moveaxis` gives it."""
    order = list(range(x.ndim))
    order.insert(normalize_axis_index(destination, x.ndim), order.pop(source))
    return x if order == sorted(order) else x.transpose(order)


def on_axis(vector: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along one of `ndim` axes."""
    return vector.reshape([-1] + [1] * (ndim - 1 - normalize_axis_index(axis, ndim)))


def one_integer(x: Array) -> Any:
    """With no axes."""
    if x.size != 1 or kind_of(x.dtype) != "i":
        raise InvalidType(f"It needs one integer, not {Spec.of(x)}.")
    return x.reshape(()) if x.ndim else x


def require_lengths(count: int, **lists: Sequence[Any]) -> None:
    for name, values in lists.items():
        if len(values) != count:
            raise InvalidValue(f"{name} has {len(values)} entries, where {count} are needed.")
