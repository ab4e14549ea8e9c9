"""Sequences and optionals, inside a graph."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import value_of, xp
from opyard._core.dtypes import FLOAT32, INT64, DType
from opyard._core.errors import InvalidValue
from opyard_service.ir.builder import recording_builder
from opyard_service.ir.constants import as_objects
from opyard_service.ir.inspection import as_length
from opyard_service.onnx.containers import (
    TensorSequence,
    empty_optional,
    is_empty_optional,
    is_tensor,
    joined,
)
from opyard_service.onnx.loops import Loop
from opyard_service.onnx.table.common import Sizing, adapts, along, moved, one_integer
from opyard_service.registry.signatures import Subgraph


@adapts("SequenceEmpty")
def sequence_empty(*, dtype: DType = FLOAT32) -> Any:
    return TensorSequence().packed()


@adapts("SequenceConstruct")
def sequence_construct(inputs: list[Array]) -> Any:
    return TensorSequence([x[None] for x in inputs]).packed()


@adapts("SequenceLength")
def sequence_length(sequence: Array) -> Any:
    return as_objects(TensorSequence.of(sequence).length)


@adapts("SequenceAt")
def sequence_at(sequence: Array, position: Array) -> Any:
    return TensorSequence.of(sequence).at(one_integer(position))


@adapts("SequenceInsert")
def sequence_insert(sequence: Array, tensor: Array, position: Sizing | None = None) -> Any:
    old = TensorSequence.of(sequence)
    if position is None:
        return old.extended(tensor[None]).packed()
    before, after = old.cut(old.place(one_integer(position), may_end=True))
    return TensorSequence([*before, tensor[None], *after]).packed()


@adapts("SequenceErase")
def sequence_erase(sequence: Array, position: Sizing | None = None) -> Any:
    old, last = TensorSequence.of(sequence), xp.astype(-1, INT64)
    before, (first, *rest) = old.cut(old.place(last if position is None else one_integer(position)))
    return TensorSequence([*before, first[1:], *rest]).packed()


@adapts("SplitToSequence")
def split_to_sequence(
    x: Array, split: Sizing | None = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if split is None:
        rows = moved(x, axis, 0)
        return TensorSequence([xp.expand_dims(rows, axis + 1) if keepdims else rows]).packed()
    if split.ndim:
        known: Any = recording_builder().resolved(value_of(split), "SplitToSequence").constant
        sizes = known.ravel().tolist()
        if sum(sizes) != length or any(size < 0 for size in sizes):
            raise InvalidValue(f"{sizes} does not cut a length of {length}.")
        ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return TensorSequence([along(x, axis, slice(*each))[None] for each in ends]).packed()
    if (size := as_length(one_integer(split), "SplitToSequence")) < 1:
        raise InvalidValue(f"A part has a length of at least 1, not {size}.")
    count = length // size
    whole = along(x, axis, slice(count * size)).reshape((*before, count, size, *after))
    rest = [along(x, axis, slice(count * size, None))[None]] if length % size != 0 else []
    return TensorSequence([moved(whole, axis, 0), *rest]).packed()


@adapts("ConcatFromSequence", to="concat")
def concat_from_sequence(sequence: Array, *, axis: int, new_axis: int = 0) -> Any:
    if not (stacks := TensorSequence.of(sequence).readable):
        raise InvalidValue("The sequence is empty.")
    axis = normalize_axis_index(axis, stacks[0].ndim - (not new_axis))

    def laid_out(stack: Any) -> Any:
        (count, *shape), rows = stack.shape, moved(stack, 0, axis)
        if new_axis:
            return rows
        return rows.reshape((*shape[:axis], count * shape[axis], *shape[axis + 1 :]))

    return joined(list(map(laid_out, stacks)), axis)


@adapts("SequenceMap", to="scan")
def sequence_map(operands: list[Array], *, body: Subgraph, captured: int, outputs: int) -> Any:
    own = operands[: len(operands) - captured]
    are_mapped = [at == 0 or not is_tensor(x) for at, x in enumerate(own)] + [False] * captured
    count, *others = (TensorSequence.of(x).length for x in itertools.compress(own, are_mapped))
    if any(each != count for each in others):
        raise InvalidValue(f"Its sequences differ in length: {[count, *others]}.")

    def step(counter: Array, *given: Array) -> Any:
        pairs = zip(given[outputs:], are_mapped, strict=True)
        found = body(*(TensorSequence.of(x).at(counter) if maps else x for x, maps in pairs))
        return [True, *map(sequence_insert, given, found)]

    empty = [TensorSequence().packed()] * outputs
    return Loop(step, count, True, empty, operands).results(outputs)


@adapts("Optional")
def optional(x: Array | None = None, *, type: str = "") -> Any:
    return empty_optional() if x is None else x


@adapts("OptionalHasElement")
def optional_has_element(x: Array | None = None) -> Any:
    return np.array(x is not None and not is_empty_optional(x))


@adapts("OptionalGetElement")
def optional_get_element(x: Array) -> Any:
    if is_empty_optional(x):
        raise InvalidValue("The optional is empty.")
    return x
