"""Inputs that become exact ties where an op rounds them, as 0.25 does in `round(x * 10)`."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from opyard._core.dtypes import HALVES, NDArray, kind_of, name_of
from opyard._core.errors import CALLER_ERRORS
from opyard._core.schema import EXPANSION
from opyard._core.spec import Spec
from opyard_service.compiler.passes.lower import lower
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.scenarios import Scenario
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot

_MOST_SCALES = 4
_TIES = np.arange(32) + 0.5
_ROUNDING = {"round", "floor", "ceil", "trunc"}
# Each keeps the scale of its first tensor, and adds little or no rounding.
_KEEPING = {"abs", "add", "astype", "broadcast_to", "clip", "max", "maximum", "min", "minimum"}
_KEEPING |= {"negative", "reshape", "subtract", "where"}


def scaled_ties(snapshot: Snapshot, scenario: Scenario) -> Iterator[values.Fill]:
    """Fills for each factor by which the op scales its input before it rounds."""
    scales = dict.fromkeys(_scales(_expanded(snapshot, scenario)))
    for scale in [each for each in scales if each != 1 and 0 < each < math.inf][:_MOST_SCALES]:
        yield values.Fill(functools.partial(_over_scale, scale), values.Kind.SCALED)
        if scale > 1:
            yield values.Fill(functools.partial(_up_to_scale, scale), values.Kind.TIED)


def _expanded(snapshot: Snapshot, scenario: Scenario) -> Sequence[Node]:
    call, builder = scenario.call, Builder(snapshot)
    given = zip(call.inputs, scenario.fixed, strict=True)
    inputs = [Value("input", spec, fixed) if spec else None for spec, fixed in given]
    with contextlib.suppress(*CALLER_ERRORS):  # the trial itself will meet the error
        made = builder.fragment(Scope(), builder.add, call.op, inputs, dict(call.attrs))
        program = Program(list(filter(None, inputs)), *made)
        return lower(program, Selector(snapshot, "cpu", pin=EXPANSION), builder).nodes
    return ()


def _scales(nodes: Sequence[Node]) -> Iterator[float]:
    """NaN for what is rounded after a sum or a function, whose last bit a kernel may choose."""
    scales: dict[Value, float] = {}

    def scale_of(value: Value) -> float:
        if value.constant is None or value.spec.shape or kind_of(value.spec.dtype) == "c":
            return scales.get(value, 1.0)
        # By way of its text, a float32 gives back the 0.1 that its author wrote.
        return abs(float(str(value.constant + 0)))

    for node in nodes:
        name, scale = node.call.op.name, math.nan
        reads = list(node.reads)[name == "where" :]
        operands = list(map(scale_of, reads))
        tensors = [scale_of(each) for each in reads if each.constant is None] or operands
        if name in _ROUNDING:
            yield operands[0]
        elif name == "multiply":
            scale = math.prod(operands)
        elif name == "divide" and operands[1]:
            scale = operands[0] / operands[1]
        elif name in _KEEPING and not any(map(math.isnan, tensors)):
            scale = tensors[0]
        scales |= dict.fromkeys(node.outputs, scale)


def _over_scale(scale: float, rng: np.random.Generator, spec: Spec) -> NDArray:
    """Ties that fall alike whether a kernel multiplies by the scale, divides by its reciprocal or
    works in a wider float. For a scale such as 255, none of those rounds down, so they cannot tell
    `roundf` from `rintf`. Then it gives the op's own ties."""
    if kind_of(spec.dtype) != "f":
        return values.halves(rng, spec)
    with np.errstate(all="ignore"):
        x, (up, down) = (_TIES / scale).astype(spec.dtype), _both_ways(scale, spec)
        is_tie = np.array([x * up, x / down, x / (1 / up), x * (1 / down)]) == _TIES
        is_exact = (x.astype(np.float64) * scale).round(12).round() == _TIES.round()
    is_shared = is_tie.all(axis=0) & is_exact
    # Every kernel works on 16-bit floats in a wider one.
    is_own = is_tie[:2].any(axis=0) & (is_exact | (name_of(spec.dtype) not in HALVES))
    ties = x[is_shared if is_shared[::2].any() else is_own]
    return _picked(np.concatenate([ties, -ties]), rng, spec)


def _up_to_scale(scale: float, rng: np.random.Generator, spec: Spec) -> NDArray:
    """For a quantiser that divides each row by its largest value, which here is the scale."""
    if kind_of(spec.dtype) != "f" or not spec.ndim:
        return values.halves(rng, spec)
    with np.errstate(all="ignore"):
        x, (up, down) = _TIES.astype(spec.dtype), _both_ways(scale, spec)
        rows = _picked(x[(x < up) & (x / up * up == x) & (x * down * up == x)], rng, spec)
    rows[..., :1], rows[..., 1:2] = up, 0
    return rows


def _both_ways(scale: float, spec: Spec) -> NDArray:
    return np.array([scale, 1 / scale]).astype(spec.dtype)


def _picked(choices: NDArray, rng: np.random.Generator, spec: Spec) -> NDArray:
    if not choices.size:
        return values.halves(rng, spec)
    return np.asarray(choices[rng.integers(0, choices.size, spec.shape)])
