"""Nested tuples, lists and dicts, taken apart into leaves and put back together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias

Structure: TypeAlias = "tuple[type, tuple[Hashable, ...] | None, tuple[Structure, ...], Any] | None"
"""A container's type, its keys if it is a dict, its children, and a `defaultdict`'s factory. None
marks a leaf."""

_CONTAINERS = (tuple, list, dict)


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the leaves of `tree` to `leaves`, and give its structure."""
    if not isinstance(tree, _CONTAINERS):
        leaves.append(tree)
        return None
    children: list[Structure] = []
    for each in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(each, _CONTAINERS):
            children.append(flatten(each, leaves))
        else:  # which spares each argument of a warm call a call
            children.append(None)
            leaves.append(each)
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple(children), factory_of(tree)
    return type(tree), None, tuple(children), None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children, factory = structure
    return container_of(kind, keys, [unflatten(child, leaves) for child in children], factory)


def factory_of(mapping: object) -> Any:
    return mapping.default_factory if isinstance(mapping, defaultdict) else None


def container_of(kind: Any, keys: Iterable[Any] | None, items: list[Any], factory: Any) -> Any:
    if keys is None:
        return getattr(kind, "_make", kind)(items)  # a named tuple is built by _make
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    made = kind.__new__(kind)  # its own __init__ may take anything
    for key, item in zip(keys, items, strict=True):
        made[key] = item
    if factory:
        made.default_factory = factory
    return made


def mutable_parts(tree: Any) -> Iterator[Any]:
    """Its lists and dicts, in an order that its structure alone decides."""
    if isinstance(tree, tuple | list | dict):
        yield from () if isinstance(tree, tuple) else (tree,)
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from mutable_parts(each)


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How Python would spell each leaf, starting from the name `root`."""
    if structure is None:
        yield root
        return
    _, keys, children, _ = structure
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from paths(child, f"{root}[{key!r}]")
