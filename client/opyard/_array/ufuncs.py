"""NumPy's and SciPy's ufuncs. Each calls the op of its name, unless it is spelled here."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array import ufunc_methods
from opyard._array.composed_ufuncs import COMPOSED
from opyard._array.keys import has_spec
from opyard._array.layout_inference import with_layout
from opyard._array.namespace.manipulation import flattened
from opyard._array.namespace.products import vecdot
from opyard._array.operands import as_arrays, as_operand, cast
from opyard._array.outputs import store, writing_to
from opyard._array.symbol import Symbol, as_array, promotable_of, spec_of, xp
from opyard._core.dlpack import imported
from opyard._core.dtypes import DType, as_dtype, resolve
from opyard._core.errors import NUMPY_ERRORS, InvalidType, InvalidValue, UnknownOp, from_numpy

_RENAMED = {
    "absolute": "abs",
    "power": "pow",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "expit": "sigmoid",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: xp[op] for name, op in _RENAMED.items()},
    **COMPOSED,
    "round": xp.round,
    "matmul": xp.matmul,
    "vecdot": vecdot,
    "divmod": lambda a, b: (xp.floor_divide(a, b), xp.remainder(a, b)),
    "fmax": lambda a, b: xp.where(np.isnan(a), b, xp.where(np.isnan(b), a, xp.maximum(a, b))),
    "fmin": lambda a, b: xp.where(np.isnan(a), b, xp.where(np.isnan(b), a, xp.minimum(a, b))),
}


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], **kwargs: Any) -> Any:
    inputs, outs = tuple(map(imported, inputs)), kwargs.pop("out", None)
    try:
        if outs is not None:
            return _call_into(outs, ufunc, method, inputs, **kwargs)
        result = _call(ufunc, method, inputs, **kwargs)
    except NUMPY_ERRORS as error:
        raise from_numpy(error) from None
    if method != "__call__":
        return with_layout(result, getattr(ufunc, method), inputs, kwargs)
    kwargs.pop("where", None)
    return with_layout(result, ufunc, inputs, kwargs)


def _call_into(
    outs: tuple[Any, ...], ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], **kwargs: Any
) -> Any:
    where, casting, fixed_axes = True, "unsafe", None
    if method in ("__call__", "outer"):
        where, casting = kwargs.get("where", True), kwargs.get("casting", "same_kind")
        fixed_axes = sum(np.ndim(x) > 1 for x in inputs) if ufunc is np.matmul else 0
    with writing_to(outs[0]), writing_to(outs[-1]):
        if not any(isinstance(each, Symbol) for each in inputs):
            inputs = (as_arrays(inputs[0], *outs)[0], *inputs[1:])
        results = _call(ufunc, method, inputs, **kwargs)
        stored = tuple(
            x
            if out is None
            else store(x, out, ufunc.__name__, where, casting, fixed_axes=fixed_axes)
            for x, out in zip(results if len(outs) > 1 else [results], outs, strict=True)
        )
    return stored if len(outs) > 1 else stored[0]


def _call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], **kwargs: Any) -> Any:
    if method == "outer":
        a, b = map(as_operand, inputs)
        inputs = a.reshape(a.shape + (1,) * b.ndim), b
    elif method != "__call__":
        return getattr(ufunc_methods, method)(ufunc, *inputs, **kwargs)
    return _elementwise(ufunc, list(inputs), **kwargs)


def _elementwise(
    ufunc: np.ufunc,
    operands: list[Any],
    *,
    dtype: Any = None,
    signature: Any = None,
    casting: Any = None,
    where: Any = True,
    order: str = "K",
    subok: bool = True,
    **core_axes: Any,
) -> Any:
    """Where `where` is false, NumPy leaves a new result undefined, so here it is computed too."""
    name = ufunc.__name__
    if dtype is not None:
        signature = (None,) * ufunc.nin + (as_dtype(dtype),) * ufunc.nout
    if signature is not None or casting is not None or name in COMPOSED:
        operands = _cast_for_loop(ufunc, operands, signature, casting)
    elif getattr(np, name, None) is not ufunc:  # the ops promote as NumPy's own ufuncs do
        is_typed = all(map(has_spec, operands))
        operands = _cast_for_loop(ufunc, operands) if is_typed else list(map(xp.as_float, operands))
    if core_axes:
        return _along_axes(ufunc, list(map(as_array, operands)), **core_axes)
    return _UFUNCS[name](*operands) if name in _UFUNCS else _by_its_op(ufunc, operands)


def _along_axes(
    ufunc: np.ufunc, operands: list[Any], axes: Any = None, axis: int = -1, keepdims: bool = False
) -> Any:
    """For a ufunc of vectors or matrices, such as `matmul`, that lie along other axes."""
    if axes is None:
        axes = [axis] * ufunc.nin
    if len(axes) < ufunc.nin:
        raise InvalidValue(f"axes has an entry for each operand of {ufunc.__name__}.")
    *given, own = list(map(flattened, (*axes, ())))[: ufunc.nin + 1]
    pairs = zip(operands, given, strict=True)
    result = ufunc(*(np.moveaxis(x, core, range(-len(core), 0)) for x, core in pairs))
    if keepdims:
        return np.expand_dims(result, own or axis)
    return np.moveaxis(result, range(-len(own), 0), own) if own else result


def _by_its_op(ufunc: np.ufunc, operands: list[Any]) -> Any:
    """So the client needs no word of an elementwise op that a server gains."""
    if ufunc.signature is None and ufunc.__name__.isidentifier():
        with contextlib.suppress(UnknownOp):
            return xp[ufunc.__name__](*operands)
    raise InvalidType(f"The ufunc {ufunc.__name__} is not supported on an opyard.Array.")


def _cast_for_loop(
    ufunc: np.ufunc, operands: list[Any], signature: Any = None, casting: Any = None
) -> list[Any]:
    """NumPy picks the ufunc's loop, among those that have the dtypes in `signature`."""
    if isinstance(signature, str):
        signature = tuple(signature.replace("->", ""))
    wanted = signature or (None,) * ufunc.nargs
    fixed = {at: as_dtype(each) for at, each in enumerate(wanted) if each is not None}

    def rule(types: list[Any]) -> tuple[DType, ...]:
        named = dict(zip(fixed, types[ufunc.nin :], strict=True))
        return ufunc.resolve_dtypes(
            (*types[: ufunc.nin], *[None] * ufunc.nout),
            signature=tuple(map(named.get, range(len(wanted)))),
            casting=casting or "same_kind",
        )

    dtypes = resolve([*map(promotable_of, operands), *fixed.values()], rule)
    return [_cast(each, dtype) for each, dtype in zip(operands, dtypes, strict=False)]


def _cast(operand: Any, dtype: DType) -> Any:
    if not isinstance(operand, Symbol):
        return np.asarray(operand, dtype)
    return xp.astype(operand, dtype) if spec_of(operand).weak else cast(operand, dtype)
