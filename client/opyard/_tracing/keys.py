"""What a trace depends on, of each leaf of a call's arguments."""

import enum
import functools
import types
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import layout_of
from opyard._array.symbol import numpy_layout
from opyard._client.calls import resident_of
from opyard._core.spec import Spec
from opyard._tracing.frontend.calls.libraries import GENERATORS
from opyard._tracing.frontend.syntax.sources import is_users_class
from opyard._tracing.instances import reference

RUN_TIME_NUMBERS = (float, complex)

_BY_VALUE = (bool, int, str, bytes, range, type(None), np.dtype, type, enum.Enum, np.ufunc)
_BY_IDENTITY = (types.SimpleNamespace, types.ModuleType, functools.partial, *GENERATORS)


class Fixed:
    """A float or a NumPy scalar among the arguments, whose value the function needs."""

    KINDS = (float, np.number)

    def __init__(self, value: Any) -> None:
        self.value = value


class _Identity:
    """It keeps nothing alive, and equals no other once its object has gone."""

    __slots__ = ("_hash", "_reference")

    def __init__(self, value: object) -> None:
        self._hash, self._reference = id(value), reference(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is _Identity and self._reference() is other._reference()
        return self is other or (is_alike and self._reference() is not None)


def key_of(leaf: Any) -> Any:
    """None, for a leaf that cannot be an argument."""
    if isinstance(leaf, np.ndarray):
        return type(leaf), leaf.shape, leaf.dtype, layout_of(leaf)
    if isinstance(leaf, Array):
        spec = (held := resident_of(leaf)).spec
        return type(leaf), spec.shape, spec.dtype, held.sharding or held.device, numpy_layout(leaf)
    if isinstance(leaf, np.generic | Spec):
        return type(leaf), leaf.shape, leaf.dtype
    if type(leaf) in RUN_TIME_NUMBERS:
        return type(leaf)
    if type(leaf) is Fixed:
        return Fixed, type(leaf.value), np.asarray(leaf.value).tobytes()
    if isinstance(leaf, _BY_VALUE):
        return type(leaf), leaf
    if type(leaf) is types.MethodType:
        return type(leaf), _Identity(leaf.__func__), _Identity(leaf.__self__)
    # The front end guards what the function reads of such an object.
    is_followed = callable(leaf) or isinstance(leaf, _BY_IDENTITY) or is_users_class(type(leaf))
    return (type(leaf), _Identity(leaf)) if is_followed else None
