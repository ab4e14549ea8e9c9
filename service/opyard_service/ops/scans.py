"""Running sums and products."""

import functools
from collections.abc import Iterator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._dtypes import DType
from opyard._errors import InvalidValue
from opyard._spec import Spec
from opyard_service.ops.common import BUILTINS
from opyard_service.ops.reductions import accumulator, to_requested_dtype, total_dtype
from opyard_service.registry.call import Call
from opyard_service.registry.op import Sample, sample
from opyard_service.registry.rules import AxisRule, all_but
from opyard_service.registry.signatures import Axis


def _scanned(x: Spec, axis: Axis | None = None, dtype: DType | None = None) -> Spec:
    if axis is None and x.ndim != 1:
        raise InvalidValue("An axis must be given, unless x has just one.")
    normalize_axis_index(axis or 0, x.ndim)
    return Spec(x.shape, dtype or total_dtype(x.dtype))


def _reference(name: str, xp: Any, x: Any, *, out: Any, axis: int | None, **_: Any) -> None:
    out[...] = getattr(xp, name)(x, axis=axis or 0, dtype=accumulator(out.dtype))


def _other_axes(call: Call) -> AxisRule:
    return AxisRule((all_but(call[0], call.attrs["axis"] or 0),))


def _samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 19), dtype), axis=-1)
    yield sample(Spec((7, 4), dtype), axis=0)
    yield sample(Spec((9,), dtype))
    yield sample(Spec((3, 0), dtype), axis=1)


for _name, _numpy, _doc in (
    ("cumulative_sum", "cumsum", "The running sum along `axis`."),
    ("cumulative_prod", "cumprod", "The running product along `axis`."),
):
    BUILTINS.op(
        _name,
        doc=_doc,
        promote=to_requested_dtype,
        non_contiguous=True,
        reference_kernel=functools.partial(_reference, _numpy),
        axis_rule=_other_axes,
        sample_rule=_samples,
    )(_scanned)
