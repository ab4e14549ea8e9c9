"""Einstein summation, as matrix products from left to right."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType, kind_of, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Shape, Spec, broadcast_shapes
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, Summed
from opyard_service.ops.common import BUILTINS, cast, common_dtype
from opyard_service.registry.op import Call, Sample, sample

Label: TypeAlias = str | int
"""A letter names an axis. Those under an ellipsis count back from -1, as they broadcast."""
Labels: TypeAlias = list[Label]


class _Equation(NamedTuple):
    inputs: list[Labels]
    output: Labels
    lengths: dict[Label, int]


def _parse(subscripts: str, shapes: Sequence[Shape]) -> _Equation:
    # NumPy checks the subscripts, on operands of one element.
    output_rank = np.ndim(np.einsum(subscripts, *(np.zeros((1,) * len(each)) for each in shapes)))
    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))

    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    inputs = list(map(labels, terms.split(","), map(len, shapes)))
    lengths: dict[Label, int] = {}
    for term, shape in zip(inputs, shapes, strict=True):
        for label, length in zip(term, shape, strict=True):
            if length != shape[term.index(label)]:
                raise InvalidValue(f"The axes {label!r} of the shape {shape} differ in length.")
            (lengths[label],) = broadcast_shapes((lengths.get(label, 1),), (length,))
    return _Equation(inputs, labels(output, output_rank), lengths)


@BUILTINS.op(promote=common_dtype)
def einsum(operands: list[Spec], subscripts: str) -> Spec:
    """NumPy's einsum. The operands are multiplied from left to right."""
    if not operands:
        raise InvalidValue("There must be at least one operand.")
    _, output, lengths = _parse(subscripts, [each.shape for each in operands])
    return Spec([lengths[label] for label in output], operands[0].dtype)


@BUILTINS.expander(einsum)
def einsum_by_matmuls(operands: list[Array], *, subscripts: str) -> Any:
    inputs, output, lengths = _parse(subscripts, [each.shape for each in operands])
    dtype = operands[0].dtype
    # One matmul rounds once by itself. Between several steps, 16-bit floats stay wide.
    is_one_step = len(inputs) == 2 and set(inputs[0]) ^ set(inputs[1]) <= set(output)
    wide = [each if is_one_step else cast(each, widened(dtype)) for each in operands]
    terms = [
        _diagonals(xp.broadcast_to(x, [lengths[label] for label in labels]), labels)
        for x, labels in zip(wide, inputs, strict=True)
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
    return cast(xp.permute_dims(result, [labels.index(label) for label in output]), dtype)


def _diagonals(x: Any, labels: Labels) -> tuple[Any, Labels]:
    """Make the labels distinct, by taking the diagonal wherever one repeats."""
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second, length = labels.index(label, first + 1), x.shape[first]
            square = np.moveaxis(x, (first, second), (-2, -1))
            flat = square.reshape(*square.shape[:-2], length * length)
            rest = [each for at, each in enumerate(labels) if at not in (first, second)]
            return _diagonals(flat[..., :: length + 1], [*rest, label])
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


@einsum.axes
def einsum_axes(call: Call) -> AxisRule:
    inputs, output, lengths = _parse(call.attrs["subscripts"], [x.shape for x in call.given])
    diagonals = {label for term in inputs for label in term if term.count(label) > 1}

    def mapping(label: Label, length: int) -> AxisMapping:
        if label in diagonals or length != lengths[label]:
            return MIXED
        if label in output:
            return output.index(label)
        return MIXED if kind_of(call.out.dtype) == "b" else Summed(list(lengths).index(label))

    mappings = (
        tuple(map(mapping, term, x.shape)) for term, x in zip(inputs, call.given, strict=True)
    )
    return AxisRule(tuple(mappings), linear=tuple((at,) for at in range(len(inputs))))


@einsum.samples
def einsum_samples(dtype: DType) -> Iterator[Sample]:
    for subscripts, *shapes in (
        ("bij,bjk->bik", (2, 7, 5), (2, 5, 18)),
        ("...j,...jk,kl", (2, 1, 5), (3, 5, 6), (6, 4)),
        ("ijik->k", (3, 4, 3, 2)),
        ("i,j", (4,), (0,)),
    ):
        yield sample([Spec(shape, dtype) for shape in shapes], subscripts)
