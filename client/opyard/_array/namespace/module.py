"""`yard.xp`: the standard's functions, as a module that belongs to one client."""

import math
import types
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from opyard._array.namespace.tables import FFT, LINALG, MAIN, SPECIAL
from opyard._array.symbol import RECORDING, apply, as_variable
from opyard._core.dtypes import NAMES, NDArray, as_dtype

REVISIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
TRACED = "traced"
"""The device of a traced array, which is wherever its function will run."""

_CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "pi": math.pi, "newaxis": None}
_ON_FIRST_USE = "bfloat16"
_NUMPYS = """
    cross cumprod cumsum einsum gradient lib nanargmax nanargmin nancumprod nancumsum nanmax nanmean
    nanmedian nanmin nanprod nanquantile nanstd nansum nanvar pad quantile transpose
"""
"""These are not in the standard, but xarray looks for them here."""


class Home(Protocol):
    """Where arrays are made outside a trace."""

    @property
    def connection(self) -> Hashable: ...
    @property
    def devices(self) -> tuple[str, ...]: ...
    @property
    def default_device(self) -> str: ...
    def create(self, op: str, args: Sequence[Any], device: str) -> Any: ...
    def put(self, array: NDArray, device: str) -> Any: ...


class Namespace(types.ModuleType):
    """Those of one client's views are equal. The server's own array code has one with no home."""

    def __init__(self, home: Home | None = None) -> None:
        super().__init__("opyard.xp", "The Python Array API standard, on an opyard server.")
        self._home = home
        self._owner = home and home.connection
        members: dict[str, Any] = {
            **_CONSTANTS,
            **{name: as_dtype(name) for name in NAMES if name != _ON_FIRST_USE},
            **MAIN.members(self),
            "__array_api_version__": REVISIONS[-1],
        }
        for name, table in (("linalg", LINALG), ("fft", FFT), ("special", SPECIAL)):
            members[name] = _filled(types.ModuleType(f"opyard.xp.{name}"), table.members(self))
        _filled(self, members)

    def __getattr__(self, name: str) -> Any:
        if name == _ON_FIRST_USE:
            return as_dtype(name)
        if name in _NUMPYS.split():
            return getattr(np, name)
        raise AttributeError(f"The namespace opyard.xp has no attribute {name!r}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Namespace) and self._owner is other._owner

    def __hash__(self) -> int:
        return hash(self._owner)

    def _create(self, op: str, *args: Any, device: str | None) -> Any:
        """Call an op that takes no tensors."""
        if self._home is None or RECORDING.get() is not None:
            return as_variable(apply(op, *args))
        return as_variable(self._home.create(op, args, device or self._home.default_device))

    def _put(self, array: NDArray, device: str | None) -> Any:
        if self._home is None or RECORDING.get() is not None:
            return as_variable(apply("copy", array))
        return self._home.put(array, device or self._home.default_device)


def _filled(module: types.ModuleType, members: dict[str, Any]) -> types.ModuleType:
    vars(module).update(members, __all__=sorted(members))
    return module
