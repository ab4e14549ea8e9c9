"""The functions of the main namespace and of its extensions, by name."""

import functools
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from opyard._array.layout_inference import with_layout
from opyard._core.dlpack import imported_all
from opyard._core.errors import NUMPY_ERRORS, Error, InvalidType, from_numpy

F = TypeVar("F", bound=Callable[..., Any])


class Table:
    """A name may end in one underscore, as `sum_` does, to leave Python's own in reach."""

    def __init__(self, numpy_module: types.ModuleType | None) -> None:
        """Results have the layouts that the functions of `numpy_module` give."""
        self._numpy_module = numpy_module
        self._functions: dict[str, Callable[..., Any]] = {}
        self._methods: dict[str, Callable[..., Any]] = {}

    def function(self, function: F) -> F:
        _add(self._functions, function, self._numpy_module)
        return function

    def method(self, function: F) -> F:
        """For a function that may get no array, and so takes its `Namespace` first."""
        _add(self._methods, function, None)
        return function

    def members(self, namespace: object) -> dict[str, Callable[..., Any]]:
        bound = {name: types.MethodType(each, namespace) for name, each in self._methods.items()}
        return self._functions | bound


def _add(
    entries: dict[str, Callable[..., Any]],
    function: Callable[..., Any],
    numpy_module: types.ModuleType | None,
) -> None:
    name = re.sub("(?<!_)_$", "", function.__name__)
    numpys = getattr(numpy_module, name, None)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = imported_all(args, kwargs)
        if kwargs.get("out", ...) is None:  # which xarray passes on from NumPy
            del kwargs["out"]
        try:
            result = function(*args, **kwargs)
        except Error:
            raise
        except NUMPY_ERRORS as error:
            raise from_numpy(error) from error
        except AttributeError as error:
            if not isinstance(error.obj, int | float | complex | list | tuple):
                raise
            raise InvalidType(
                f"{public.__name__} takes an opyard.Array, not a {type(error.obj).__name__}. "
                "Make one with asarray."
            ) from error
        return with_layout(result, numpys, args, kwargs) if numpys else result

    public.__name__ = public.__qualname__ = name
    entries[name] = public


MAIN, LINALG, FFT, SPECIAL = Table(np), Table(np.linalg), Table(np.fft), Table(None)
