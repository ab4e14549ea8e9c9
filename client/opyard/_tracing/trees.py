"""Nested tuples, lists and dicts, taken apart into leaves and put back together."""

from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

Structure: TypeAlias = "tuple[type, tuple[Hashable, ...] | None, tuple[Structure, ...]] | None"
"""A container's type, its keys if it is a dict, and its children. None marks a leaf."""


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the leaves of `tree` to `leaves`, and give its structure."""
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(each, leaves) for each in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(each, leaves) for each in tree.values()])
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    container, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return getattr(container, "_make", container)(items)  # a named tuple is built by _make


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How Python would spell each leaf, starting from the name `root`."""
    if structure is None:
        yield root
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from paths(child, f"{root}[{key!r}]")
