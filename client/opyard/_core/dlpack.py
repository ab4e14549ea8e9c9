"""Other libraries' tensors, such as PyTorch's and JAX's, by way of DLPack."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opyard._core.errors import InvalidType
from opyard._core.subclasses import require_plain_arithmetic

CPU = 1
_UINT, _BFLOAT = 1, 4
_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Of the type's code and then its bits, in dlpack.h's structs. A capsule's name says which."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_foreign(value: Any) -> bool:
    """Whether it is a tensor, and neither NumPy's nor ours."""
    kind = type(value)
    is_known = issubclass(kind, np.ndarray | np.generic) or hasattr(kind, "_backend")
    return not is_known and hasattr(kind, "__dlpack__")


def imported(value: Any) -> Any:
    """A foreign tensor as a NumPy array that shares its memory. Anything else stays as it is,
    unless it is a kind of NumPy array that is refused."""
    if not is_foreign(value):
        if type(value) is not np.ndarray and isinstance(value, np.ndarray):
            require_plain_arithmetic(type(value))
        return value
    try:
        return _shared(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        # DLPack has no way to say some things that NumPy's own protocol can, such as shards.
        if hasattr(value, "__array__"):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                return np.asarray(value)
        reason = str(error).rstrip(".")
        raise InvalidType(f"This {type(value).__name__} cannot be sent: {reason}.") from error


def imported_all(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call."""
    return tuple(map(_argument, args)), {name: _argument(each) for name, each in kwargs.items()}


def _argument(value: Any) -> Any:
    """A list is one of tensors only if it starts with one, since one of numbers may be long."""
    if type(value) in (list, tuple) and value and hasattr(value[0], "__dlpack__"):
        return type(value)(map(imported, value))
    return imported(value)


def _shared(tensor: Any) -> Any:
    # PyTorch conjugates and negates lazily, and its export leaves the negation out.
    for resolve in ("resolve_conj", "resolve_neg"):
        tensor = getattr(tensor, resolve)() if hasattr(tensor, resolve) else tensor
    export = _Export(tensor)
    try:
        array = np.from_dlpack(export)
    except (BufferError, RuntimeError):
        # One that is on a GPU may be able to give a copy. Older exporters take no such option.
        if tensor.__dlpack_device__()[0] == CPU:
            raise
        array = np.from_dlpack(export, device="cpu")
    if not export.is_bfloat16:
        return array
    import ml_dtypes

    return array.view(ml_dtypes.bfloat16)


class _Export:
    """NumPy refuses bfloat16, so it is told that the same bits are uint16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        self.is_bfloat16 = _retyped(capsule, _BFLOAT, _UINT)
        return capsule


def exported(array: np.ndarray[Any, Any], **options: Any) -> Any:
    """`array.__dlpack__`, for bfloat16 too."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _retyped(capsule, _UINT, _BFLOAT)
    return capsule


def _retyped(capsule: Any, old: int, new: int) -> bool:
    """Change the code of a 16-bit type, if it is `old`. Each export has a struct of its own."""
    if (name := _name_of(capsule)) not in _DTYPE_OFFSETS:
        return False
    dtype = (ctypes.c_uint8 * 2).from_address(_pointer_in(capsule, name) + _DTYPE_OFFSETS[name])
    if is_old := list(dtype) == [old, 16]:
        dtype[0] = new
    return is_old
