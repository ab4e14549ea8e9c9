"""`np.einsum`, as matrix products from left to right."""

import math
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from opyard._array.functions.table import implements
from opyard._array.symbol import as_array, detached, xp
from opyard._dtypes import result_type
from opyard._errors import InvalidType

Labels: TypeAlias = list[Hashable]
"""A letter for each named axis. Those under an ellipsis count back from -1, as they broadcast."""


@implements(np.einsum)
def _einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise InvalidType("numpy.einsum on an opyard.Array takes its subscripts as a string.")
    arrays = [as_array(each) for each in operands]
    inputs, output = _parse(subscripts, [each.ndim for each in arrays])
    lengths: dict[Hashable, int] = {}
    for array, labels in zip(arrays, inputs, strict=True):
        for label, length in zip(labels, array.shape, strict=True):
            (lengths[label],) = np.broadcast_shapes(lengths.get(label, 1), length)
    dtype = result_type(*(each.dtype for each in arrays))
    terms = [
        _diagonals(np.broadcast_to(array.astype(dtype), [lengths[at] for at in labels]), labels)
        for array, labels in zip(arrays, inputs, strict=True)
    ]
    result, labels = terms.pop(0)
    while terms:
        other, theirs = terms.pop(0)
        needed = [*output, *(label for _, later in terms for label in later)]
        left, right = (
            _summed(result, labels, needed + theirs),
            _summed(other, theirs, needed + labels),
        )
        result, labels = _product(*left, *right, needed)
    result, labels = _summed(result, labels, output)
    result = xp.permute_dims(result, [labels.index(label) for label in output])
    is_a_view = len(arrays) == 1 and len(output) == len(lengths)
    return detached(result, "this einsum") if is_a_view else result


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[Labels], Labels]:
    # NumPy checks the subscripts, on operands of one element.
    output_rank = np.ndim(np.einsum(subscripts, *(np.zeros((1,) * rank) for rank in ranks)))
    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))

    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    return list(map(labels, terms.split(","), ranks)), labels(output, output_rank)


def _diagonals(x: Any, labels: Labels) -> tuple[Any, Labels]:
    """Make the labels distinct, by taking the diagonal wherever one repeats."""
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            rest = [each for at, each in enumerate(labels) if at not in (first, second)]
            return _diagonals(np.diagonal(x, 0, first, second), [*rest, label])
    return x, labels


def _summed(x: Any, labels: Labels, needed: Labels) -> tuple[Any, Labels]:
    axes = tuple(at for at, label in enumerate(labels) if label not in needed)
    return x.sum(axes, x.dtype) if axes else x, [each for each in labels if each in needed]


def _product(a: Any, of_a: Labels, b: Any, of_b: Labels, needed: Labels) -> tuple[Any, Labels]:
    lengths = dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
    batch = [label for label in of_a if label in of_b and label in needed]
    inner = [label for label in of_a if label in of_b and label not in needed]
    rows = [label for label in of_a if label not in of_b]
    columns = [label for label in of_b if label not in of_a]

    def matrices(x: Any, labels: Labels, *sides: Labels) -> Any:
        x = x.transpose([labels.index(label) for side in (batch, *sides) for label in side])
        merged = (math.prod(lengths[label] for label in side) for side in sides)
        return x.reshape([*(lengths[label] for label in batch), *merged])

    left, right = matrices(a, of_a, rows, inner), matrices(b, of_b, inner, columns)
    labels = batch + rows + columns
    return (left @ right if inner else left * right).reshape([lengths[at] for at in labels]), labels
