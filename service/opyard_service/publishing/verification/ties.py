"""Inputs that become exact ties where an op rounds or compares, as 0.25 does in `round(x * 10)`."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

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
_COMPARISONS = {"equal", "not_equal", "greater", "greater_equal", "less", "less_equal"}
# Each keeps the scale of its first tensor, and adds little or no rounding.
_KEEPING = {"abs", "add", "astype", "broadcast_to", "clip", "max", "maximum", "min", "minimum"}
_KEEPING |= {"reshape", "subtract", "where"}


class _Affine(NamedTuple):
    """A value as `scale * x + offset` of an input `x`. The scale is NaN after a sum or a function,
    whose last bit a kernel may choose."""

    scale: float = 1.0
    offset: float = 0.0


def scaled_ties(snapshot: Snapshot, scenario: Scenario) -> Iterator[values.Fill]:
    """Fills for each way in which the op scales or shifts its input before it rounds, and for the
    numbers that it compares its input with."""
    nodes = _expanded(snapshot, scenario)
    known = _affine_values(nodes)
    rounded = (known[next(x.reads)] for x in nodes if x.call.op.name in _ROUNDING)
    affine = [each for each in dict.fromkeys(rounded) if 0 < abs(each.scale) < math.inf]
    scales = [each for each in dict.fromkeys(abs(x.scale) for x in affine) if each != 1]
    for scale in scales[:_MOST_SCALES]:
        yield values.Fill(functools.partial(_over_scale, scale), values.Kind.SCALED)
        if scale > 1:
            yield values.Fill(functools.partial(_up_to_scale, scale), values.Kind.TIED)
    for shifted in [each for each in affine if each.offset][:_MOST_SCALES]:
        yield values.Fill(functools.partial(_shifted, shifted), values.Kind.SCALED)
    if thresholds := sorted(set(_thresholds(nodes, known))):
        yield values.Fill(functools.partial(_around, thresholds), values.Kind.TIED)


def _expanded(snapshot: Snapshot, scenario: Scenario) -> Sequence[Node]:
    call, builder = scenario.call, Builder(snapshot)
    given = zip(call.inputs, scenario.fixed, strict=True)
    inputs = [Value("input", spec, fixed) if spec else None for spec, fixed in given]
    with contextlib.suppress(*CALLER_ERRORS):  # the trial itself will meet the error
        made = builder.fragment(Scope(), builder.add, call.op, inputs, dict(call.attrs))
        program = Program(list(filter(None, inputs)), *made)
        return lower(program, Selector(snapshot, "cpu", pin=EXPANSION), builder).nodes
    return ()


def _number(value: Value) -> float | None:
    if value.constant is None or value.spec.shape or kind_of(value.spec.dtype) == "c":
        return None
    # By way of its text, a float32 gives back the 0.1 that its author wrote.
    return float(str(value.constant + 0))


def _affine_values(nodes: Sequence[Node]) -> Mapping[Value, _Affine]:
    known: dict[Value, _Affine] = collections.defaultdict(_Affine)
    for node in nodes:
        name, found = node.call.op.name, _Affine(math.nan)
        reads = list(node.reads)[name == "where" :]
        numbers = list(map(_number, reads))
        tensors = [known[x] for x, n in zip(reads, numbers, strict=True) if n is None]
        first, by = next(iter(tensors), found), next((n for n in numbers if n is not None), None)
        if name in ("multiply", "divide"):
            pairs = zip(reads, numbers, strict=True)
            a, b = (known[x].scale if n is None else n for x, n in pairs)
            scale = a * b if name == "multiply" else a / b if b else math.nan
            keeps_offset = by is not None and first.offset and (name == "multiply" or numbers[1])
            found = _Affine(scale, first.offset * scale / first.scale if keeps_offset else 0.0)
        elif name == "negative" or (name == "subtract" and numbers[0] is not None):
            found = _Affine(-first.scale, (by or 0.0) - first.offset)
        elif name in ("add", "subtract") and by is not None:
            found = _Affine(first.scale, first.offset + (by if name == "add" else -by))
        elif name in _KEEPING and not any(math.isnan(each.scale) for each in tensors):
            found = first
        known |= dict.fromkeys(node.outputs, found if found.scale else _Affine(math.nan))
    return known


def _thresholds(nodes: Sequence[Node], known: Mapping[Value, _Affine]) -> Iterator[float]:
    """Those that every float holds exactly, so that `x > 0.1` and `x > 0.1f` stay the same."""
    for node in (each for each in nodes if each.call.op.name in _COMPARISONS):
        for tensor, other in itertools.permutations(node.reads):
            if (number := _number(other)) and known[tensor] == _Affine():
                yield from [number] * (abs(number) < 2**24 and (number * 2**10).is_integer())


def _around(thresholds: Sequence[float], rng: np.random.Generator, spec: Spec) -> NDArray:
    with np.errstate(all="ignore"):
        choices = np.outer([1, -1, 0.5, 2], thresholds).ravel().astype(spec.dtype)
    return _picked(choices[np.isfinite(choices)], rng, spec)


def _shifted(affine: _Affine, rng: np.random.Generator, spec: Spec) -> NDArray:
    """Ties that fall alike whether a kernel scales or shifts first, or works in a wider float."""
    if kind_of(spec.dtype) != "f":
        return values.halves(rng, spec)
    (scale, offset), ties = affine, np.concatenate([_TIES, -_TIES])
    with np.errstate(all="ignore"):
        x, (up, down) = ((ties - offset) / scale).astype(spec.dtype), _both_ways(scale, spec)
        after, before = np.array([offset, offset / scale]).astype(spec.dtype)
        ways = [x * up + after, x / down + after, (x + before) * up, (x + before) / down]
        wide = x.astype(np.float64)
        is_exact = [(wide * a + b).round() == ties.round() for a, b in (affine, (up, after))]
    return _picked(x[(np.array(ways) == ties).all(axis=0) & np.all(is_exact, axis=0)], rng, spec)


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
