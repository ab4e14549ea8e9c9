"""NumPy's and SciPy's ufuncs. Each calls the op of its name, unless it is spelled here."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.keys import has_spec
from opyard._array.layout_inference import with_layout
from opyard._array.namespace.products import vecdot
from opyard._array.symbol import Symbol, as_array, promotable_of, spec_of, xp
from opyard._array.writes import write, writing
from opyard._core.dlpack import imported
from opyard._core.dtypes import FLOAT32, DType, as_dtype, name_of, resolve, widened
from opyard._core.errors import InvalidType, InvalidValue, UnknownOp, from_numpy
from opyard._core.lengths import is_supposed, may_equal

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


def _as_float(ufunc: np.ufunc, x: Any) -> Any:
    return _cast_for_loop(ufunc, [x])[0]


_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: xp[op] for name, op in _RENAMED.items()},
    "rint": lambda x: xp.round(_as_float(np.rint, x)),
    "fabs": lambda x: xp.abs(_as_float(np.fabs, x)),
    "deg2rad": lambda x: _as_float(np.deg2rad, x) * (math.pi / 180),
    "rad2deg": lambda x: _as_float(np.rad2deg, x) * (180 / math.pi),
    "matmul": xp.matmul,
    "vecdot": vecdot,
    "divmod": lambda a, b: (xp.floor_divide(a, b), xp.remainder(a, b)),
    "fmax": lambda a, b: xp.where(np.isnan(a), b, xp.where(np.isnan(b), a, xp.maximum(a, b))),
    "fmin": lambda a, b: xp.where(np.isnan(a), b, xp.where(np.isnan(b), a, xp.minimum(a, b))),
}
_ALIASES = {"radians": "deg2rad", "degrees": "rad2deg", "round": "rint"}
_UFUNCS |= {alias: _UFUNCS[name] for alias, name in _ALIASES.items()}
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], **kwargs: Any) -> Any:
    out, *others = kwargs.pop("out", (None,))
    if others:
        raise InvalidType(f"{ufunc.__name__}(out=...) is not supported on an opyard.Array.")
    with writing(out) if isinstance(out, Symbol) else contextlib.nullcontext():
        result = _call(ufunc, method, inputs := tuple(map(imported, inputs)), out, **kwargs)
    if out is not None:
        return result
    return with_layout(
        result, ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs
    )


def _call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], out: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__
    # With no `out`, NumPy leaves the elements that `where` skips undefined.
    where = kwargs.pop("where", True) if method == "__call__" and out is not None else True
    if method == "reduce" and name in _REDUCTIONS:
        options = {key: value for key, value in kwargs.items() if key != "dtype" or value}
        result = xp[_REDUCTIONS[name]](*inputs, **{"axis": 0, **options})
    elif method not in ("__call__", "outer"):
        raise _unsupported(f"{name}.{method}")
    elif unknown := kwargs.keys() - {"dtype"}:
        raise InvalidType(f"{name}({min(unknown)}=...) is not supported on an opyard.Array.")
    else:
        operands = list(inputs)
        if method == "outer":
            a, b = map(as_array, inputs)
            operands = [a.reshape(a.shape + (1,) * b.ndim), b]
        if (dtype := kwargs.get("dtype")) is not None:
            operands = _cast_for_loop(ufunc, operands, as_dtype(dtype))
        elif getattr(np, name, None) is not ufunc:  # the ops promote as NumPy's own ufuncs do
            is_typed = all(map(has_spec, operands))
            operands = (
                _cast_for_loop(ufunc, operands) if is_typed else list(map(xp.as_float, operands))
            )
        result = _UFUNCS[name](*operands) if name in _UFUNCS else _by_its_op(ufunc, operands)
    if out is None:
        return result
    core_axes = sum(np.ndim(each) > 1 for each in inputs) if name == "matmul" else 0
    return store(result, out, name, where, fixed_axes=None if method == "reduce" else core_axes)


def _by_its_op(ufunc: np.ufunc, operands: list[Any]) -> Any:
    """So the client needs no word of an elementwise op that a server gains."""
    if ufunc.signature is None and ufunc.__name__.isidentifier():
        with contextlib.suppress(UnknownOp):
            return xp[ufunc.__name__](*operands)
    raise _unsupported(ufunc.__name__)


def _unsupported(name: str) -> InvalidType:
    return InvalidType(f"The ufunc {name} is not supported on an opyard.Array.")


def _cast_for_loop(ufunc: np.ufunc, operands: list[Any], result: DType | None = None) -> list[Any]:
    """NumPy picks the ufunc's loop: with `dtype=`, the one that gives that `result`."""
    given = [promotable_of(each) for each in operands]

    def rule(types: list[Any]) -> tuple[DType, ...]:
        wanted = (None,) * ufunc.nin + (None if result is None else types.pop(),) * ufunc.nout
        return ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=wanted)

    try:
        dtypes = resolve(given if result is None else [*given, result], rule)
    except TypeError as error:
        raise from_numpy(error) from None
    return [_cast(each, dtype) for each, dtype in zip(operands, dtypes, strict=False)]


def _cast(operand: Any, dtype: DType) -> Any:
    if not isinstance(operand, Symbol):
        return np.asarray(operand, dtype)
    spec = spec_of(operand)
    return xp.astype(operand, dtype) if spec.weak or spec.dtype != dtype else operand


def store(result: Symbol, out: Any, name: str, where: Any = True, *, fixed_axes: int | None) -> Any:
    """Write a result to `out`, under NumPy's rules for `out=` and `+=`. Its last `fixed_axes` do
    not broadcast, and with None no axis does."""
    if not isinstance(out, Symbol):
        raise InvalidType(
            f"The result of {name} on an opyard.Array cannot be written to a NumPy array. "
            "Write `a = a + b` for `a += b`, or make `a` with np.zeros_like of an Array."
        )
    source, target = spec_of(result), spec_of(out)
    kinds = (widened(source.dtype), FLOAT32 if widened(target.dtype) == FLOAT32 else target.dtype)
    if not np.can_cast(*kinds, casting="same_kind"):
        raise InvalidType(
            f"The {name_of(source.dtype)} result of {name} cannot be written to "
            f"{name_of(target.dtype)}. Cast it with astype."
        )
    ours, theirs = (each.shape[::-1][:fixed_axes] for each in (source, target))
    if source.ndim > target.ndim or not may_equal(ours, theirs):
        raise InvalidValue(f"The result of {name}, {source}, does not fit in {target}.")
    if is_supposed((source.shape, target.shape)):  # which are compared once they are known
        result = xp.update_slice(out, result, ())
    elif source.shape != target.shape:
        result = xp.broadcast_to(result, target.shape)
    if source.dtype != target.dtype:
        result = xp.astype(result, target.dtype)
    if where is not True:
        result = xp.where(xp.broadcast_to(where, target.shape), result, out)
    write(out, result)
    return out
