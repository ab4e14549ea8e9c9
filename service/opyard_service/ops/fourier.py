"""The discrete Fourier transform."""

from collections.abc import Iterator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._dtypes import COMPLEXES, FLOAT64, DType, as_dtype, kind_of, result_type
from opyard._errors import InvalidValue
from opyard._spec import Spec
from opyard_service.ops.common import BUILTINS
from opyard_service.registry.call import Call
from opyard_service.registry.op import Sample, sample
from opyard_service.registry.rules import AxisRule, all_but
from opyard_service.registry.signatures import Axis


def _to_complex(call: Call) -> list[DType | None]:
    """As NumPy's transforms promote."""
    dtype = call[0].dtype
    return [result_type(dtype if kind_of(dtype) in "fc" else FLOAT64, as_dtype("complex64"))]


@BUILTINS.op(dtypes=COMPLEXES, promote=_to_complex, non_contiguous=True, cpu_only=True)
def dft(x: Spec, axis: Axis = -1, *, inverse: bool = False) -> Spec:
    """The Fourier transform along `axis`. The inverse divides by the length."""
    if not x.shape[normalize_axis_index(axis, x.ndim)]:
        raise InvalidValue(f"The axis {axis} of {x} is empty.")
    return Spec.of(x)


@dft.reference
def dft_reference(xp: Any, x: Any, *, out: Any, axis: int, inverse: bool) -> None:
    out[...] = (xp.fft.ifft if inverse else xp.fft.fft)(x, axis=axis)


@dft.axes
def dft_axes(call: Call) -> AxisRule:
    return AxisRule((all_but(call[0], call.attrs["axis"]),))


@dft.samples
def dft_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 19), dtype))
    yield sample(Spec((16, 3), dtype), axis=0, inverse=True)
    yield sample(Spec((0, 4), dtype))
