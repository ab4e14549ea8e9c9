"""`__array_namespace_info__`. It answers from what the client learned when it connected."""

from typing import Any

from opyard._array.namespace.dtypes import isdtype
from opyard._array.namespace.module import TRACED, Home, Namespace
from opyard._array.namespace.tables import MAIN
from opyard._core.dtypes import FLOAT64, HALVES, INT64, NAMES, DType, as_dtype
from opyard._core.errors import InvalidValue
from opyard._core.spec import MAX_RANK


class Info:
    def __init__(self, home: Home | None) -> None:
        self._devices = home.devices if home else (TRACED,)
        self._default = home.default_device if home else TRACED

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return self._default

    def devices(self) -> tuple[str, ...]:
        return self._devices

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        self._check(device)
        return {
            "real floating": FLOAT64,
            "complex floating": as_dtype(complex),
            "integral": INT64,
            "indexing": INT64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard lets this name only its own dtypes, so the 16-bit floats are left out."""
        self._check(device)
        dtypes = {name: as_dtype(name) for name in NAMES if name not in HALVES}
        return {name: each for name, each in dtypes.items() if kind is None or isdtype(each, kind)}

    def _check(self, device: str | None) -> None:
        kinds = (name.partition(":")[0] for name in self._devices)
        if device not in (None, TRACED, *self._devices, *kinds):
            raise InvalidValue(f"There is no device {device!r}, only {', '.join(self._devices)}.")


@MAIN.method
def __array_namespace_info__(namespace: Namespace, /) -> Info:
    """The devices, dtypes and capabilities of this namespace."""
    return Info(namespace._home)
