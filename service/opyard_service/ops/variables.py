"""Writing to a resident array."""

from collections.abc import Iterator
from typing import Any

from opyard._array.array import Array
from opyard._core.dtypes import DType
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Mutable


def _numbers_follow(call: Call) -> list[DType | None]:
    return [None, call[0].dtype if call[1].weak else call[1].dtype]


@BUILTINS.op(promote=_numbers_follow)
def assign(variable: Mutable, value: Spec) -> Spec:
    """Give a resident array a new value, and return that. Later nodes read the new value."""
    if Spec.of(value) != Spec.of(variable):
        raise InvalidValue(f"A variable of {variable} cannot take the value {value}.")
    return Spec.of(variable)


@BUILTINS.expander(assign)
def the_new_value(variable: Array, value: Array) -> Any:
    """The write itself is made when the whole call has succeeded."""
    return value


@assign.samples
def assign_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 2), dtype), Spec((3, 2), dtype))
