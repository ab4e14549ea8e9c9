"""What is known of the functions that run natively."""

import collections
import datetime
import logging
import numbers
import os
import queue
import random
import types
import warnings
from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import Any

import numpy as np

_PURE = {
    *("abc", "builtins", "cmath", "collections", "copy", "dataclasses", "enum", "functools"),
    *("itertools", "math", "numbers", "operator", "typing", "_functools", "_operator"),
    *("ml_dtypes", "numpy", "opyard", "scipy"),
    # Their effects are for a person to read, and happen when a function is traced.
    *("logging", "warnings", "_warnings"),
}
_MUTABLE_KINDS = (MutableSequence, MutableMapping, MutableSet)
_VARYING = frozenset({"_random", "random", "secrets", "time", "uuid"})
_CLOCKS = (datetime.datetime.now, datetime.datetime.today, datetime.date.today)
_FRESH = (*_CLOCKS, os.urandom, os.times, input)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
GLOBAL_GENERATORS = (np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]

WRITE_TO_FIRST = frozenset(
    {np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis}
)
IN_PLACE_OPERATORS = {
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift", "setitem"),
}
WRITING_METHODS = {
    *("fill", "sort", "put", "partition", "resize", "setfield"),
    *(f"__{name}__" for name in IN_PLACE_OPERATORS),
}
"""Of NumPy's arrays."""
READING_METHODS = {
    *("copy", "count", "get", "index", "items", "keys", "values", "most_common", "total"),
    *("difference", "intersection", "symmetric_difference", "union", "elements"),
    *("isdisjoint", "issubset", "issuperset", "__contains__", "__getitem__", "__iter__", "__len__"),
}
"""Of lists, dicts, sets and deques. Any other method is taken to change its object."""
CONTAINERS = (list, dict, set, collections.deque)


def owner_of(function: Any) -> Any:
    """The object that a method is bound to."""
    owner = getattr(function, "__self__", None)
    return None if isinstance(owner, types.ModuleType) else owner


def module_of(function: Any) -> str:
    owner = owner_of(function)
    if owner is not None:
        function = owner if isinstance(owner, type) else type(owner)
    elif isinstance(function, np.ufunc):
        return "numpy"
    function = getattr(function, "__objclass__", function)
    return getattr(function, "__module__", None) or type(function).__module__


def is_pure(function: Any) -> bool:
    """Whether one call can stand for many with the same arguments."""
    module = module_of(function)
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    is_random = module.startswith(("numpy.random", "scipy.stats"))
    return module.partition(".")[0] in _PURE and not is_random and function is not open


def has_state(owner: Any) -> bool:
    """Whether one of its methods may change it."""
    constant = (
        str,
        bytes,
        tuple,
        frozenset,
        range,
        type,
        numbers.Number,
        np.generic,
        np.dtype,
        np.ufunc,
    )
    return owner is not None and not isinstance(owner, constant)


def changes_a_collection(method: Any) -> bool:
    """Of one that the evaluator does not follow itself, such as a `bytearray`."""
    owner, name = owner_of(method), getattr(method, "__name__", "")
    if isinstance(owner, queue.Queue | queue.SimpleQueue):
        return name.startswith("get")
    return any(isinstance(owner, x) and name in vars(x) for x in _MUTABLE_KINDS)


def varies(function: Any) -> bool:
    """Whether it is known to give something new on each call."""
    is_builtin = isinstance(function, types.BuiltinFunctionType | types.MethodType)
    if is_builtin and function in _FRESH:
        return True
    is_plain = not isinstance(function, type) and getattr(function, "__name__", "") != "sleep"
    return is_plain and owner_of(function) is None and module_of(function) in _VARYING


def is_message(function: Any) -> bool:
    """Whether what it is given is only for a person to read."""
    if isinstance(function, type):
        return issubclass(function, BaseException)
    is_logger = isinstance(owner_of(function), logging.Logger)
    is_logging = type(function) is types.FunctionType and function.__module__ == "logging"
    return function is print or function is warnings.warn or is_logger or is_logging


def state_of(generator: Any) -> Any:
    """Of one of `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    module = module_of(function)
    return f"{module}.{name}".removeprefix("builtins.") if name else f"a {type(function).__name__}"
