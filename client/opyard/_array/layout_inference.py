"""The layout of a result, found by making the same call in NumPy on arrays of a few elements."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._array.layouts import Layout, PendingLayout, empty, layout_of, likely_shape, of_copy
from opyard._array.lenses import ONE_WAY
from opyard._array.symbol import Stored, Symbol, ghost_of, spec_of
from opyard._core.dtypes import PYTHON_NUMBERS, DType, NDArray, widened
from opyard._core.errors import NUMPY_ERRORS
from opyard._core.lengths import Real, mapped
from opyard._core.spec import Shape

Function = Callable[..., Any]

_LONGEST = 3  # a difference of neighbours must leave an axis that has a stride
_MOST_AXES = 10  # with more, even a short array has too many elements
_ARRAYS = (Symbol, np.ndarray)
_LISTS = (list, tuple)


def _index(x: NDArray, *items: Any) -> Any:
    return x[items]


def _like(a: Any, *_: Any, order: Any = "K", shape: Any = None, **__: Any) -> Any:
    lengths = None if shape is None else np.minimum(shape, _LONGEST)
    return np.empty_like(a, order=order, shape=lengths)


def _reduce(
    a: Any, axis: Any = None, *_: Any, keepdims: bool = False, where: Any = True, **__: Any
) -> Any:
    return np.sum(a, axis, keepdims=keepdims, where=where)


def _first(index: Any) -> Any:
    """The first element, as the same kind of index."""
    return slice(1) if isinstance(index, slice) else 0 if np.size(index) == 1 else [0, 0]


_IN_C_ORDER = frozenset(
    {np.repeat, np.take, np.compress, np.searchsorted, np.digitize, np.isin, np.interp, np.resize}
    | {np.histogram, np.histogram2d, np.histogramdd, np.cov, np.corrcoef, np.polyfit}
)
"""Whatever they are given, the arrays that they make are."""
_REORDERING = frozenset(
    {_index, np.einsum, np.argwhere, np.diagonal, np.linalg.diagonal, np.take_along_axis}
    | {np.delete, np.cross}
    | {np.quantile, np.percentile, np.nanquantile, np.nanpercentile}
)
"""Their results may be out of C order even if all their arguments are in it."""
_AS_SPELLED = frozenset(
    {np.apply_along_axis, np.apply_over_axes, np.unique, np.linspace, np.geomspace, np.logspace}
    | {np.block, np.unravel_index, np.ravel_multi_index, np.lib.stride_tricks.sliding_window_view}
)
"""Our code for them moves the axes that NumPy's does, and so has given their layouts already."""
_SUBSTITUTES: dict[Function, Function] = {
    **dict.fromkeys((np.zeros_like, np.ones_like, np.empty_like, np.full_like), _like),
    np.reshape: lambda a, shape, order="C", **_: np.empty((2,) * np.size(shape), order=order),
    **dict.fromkeys((np.var, np.std, np.nanvar, np.nanstd, np.average), _reduce),
    np.pad: lambda array, *_, **__: np.pad(array, 1),
    np.piecewise: lambda x, *_, **__: np.empty_like(x),
    np.delete: lambda arr, obj, axis=None: np.delete(arr, _first(obj), axis),
    np.insert: lambda arr, obj, values, axis=None: np.insert(arr, 0, 0, axis),
    np.partition: lambda a, kth, axis=-1, *_, **__: np.partition(a, 0, axis),
    np.argpartition: lambda a, kth, axis=-1, *_, **__: np.argpartition(a, 0, axis),
}
"""For the functions whose other arguments would not suit a short array."""


def with_layout(
    result: Any, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Give the new arrays in `result` the layouts of those that NumPy's `function` gives."""
    is_open = function in _REORDERING or _any_reordered(args)
    if kwargs and not is_open:
        is_open = "order" in kwargs or "axes" in kwargs or _any_reordered(kwargs.values())
    if not is_open and isinstance(result, Symbol) and not (result._layout or result._view):
        return result
    if function in _AS_SPELLED:
        return result
    for output, each in enumerate(result if isinstance(result, _LISTS) else (result,)):
        if not isinstance(each, Symbol) or not (is_open or each._layout is not None or each._view):
            continue
        if each._view is None or each._view.lens is not ONE_WAY:
            if _is_related(each, (*args, *kwargs.values())):
                continue
            each._view = None  # of a temporary
        each._layout = None
        if is_open and function not in _IN_C_ORDER:
            # A resident result cannot wait, since it would keep its arguments on the server.
            infer = _inferred if isinstance(each._value, Stored) else _Inference
            each._layout = infer(each, output, function, args, kwargs)
    return result


def with_index_layout(result: Symbol, x: Symbol, items: Sequence[Any]) -> Any:
    """For `x[items]`, where there are arrays among the items."""
    fitting = (0 if isinstance(item, int) else item for item in items)
    whole = [slice(None) if isinstance(item, slice) else item for item in fitting]
    return with_layout(result, _index, (x, *whole), {})


def _arrays_in(values: Iterable[Any]) -> list[Any]:
    """A list is one of arrays only if an end of it is one, since one of numbers may be long."""
    found = []
    for value in values:
        if isinstance(value, _ARRAYS):
            found.append(value)
        elif _holds_arrays(value):
            found += [each for each in value if isinstance(each, _ARRAYS)]
    return found


def _holds_arrays(value: Any) -> bool:
    if type(value) not in _LISTS or not value:
        return False
    return isinstance(value[0], _ARRAYS) or isinstance(value[-1], _ARRAYS)


def _any_reordered(values: Iterable[Any]) -> bool:
    """Every eager op asks this, so it builds no list of the arrays."""
    for value in values:
        if isinstance(value, Symbol):
            if value._layout is not None:
                return True
        elif isinstance(value, np.ndarray):
            if not value.flags.c_contiguous:
                return True
        elif _holds_arrays(value) and _any_reordered(value):
            return True
    return False


def _is_related(result: Symbol, values: Iterable[Any]) -> bool:
    """Whether it is one of the arrays among `values`, or a view of one."""
    family = result._family
    return any(isinstance(x, Symbol) and x._family is family for x in _arrays_in(values))


class _Inference(PendingLayout):
    def __init__(
        self,
        result: Symbol,
        output: int,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._result = result
        self._layout = functools.partial(_inferred, result, output, function, args, kwargs)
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


def _inferred(
    result: Symbol, output: int, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Layout | None:
    ndim = spec_of(result).ndim
    if ndim < (3 if function is np.matmul else 2):  # each matrix product is in C order
        return None
    function, args = _SUBSTITUTES.get(function, function), tuple(map(_shortened, args))
    if not kwargs and _HASHABLE.issuperset(map(type, args)):
        return _ask_numpy_once(function, args, output, ndim)
    if isinstance(kwargs.get("where"), _LISTS):
        kwargs = {**kwargs, "where": np.asarray(kwargs["where"])}
    options = {name: _shortened(each) for name, each in kwargs.items()}
    return _ask_numpy(function, args, output, ndim, **options)


class _Short(NamedTuple):
    """An argument, cut to a few elements along each axis."""

    shape: Shape
    layout: Layout | None
    dtype: DType
    has_gaps: bool = False
    """An array in Fortran order that is not contiguous counts as C to `order="A"` and `np.pad`."""

    def array(self, *, is_matrix: bool) -> NDArray:
        """Its integers are valid indices, and a matrix is regular."""
        dtype = widened(self.dtype)

        def filled(shape: Shape) -> NDArray:
            return np.full((*shape, 1 + self.has_gaps), dtype.kind not in "iu", dtype)[..., 0]

        array = empty(self.shape, self.layout, filled)
        if is_matrix and array.ndim > 1 and array.flags.writeable:
            array[...] = np.eye(*array.shape[-2:])
        return array


_HASHABLE = frozenset({_Short, *PYTHON_NUMBERS})


def _shortened(value: Any) -> Any:
    if not isinstance(value, _ARRAYS):
        if _holds_arrays(value):
            return list(map(_shortened, value))
        return 1.0 if type(value) is Real else mapped(value, lambda n: likely_shape((n,))[0])
    if isinstance(value, np.ndarray):
        ghost, dtype = value, value.dtype
    elif value._layout is None:
        return _Short(_cut(likely_shape((spec := spec_of(value)).shape)), None, spec.dtype)
    else:
        ghost, dtype = ghost_of(value), spec_of(value).dtype
    return _Short(_cut(ghost.shape), layout_of(ghost), dtype, not ghost.flags.forc)


@functools.lru_cache(maxsize=1024)
def _cut(lengths: Shape) -> Shape:
    return tuple([min(n, _LONGEST) for n in lengths])


def _ask_numpy(
    function: Function, args: tuple[Any, ...], output: int, ndim: int, /, **kwargs: Any
) -> Layout | None:
    is_matrix = getattr(function, "__module__", None) == "numpy.linalg"

    def made(value: Any) -> Any:
        if type(value) is list:
            return list(map(made, value))
        return value.array(is_matrix=is_matrix) if isinstance(value, _Short) else value

    listed = (each if type(each) is list else [each] for each in args)
    shorts = [each for group in listed for each in group if isinstance(each, _Short)]
    if all(len(each.shape) <= _MOST_AXES for each in shorts) and ndim <= _MOST_AXES:
        # It fails if some argument holds a length, as a list of numbers does.
        with contextlib.suppress(*NUMPY_ERRORS, ArithmeticError), np.errstate(all="ignore"):
            found = function(*map(made, args), **{name: made(x) for name, x in kwargs.items()})
            found = found[output] if isinstance(found, _LISTS) else found
            if np.ndim(found) == ndim:
                return layout_of(found)
    # Most results follow their input.
    return next((of_copy(each.layout) for each in shorts if len(each.shape) == ndim), None)


_ask_numpy_once = functools.lru_cache(maxsize=1024)(_ask_numpy)
