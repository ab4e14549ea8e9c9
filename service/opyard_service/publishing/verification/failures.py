"""Telling a kernel's author what it did wrong, and on which input."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray, bytes_of, widened
from opyard_service.publishing.verification.judge import Inputs, Mismatch
from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Call, Op

_UNWRITTEN = "wrote nothing, or copied what lies outside an input,"
_DRIFT = 0.02  # the largest error that rounding in a long sum explains


class Trial(NamedTuple):
    call: Call
    inputs: Inputs


class Failure(Exception):
    def __init__(self, trial: Trial, fault: str, error: float = math.inf) -> None:
        call, inputs = trial
        attrs = "".join(f", {name}={value!r}" for name, value in call.attrs.items())
        names = [each.name for each in call.op.schema.inputs]
        shown = [
            f"\n  {names[min(at, len(names) - 1)]} = {_shown(array)}"
            for at, array in enumerate(inputs)
            if array is not None
        ]
        self.summary = f"on {call}{attrs}: it {fault}."
        self.is_drift = error < _DRIFT and form_of(call).is_long
        self.is_hang = "did not return" in fault
        super().__init__(f"The kernel fails {self.summary}{''.join(shown)}")


def unwritten(mask: NDArray, at: int) -> str:
    return f"{_UNWRITTEN} at {list(_first(mask))} of out[{at}]"


def described(
    op: Op,
    mismatch: Mismatch,
    actual: Sequence[NDArray],
    expected: Sequence[NDArray],
    *,
    poison: int,
    has_references: bool,
) -> str:
    at, wrong = mismatch
    index = _first(wrong)
    found = np.array(actual[at][index])
    is_poison = found.itemsize > 1 and (bytes_of(found) == poison).all()
    did = _UNWRITTEN if is_poison else f"gave {found}"
    advice = ""
    if op.uses is not None and np.isfinite(found) and not np.isfinite(expected[at][index]):
        advice = ". If the op's body overflows here, register a stable body first"
    elif op.version and op.uses is None and has_references:
        advice = ", going by the op's earlier kernels or their cases. Give cases to overrule those"
    return (
        f"{did} at {list(index)} of out[{at}], where {expected[at][index]} is right. "
        f"{wrong.sum():,} of {wrong.size:,} elements are wrong{advice}"
    )


def _first(mask: NDArray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _shown(array: NDArray) -> str:
    """With enough digits to repeat the failure."""
    wide = array.astype(widened(array.dtype))
    text = np.array2string(wide, sys.maxsize, threshold=24, separator=", ", floatmode="unique")
    return " ".join(text.split())
