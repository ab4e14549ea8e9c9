"""Values that are known when planning. Their integers may be symbolic, and are then objects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opyard._core.dtypes import BOOL, INT64, DType, NDArray, kind_of
from opyard._core.lengths import is_supposed, is_symbolic, structure
from opyard._core.spec import Spec
from opyard._core.wire.tensors import from_numbers
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call

MAX_FOLDED_ELEMENTS = 64


class Constants:
    """Equal constants are one Value."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}

    def of(self, array: NDArray, *, weak: bool = False, dtype: DType = INT64) -> Value:
        """`dtype` is for an array of objects."""
        if array.dtype == object and not is_symbolic(array.tolist()):
            array = array.astype(dtype)
        is_plain = array.dtype != object
        dtype = array.dtype if is_plain else dtype
        key = (dtype, array.shape, array.tobytes() if is_plain else structure(array.tolist()), weak)
        if key not in self._values:
            name = "constant" if array.ndim else str(array) if is_plain else repr(array.item())
            self._values[key] = Value(name, Spec(array.shape, dtype, weak=weak), array)
        return self._values[key]

    def of_numbers(self, numbers: Any) -> Value:
        """A Python number, or lists of them."""
        if is_symbolic(numbers):
            return self.of(as_objects(numbers), weak=True)
        is_list = isinstance(numbers, list | tuple)
        return self.of(from_numbers(numbers) if is_list else np.array(numbers), weak=True)

    def folded(
        self, call: Call, inputs: Sequence[Value | None], most: float = MAX_FOLDED_ELEMENTS
    ) -> list[Value] | None:
        """The outputs, if they can be had now and have no more than `most` elements each."""
        if not call.op.reference_kernel or any(v and v.constant is None for v in inputs):
            return None
        if any(type(x.size) is not int or x.size > most for x in call.outputs):
            return None
        arrays = [value.constant if value else None for value in inputs]
        if is_symbolic(call.attrs):
            return None
        has_lengths = any(each is not None and each.dtype == object for each in arrays)
        if (found := _on_lengths(call, arrays) if has_lengths else call.computed(arrays)) is None:
            return None
        pairs = zip(found, call.outputs, strict=True)
        return [self.of(array, weak=spec.weak, dtype=spec.dtype) for array, spec in pairs]


def as_objects(integers: Any) -> NDArray:
    """An integer, or a flat list of them. NumPy's own conversion would fix the symbolic ones."""
    is_list = isinstance(integers, list | tuple)
    array = np.empty(len(integers) if is_list else 1, object)
    for at, each in enumerate(integers if is_list else [integers]):
        array[at] = each
    return array if is_list else array.reshape(())


def _on_lengths(call: Call, arrays: Sequence[Any]) -> list[NDArray] | None:
    """Python's integers neither wrap nor divide by zero, so those cases are left to a kernel."""
    specs = [*call.given, *call.outputs]
    if not call.op.folds_lengths or any(kind_of(spec.dtype) not in "bi" for spec in specs):
        return None

    def held_as(dtype: DType) -> Any:
        return bool if dtype == BOOL else object

    given = [each if each is None else each.astype(held_as(each.dtype)) for each in arrays]
    try:
        found = call.computed(given, allocate=lambda shape, dtype: np.empty(shape, held_as(dtype)))
    except ZeroDivisionError:
        return None
    for array, spec in zip(found, call.outputs, strict=True):
        edge = math.inf if spec.dtype == BOOL else 2 ** (8 * spec.dtype.itemsize - 1)
        if not all(is_supposed(each) or -edge <= each < edge for each in array.ravel().tolist()):
            return None
    return found
