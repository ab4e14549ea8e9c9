"""The layout of a result, found by making the same call in NumPy on arrays of a few elements."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opyard._array.backends import Stored
from opyard._array.layouts import Layout, PendingLayout, empty, layout_of, of_copy
from opyard._array.lenses import ONE_WAY
from opyard._array.symbol import Symbol, ghost_of, spec_of
from opyard._dtypes import PYTHON_NUMBERS, DType, NDArray, widened
from opyard._errors import NUMPY_ERRORS
from opyard._spec import Shape, lengths_of

Function = Callable[..., Any]

_LONGEST = 3  # a difference of neighbours must leave an axis that has a stride
_ARRAYS = (Symbol, np.ndarray)


def _index(x: NDArray, *items: Any) -> Any:
    return x[items]


def _like(a: Any, *_: Any, order: Any = "K", shape: Any = None, **__: Any) -> Any:
    lengths = None if shape is None else np.minimum(shape, _LONGEST)
    return np.empty_like(a, order=order, shape=lengths)


def _reduce(a: Any, axis: Any = None, *_: Any, keepdims: bool = False, **__: Any) -> Any:
    return np.sum(a, axis, keepdims=keepdims)


_IN_C_ORDER = frozenset({np.repeat, np.take, np.searchsorted, np.isin})
"""Whatever they are given, the arrays that they make are."""
_REORDERING = frozenset(
    {_index, np.einsum, np.argwhere, np.diagonal, np.linalg.diagonal, np.take_along_axis}
)
"""Their results may be out of C order even if all their arguments are in it."""
_SUBSTITUTES: dict[Function, Function] = {
    **dict.fromkeys((np.zeros_like, np.ones_like, np.empty_like, np.full_like), _like),
    np.reshape: lambda a, shape, order="C", **_: np.empty((2,) * np.size(shape), order=order),
    **dict.fromkeys((np.var, np.std, np.average), _reduce),
    np.pad: lambda array, *_, **__: np.pad(array, 1),
    np.partition: lambda a, kth, axis=-1: np.partition(a, 0, axis),
    np.argpartition: lambda a, kth, axis=-1: np.argpartition(a, 0, axis),
}
"""For the functions whose other arguments would not suit a short array."""


def with_layout(
    result: Any, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Give the new arrays in `result` the layouts of those that NumPy's `function` gives."""
    operands = _arrays_in(args) + _arrays_in(kwargs.values()) if kwargs else _arrays_in(args)
    is_open = function in _REORDERING or "order" in kwargs or any(map(_is_reordered, operands))
    for output, each in enumerate(result if isinstance(result, tuple | list) else (result,)):
        if not isinstance(each, Symbol) or not (is_open or each._layout is not None):
            continue
        if each._view is None or each._view.lens is not ONE_WAY:
            if any(isinstance(x, Symbol) and x._family is each._family for x in operands):
                continue  # an argument, or a view of one
            each._view = None  # of a temporary
        each._layout = None
        if is_open and function not in _IN_C_ORDER:
            each._layout = _Inference(each, output, function, args, kwargs)
            if isinstance(each._value, Stored):  # or it would keep its arguments on the server
                each._layout.resolve()
    return result


def with_index_layout(result: Symbol, x: Symbol, items: Sequence[Any]) -> Any:
    """For `x[items]`, where there are arrays among the items."""
    fitting = (0 if type(item) is int else item for item in items)
    whole = [slice(None) if isinstance(item, slice) else item for item in fitting]
    return with_layout(result, _index, (x, *whole), {})


def _arrays_in(values: Any) -> list[Any]:
    """A list is one of arrays only if an end of it is one, since one of numbers may be long."""
    found = []
    for value in values:
        if isinstance(value, _ARRAYS):
            found.append(value)
        elif _holds_arrays(value):
            found += [each for each in value if isinstance(each, _ARRAYS)]
    return found


def _holds_arrays(value: Any) -> bool:
    if type(value) not in (list, tuple) or not value:
        return False
    return isinstance(value[0], _ARRAYS) or isinstance(value[-1], _ARRAYS)


def _is_reordered(array: Any) -> bool:
    return array._layout is not None if isinstance(array, Symbol) else not array.flags.c_contiguous


class _Inference(PendingLayout):
    def __init__(
        self,
        result: Symbol,
        output: int,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._result, self._output = result, output
        self._function = _SUBSTITUTES.get(function, function)
        self._args, self._kwargs = args, kwargs
        self._operands = _arrays_in([*args, *kwargs.values()])

    def resolve(self) -> None:
        """Those that it depends on go first. A long function would be too deep for recursion."""
        stack = [self]
        while stack:
            if (earlier := next(stack[-1]._unresolved(), None)) is not None:
                stack.append(earlier)
            else:
                last = stack.pop()
                last._result._layout = last._layout()

    def _unresolved(self) -> Iterator["_Inference"]:
        for each in self._operands:
            while isinstance(each, Symbol):
                if isinstance(each._layout, _Inference):
                    yield each._layout
                each = each._view and each._view.base

    def _layout(self) -> Layout | None:
        ndim = spec_of(self._result).ndim
        if ndim < (3 if self._function is np.matmul else 2):  # each matrix product is in C order
            return None
        args = tuple(map(_shortened, self._args))
        kwargs = {name: _shortened(each) for name, each in self._kwargs.items()}
        is_hashable = not kwargs and all(type(each) in _HASHABLE for each in args)
        ask = _ask_numpy_once if is_hashable else _ask_numpy
        return ask(self._function, args, self._output, ndim, **kwargs)


@dataclass(frozen=True)
class _Short:
    """An argument, cut to a few elements along each axis."""

    shape: Shape
    layout: Layout | None
    dtype: DType
    has_gaps: bool = False
    """An array in Fortran order that is not contiguous counts as C to `order="A"` and `np.pad`."""

    def array(self, *, is_matrix: bool) -> NDArray:
        """Its integers are valid indices, and a matrix is regular."""
        array = empty(
            tuple(n + self.has_gaps for n in self.shape), self.layout, widened(self.dtype)
        )
        if self.has_gaps:
            array = array[tuple(map(slice, self.shape))]
        memory = array if array.base is None else array.base
        memory[...] = self.dtype.kind not in "iu"
        if is_matrix and array.ndim > 1 and array.flags.writeable:
            array[...] = np.eye(*array.shape[-2:])
        return array


_HASHABLE = (_Short, *PYTHON_NUMBERS)


def _shortened(value: Any) -> Any:
    if _holds_arrays(value):
        return list(map(_shortened, value))
    if not isinstance(value, _ARRAYS):
        return value
    if isinstance(value, np.ndarray):
        ghost, dtype = value, value.dtype
    elif value._layout is None:
        return _Short(_cut(lengths_of(spec := spec_of(value))), None, spec.dtype)
    else:
        ghost, dtype = ghost_of(value), spec_of(value).dtype
    return _Short(_cut(ghost.shape), layout_of(ghost), dtype, not ghost.flags.forc)


def _cut(lengths: Sequence[int | None]) -> Shape:
    return tuple([_LONGEST if n is None or n > _LONGEST else n for n in lengths])


def _ask_numpy(
    function: Function, args: tuple[Any, ...], output: int, ndim: int, /, **kwargs: Any
) -> Layout | None:
    is_matrix = getattr(function, "__module__", None) == "numpy.linalg"

    def made(value: Any) -> Any:
        if type(value) is list:
            return list(map(made, value))
        return value.array(is_matrix=is_matrix) if isinstance(value, _Short) else value

    arrays = list(map(made, args))
    with contextlib.suppress(*NUMPY_ERRORS), np.errstate(all="ignore"):
        found = function(*arrays, **{name: made(each) for name, each in kwargs.items()})
        found = found[output] if isinstance(found, tuple | list) else found
        if np.ndim(found) == ndim:
            return layout_of(found)
    # Some argument holds a length, as a list of numbers does. Most results follow their input.
    alike = (each for each in _arrays_in(arrays) if each.ndim == ndim)
    return next((of_copy(layout_of(each)) for each in alike), None)


_ask_numpy_once = functools.lru_cache(maxsize=1024)(_ask_numpy)
