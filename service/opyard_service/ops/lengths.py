"""The ops through which lengths and tensors meet."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._core.dtypes import BOOL, INT64, DType
from opyard._core.spec import Spec
from opyard_service.ir.builder import internal_call, recording_builder
from opyard_service.ir.value import Value
from opyard_service.ops.common import BUILTINS, uncast
from opyard_service.ops.gradients import pulled_back
from opyard_service.registry.op import Sample, sample
from opyard_service.registry.signatures import Axis, Header, Internal


@BUILTINS.op(no_grad=True)
def length(x: Header, axis: Axis = 0) -> Spec:
    """The length of an axis, which promotes as a Python int does. In a graph, it may stand wherever
    an attribute takes an integer."""
    normalize_axis_index(axis, x.ndim)
    return Spec((), INT64, weak=True)


@BUILTINS.function("length")
def known_length(x: Array, axis: int = 0) -> Any:
    """It is a constant from the start, so that it can decide shapes."""
    return recording_builder().array(x.shape[normalize_axis_index(axis, x.ndim)])


BUILTINS.expander(length)(known_length)


@length.samples
def length_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 4), dtype), -1)
    yield sample(Spec((0,), dtype))


@BUILTINS.op(internal=True, has_effect=True, no_grad=True)
def measure(x: Spec, symbols: Internal) -> Spec:
    """Give the elements of `x` to these symbols, for the rest of the call."""
    return Spec((0,), BOOL)


@BUILTINS.op(internal=True, variadic_output=True, takes_wanted=True, promote=uncast)
def replanned(inputs: list[Spec], recipe: Internal) -> list[Spec]:
    """Run a recipe, by a plan that suits the lengths which it finds in its data."""
    return list(recipe.outputs)


@replanned.gradient
def replanned_gradient(
    g: list[Array], out: list[Array], inputs: list[Array], *, recipe: Any, wanted: list[int]
) -> Any:
    given = [Value("gradient/out", Spec.of(each)) for each in g]

    def backward() -> Any:
        as_arrays = recording_builder().as_arrays
        sources = as_arrays([recipe.inputs[at] for at in wanted])
        return pulled_back(recipe.code(), as_arrays(given), sources)

    outputs = [Spec.of(inputs[at]) for at in wanted]
    reverse = replace(recipe, inputs=[*recipe.inputs, *given], code=backward, outputs=outputs)
    found = dict(zip(wanted, internal_call(replanned, *inputs, *g, recipe=reverse), strict=True))
    return list(map(found.get, range(len(inputs))))
