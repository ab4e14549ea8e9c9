"""The functions of the main namespace and of its extensions, by name."""

import functools
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

from opyard._dlpack import imported_all
from opyard._errors import NUMPY_ERRORS, Error, InvalidType, from_numpy

F = TypeVar("F", bound=Callable[..., Any])


class Table:
    """A name may end in one underscore, as `sum_` does, to leave Python's own in reach."""

    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._methods: dict[str, Callable[..., Any]] = {}

    def function(self, function: F) -> F:
        _add(self._functions, function)
        return function

    def method(self, function: F) -> F:
        """For a function that may get no array, and so takes its `Namespace` first."""
        _add(self._methods, function)
        return function

    def members(self, namespace: object) -> dict[str, Callable[..., Any]]:
        bound = {name: types.MethodType(each, namespace) for name, each in self._methods.items()}
        return self._functions | bound


def _add(entries: dict[str, Callable[..., Any]], function: Callable[..., Any]) -> None:
    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = imported_all(args, kwargs)
        try:
            return function(*args, **kwargs)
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

    public.__name__ = public.__qualname__ = re.sub("(?<!_)_$", "", function.__name__)
    entries[public.__name__] = public


MAIN, LINALG, FFT, SPECIAL = Table(), Table(), Table(), Table()
