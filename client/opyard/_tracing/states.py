"""The nested values that a loop or a branch takes and gives, as flat lists."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol
from opyard._core.dlpack import imported
from opyard._core.dtypes import PYTHON_NUMBERS
from opyard._core.errors import InvalidType
from opyard._tracing.lines import users_line
from opyard._tracing.trees import Structure, flatten, paths, unflatten


class Nesting:
    """How one value is nested. None holds no array, as an empty tuple holds none."""

    def __init__(self, tree: Any, name: str) -> None:
        """Errors call the value `name`."""
        leaves: list[Any] = []
        self._structure, self._name = flatten(tree, leaves), name
        self._are_none = [each is None for each in leaves]
        self.leaves = self.leaves_of(tree)

    def of(self, leaves: Sequence[Any]) -> Any:
        """The value with other leaves."""
        given = iter(leaves)
        return unflatten(self._structure, (None if x else next(given) for x in self._are_none))

    def leaves_of(self, tree: Any) -> list[Any]:
        """Of a value that must be nested in the same way. A dict's keys may be in any order."""
        found = map(imported, _matched(self._structure, tree, self._name))
        leaves = []
        for path, leaf, is_none in zip(
            paths(self._structure, self._name), found, self._are_none, strict=True
        ):
            is_array = isinstance(leaf, Symbol | np.ndarray | np.generic)
            if not (leaf is None if is_none else is_array or type(leaf) in PYTHON_NUMBERS):
                raise _mismatch(path, "None" if is_none else "an array or a number", leaf)
            leaves += [] if is_none else [leaf]
        return leaves


def _matched(structure: Structure, tree: Any, path: str) -> Iterator[Any]:
    if structure is None:
        yield tree
        return
    container, keys, children, _ = structure
    is_alike = isinstance(tree, dict) if keys is not None else type(tree) is container
    if not is_alike or len(tree) != len(children) or (keys and tree.keys() != set(keys)):
        raise _mismatch(path, _described(container, keys or children), tree)
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from _matched(child, tree[key], f"{path}[{key!r}]")


def _described(container: type, items: Any) -> str:
    contents = f"with the keys {list(items)}" if issubclass(container, dict) else f"of {len(items)}"
    return f"a {container.__name__} {contents}"


def _mismatch(path: str, expected: str, found: Any) -> InvalidType:
    if isinstance(found, tuple | list | dict):
        given = _described(type(found), found)
    elif isinstance(found, Symbol | np.ndarray):
        given = "an array"
    else:
        given = "None" if found is None else f"a {found.__class__.__name__}"
    return InvalidType(f"{users_line()}: {path} must be {expected}, and is {given}.")


def state_and_output(result: Any) -> tuple[Any, Any]:
    """What the step of a scan gave."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise _mismatch("What a scan's step gives", "a pair (state, output or None)", result)
    return result[0], result[1]
