"""The errors that a traced call can raise on its data, and the user's own among them."""

from collections.abc import Iterator, Mapping

from numpy.linalg import LinAlgError

from opyard._core.errors import BY_KIND, InvalidValue
from opyard._core.graph import Node, Ref
from opyard._core.lengths import is_supposed
from opyard._core.schema import Schema
from opyard._core.spec import Spec

_INDEXING = {
    *("take", "take_along_axis", "gather_nd", "sum_by_index"),
    *("update_at", "scatter_along_axis", "scatter_nd"),
}
_FACTORING = {"solve", "inv", "cholesky", "svd", "svdvals", "eigh", "eigvalsh", "eig", "eigvals"}
_PYTHONS = (ZeroDivisionError, OverflowError, AssertionError, IndexError, LinAlgError, TypeError)


def failures_of(node: Node, schema: Schema, specs: Mapping[Ref, Spec]) -> Iterator[type[Exception]]:
    """`specs` has those that are known so far. Where one is not, the worst is assumed of an index,
    and the best of other operands."""
    if schema.version:  # its body may do any of these
        yield from (*_PYTHONS, ValueError)
    if node.op == "require":
        given = dict(zip(("condition", "message", "kind"), node.args, strict=False), **node.kwargs)
        yield BY_KIND.get(given.get("kind", "value"), InvalidValue)
    if node.op in _FACTORING:
        yield LinAlgError
    tensors = Node("", "", node.args[: len(schema.inputs)]).refs()
    tensors += Node("", "", [node.kwargs.get(each.name) for each in schema.inputs]).refs()
    has_traced_attribute = len(node.refs()) > len(tensors)
    if has_traced_attribute or (node.op in _INDEXING and len(tensors) > 1):
        yield IndexError
    known = [specs[each] for each in tensors if each in specs]
    is_integer_power = node.op == "pow" and len(tensors) == 2 and not _has_floats(known)
    if has_traced_attribute or is_integer_power or any(is_supposed(x.shape) for x in known):
        yield ValueError
    is_narrow = any(not x.weak and x.dtype.kind in "iu" and x.dtype != "int64" for x in known)
    if is_narrow and any(x.weak and x.dtype.kind == "i" for x in known):
        yield OverflowError


def _has_floats(specs: list[Spec]) -> bool:
    return any(each.dtype.kind not in "biu" for each in specs)


def nearest_kind(error: Exception) -> str | None:
    """Of the errors that a graph can raise, for a caller who lacks the function's own."""
    theirs = next((each for each in _PYTHONS if isinstance(error, each)), ValueError)
    alike = (each for each in BY_KIND.values() if issubclass(each, theirs))
    return next(alike, InvalidValue).kind


def raised_again(error: Exception, line: str) -> Exception:
    """A copy with no traceback. Its own `__init__` may take other arguments than it kept."""
    kind = type(error)
    built_in = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    copy: Exception = built_in.__new__(kind, *error.args)
    built_in.__init__(copy, *error.args)  # type: ignore[misc]
    vars(copy).update(vars(error))
    copy.__notes__ = [*getattr(error, "__notes__", ()), f"Raised at {line}"]
    return copy
