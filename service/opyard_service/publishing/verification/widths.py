"""Calls at the widths where a kernel may take another path: models' own, and those in its text."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from opyard._core.dtypes import kind_of
from opyard_service.native.code import Code
from opyard_service.publishing.verification.literals import (
    literals_in_expression,
    literals_in_source,
)
from opyard_service.publishing.verification.scenarios import (
    USUAL_ELEMENTS,
    Depth,
    Scenario,
    Scenarios,
)
from opyard_service.publishing.verification.templates import specs_of
from opyard_service.publishing.verification.traits import is_filled, short_axes
from opyard_service.registry.conditions import Condition
from opyard_service.registry.facts import attribute_of
from opyard_service.registry.forms import form_of

MODEL_WIDTHS = (
    *(32, 64, 80, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1000, 1024, 1280, 1536, 2048),
    *(2560, 3072, 4096, 5120, 8192, 11008, 14336, 32000, 50257),
)
PAST_16_BITS = 70_001
"""Far enough that a sum shows the terms which an index of 16 bits gets wrong."""
MOST_LITERALS = 32
"""Of a source, and as many of a condition. Each is tried with both of its neighbours."""

_MOST_BASES = 3
_CHEAP_ELEMENTS = 2**19
_FEW = (3, 5, 2, 4)


class Widths:
    def __init__(self, scenarios: Scenarios, code: Code, when: Condition) -> None:
        self._scenarios = scenarios
        launch = [code.grid or "", code.block] if code.device == "cuda" else []
        written = literals_in_expression(";".join([when.text, *launch]))
        found = [
            [n for n in literals if 1 < n <= USUAL_ELEMENTS]
            for literals in (written, literals_in_source(code.source))
        ]
        self._literals = {n for literals in found for n in literals[:MOST_LITERALS]}
        self._named = {n + step for n in self._literals for step in (-1, 0, 1)} - {1}
        self.left_out = len({n for literals in found for n in literals} - self._named)
        """How many literals are past the bound."""

    def around(self, drawn: Sequence[Scenario]) -> list[Scenario]:
        """Calls of the same form as `drawn`, with each width on each axis. Smallest first."""
        filled = [each for each in drawn if each.lengths and is_filled(each.call)]
        least = min((each.size for each in filled), default=0)
        found: dict[Hashable, Scenario] = {}
        for base in self._bases(filled):
            for width in sorted(self._named.union(MODEL_WIDTHS)):
                for each in self._at(base, width, max(_CHEAP_ELEMENTS, 2 * least)):
                    key = (*each.call.inputs, repr(each.call.attrs))
                    found[key] = max(found.get(key, each), each, key=lambda one: one.depth)
            for each in self._at(base, PAST_16_BITS, _CHEAP_ELEMENTS):
                key = (*each.call.inputs, repr(each.call.attrs))
                found.setdefault(key, each._replace(depth=Depth.BRIEF))
                if far := _with_far_indices(each):
                    found["far", key] = far
        return sorted(found.values(), key=lambda each: each.size)

    def _bases(self, drawn: Sequence[Scenario]) -> list[Scenario]:
        """A call with default attributes, and a few with another axis or method. Floats keep their
        defaults, since a huge `eps` would hide a wrong variance."""
        plainest = sorted(drawn, key=_plainness)
        usual = [self._scenarios.with_defaults(each, each.call.attrs) for each in plainest[:1]]
        bases: dict[str, Scenario] = {}
        for each in (*usual, *plainest):
            names = [name for name in each.call.attrs if name not in _floats(each)]
            bases.setdefault(repr([attribute_of(each.call, name) for name in names]), each)
        chosen = list(bases.values())[:_MOST_BASES]
        return [self._scenarios.with_defaults(each, _floats(each)) for each in chosen]

    def _at(self, base: Scenario, width: int, small: int) -> Iterator[Scenario]:
        """A call has at most `small` elements, unless the width is that of its rows or a literal,
        and the condition admits no such call."""
        is_named, last = width in self._named, _row_length(base)
        large = max(4 * USUAL_ELEMENTS, small)
        for length in base.lengths:
            is_row = length == last
            tries = (
                self._like(base, rest | {length: width}, most)
                for most in ((small, large) if is_row or width in self._literals else (small,))
                for rest in _rests(base, length, width)
            )
            if each := next(filter(None, tries), None):
                has_rows = is_row or (is_named and each.size <= _CHEAP_ELEMENTS)
                yield each._replace(depth=Depth.ROWS if has_rows else Depth.BRIEF)
        if width in self._literals:
            # It may be a count of all the elements, or the side of a tile.
            if each := self._like(base, dict.fromkeys(base.lengths, 1) | {last: width}, large):
                yield each._replace(depth=Depth.ROWS)
            if each := self._like(base, dict.fromkeys(base.lengths, width), small):
                yield each._replace(depth=Depth.BRIEF)

    def _like(self, base: Scenario, lengths: dict[int, int], most: int) -> Scenario | None:
        each = self._scenarios.resized(base.template, lengths)
        if each and each.size <= most and form_of(each.call).short == form_of(base.call).short:
            return each
        return None


def _with_far_indices(scenario: Scenario) -> Scenario | None:
    """Drawn integers are small, or else out of any range. These reach along the whole long axis."""
    call, fixed, rng = scenario.call, list(scenario.fixed), np.random.default_rng(0)
    indices = [
        at
        for at, spec in enumerate(call.inputs)
        if spec and kind_of(spec.dtype) in "iu" and spec.dtype.itemsize > 2
        if at not in call.op.headers and (fixed[at] is None or at == call.op.checked_input)
    ]
    if not indices or len(call.given) < 2:
        return None
    for at in indices:
        far = rng.integers(PAST_16_BITS // 2, PAST_16_BITS, call[at].shape, call[at].dtype)
        far.reshape(-1)[:1], fixed[at] = PAST_16_BITS - 1, far
    return scenario._replace(fixed=fixed, depth=Depth.BRIEF)


def _plainness(scenario: Scenario) -> tuple[int, ...]:
    """A matrix comes first, since it has several rows and few axes to try."""
    rank = max(spec.ndim for spec in scenario.call.given)
    return abs(rank - 2), -len(scenario.lengths), short_axes(scenario.call), scenario.size


def _floats(scenario: Scenario) -> list[str]:
    return [name for name, value in scenario.call.attrs.items() if isinstance(value, float)]


def _row_length(base: Scenario) -> int:
    """Which of the template's lengths the last axis of the leading input has."""
    return next(n for spec in specs_of(base.template) for n in spec.shape[::-1] if n > 1)


def _rests(base: Scenario, length: int, width: int) -> Iterator[dict[int, int]]:
    """What the other lengths may be, best first. The later ones are for narrow conditions."""
    others = {old: new for old, new in base.lengths.items() if old != length}
    yield {old: _FEW[at % len(_FEW)] for at, old in enumerate(others)}
    for old, new in others.items():  # as many elements as the base has
        if width != base.lengths[length]:
            yield others | {old: math.ceil(new * base.lengths[length] / width)}
    yield others
    yield dict.fromkeys(others, 2)
    yield (ones := dict.fromkeys(others, 1))
    yield from (ones | {old: width} for old in others)  # for a condition that wants a square
