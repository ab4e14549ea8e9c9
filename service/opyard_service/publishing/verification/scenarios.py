"""Calls that cover what a kernel's condition admits: an op's samples, resized and varied."""

import contextlib
import enum
import itertools
import math
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opyard._core.dtypes import NAMES, NDArray, as_dtype
from opyard._core.errors import CALLER_ERRORS
from opyard._core.spec import Spec
from opyard_service.ir.examples import program_of
from opyard_service.publishing.verification.literals import literals_in_expression
from opyard_service.publishing.verification.templates import (
    axes_of,
    least_distinct,
    lengths_in,
    one_row,
    reranked,
    reshaped,
    specs_of,
    with_length,
)
from opyard_service.publishing.verification.traits import (
    broadcast_axes,
    is_filled,
    short_axes,
    traits_of,
)
from opyard_service.registry.conditions import Condition
from opyard_service.registry.facts import facts_of, facts_of_dtype
from opyard_service.registry.forms import LONG, Form, form_of
from opyard_service.registry.op import Call, Op, Sample
from opyard_service.registry.signatures import REQUIRED, Parameter
from opyard_service.registry.snapshot import Snapshot

USUAL_ELEMENTS = 2**21
MOST_ELEMENTS = 2**26
"""Only for a condition that admits nothing smaller."""

_SHORT = (0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33)
_LONG = (64, 67, 128, 129, 255, 256, 1000, 1024, 1031, 4096, 4099, 65_537, 2**20 + 7)
_DRAWS = 400
_ENOUGH_ADMITTED = 100
_CLIMBS = 6
_PATIENCE = 150  # steps of a climb that meet no further clause
_MOST_SQUASHED = 120
# Barely long, and long enough for rounding to add up. The second of each suits whole vectors.
_LONG_TIERS = ((LONG + 3, 2**17), (2**20 + 7, 2**20))
_LONG_BASES = 4
_MOST_VARIADIC = 4
# How many axes a sample gains. A climb goes further, since a rank that is nearer meets no more.
_NEAR_RANKS = (0, 0, 0, -1, 1, 2)
_FAR_RANKS = (*_NEAR_RANKS, -3, -2, 3, 4)
_WORDS = ("none", "tanh", "left", "right")  # that built-in ops take, and so a body may


class Depth(enum.IntEnum):
    """On how many sets of values a call is tried."""

    BRIEF = enum.auto()
    """It adds only a shape, which one set will show."""
    ROWS = enum.auto()
    """It adds a width, so it gets each kind of row."""
    FULL = enum.auto()


class Scenario(NamedTuple):
    call: Call
    fixed: Sequence[NDArray | None]
    """The inputs whose values matter, such as indices. The others are filled anew."""
    template: Sample
    lengths: Mapping[int, int]
    """What each length in the template became."""
    depth: Depth = Depth.FULL

    @property
    def size(self) -> int:
        return sum(spec.size for spec in (*self.call.given, *self.call.outputs))


class Scenarios:
    def __init__(
        self, snapshot: Snapshot, op: Op, condition: Condition, real: Sequence[Call]
    ) -> None:
        """`real` has calls that the kernel would get. The op's samples may be unlike them."""
        self._real = list({form_of(call).short: call for call in real if call.given}.values())
        self._snapshot, self._op, self._condition = snapshot, op, condition
        self._rng = random.Random(0)  # so that a kernel's verdict does not depend on luck
        named = [n for n in condition.constants if type(n) is int and 1 < n <= MOST_ELEMENTS]
        self._written = named
        computed = [n for n in literals_in_expression(condition.text) if 1 < n <= MOST_ELEMENTS]
        named = [*named, *(n for n in computed if n not in named)]
        self._named = [each for n in named for each in (n, n, n - 1, n + 1, 2 * n, 3 * n)]

    def by_form(self, examples: Iterable[Call]) -> dict[Form, list[Scenario]]:
        """Each list is smallest first, and each call in it has a trait that none before it has.

        A client's op only guesses at its samples, so the author's `examples` are added to them.
        """
        found: dict[Form, list[Scenario]] = {}
        seen: set[Hashable] = set()
        given = {form_of(call): call for call in examples if self._op.version and call.given}
        for dtype in filter(self._may_admit, self._op.dtypes):
            calls = [call for form, call in given.items() if form.dtypes[0] == dtype]
            calls += [call for call in self._real if facts_of(call)("dtype") == dtype]
            templates = self._templates(dtype) + list(map(_as_sample, calls))
            drawn = self._drawn(templates)
            # A condition may admit a call that broadcasts, and not the one that it is cut from.
            drawn += self._squashed([(each.template, each.lengths) for each in _fullest(drawn)])
            drawn += self._squashed([(each, least_distinct(each)) for each in templates])
            drawn += self._lengthened(_fullest(drawn))
            for scenario in sorted(drawn, key=_smallness):
                form = form_of(scenario.call).short
                traits = {(form, trait) for trait in traits_of(scenario.call)}
                patterns = {(form, each) for each in broadcast_axes(scenario.call)}
                if not seen >= traits | patterns:
                    depth = Depth.BRIEF if seen >= traits else Depth.FULL
                    found.setdefault(form, []).append(scenario._replace(depth=depth))
                    seen |= traits | patterns
        return found

    def admits(self, call: Call) -> bool:
        return not self._unmet(call)

    def resized(self, template: Sample, lengths: Mapping[int, int]) -> Scenario | None:
        """None, if the op or the condition does not take the result."""
        scenario = self._made(template, lengths)
        return scenario if scenario and self.admits(scenario.call) else None

    def with_defaults(self, scenario: Scenario, names: Iterable[str]) -> Scenario:
        """With each of these attributes left out, as far as the condition allows."""
        for name in names:
            given = self._by_name(scenario.template)
            given.pop(name, None)
            plainer = self.resized(Sample((), given), scenario.lengths)
            if plainer and form_of(plainer.call) == form_of(scenario.call):
                scenario = plainer
        return scenario

    def _unmet(self, call: Call) -> int:
        """How many clauses of the condition it fails."""
        return min(self._condition.count_unmet(facts_of(call, lone=each)) for each in (False, True))

    def _made(self, template: Sample, lengths: Mapping[int, int]) -> Scenario | None:
        try:
            sample = reshaped(template, lambda shape: [lengths.get(n, n) for n in shape])
            node = program_of(self._snapshot, self._op, sample).nodes[-1]
        except CALLER_ERRORS:
            return None
        if any(spec.weak for spec in node.call.given):
            return None
        became = {n: lengths.get(n, n) for n in lengths_in(template)}
        return Scenario(node.call, node.constants, template, became)

    def _by_name(self, template: Sample) -> dict[str, Any]:
        return dict(zip(self._op.signature.names, template.args, strict=False)) | template.kwargs

    def _may_admit(self, dtype: str) -> bool:
        """Bodies are slow to sample, so a dtype that the condition rules out is not tried."""
        return self._condition.first_unmet(facts_of_dtype(dtype)) is None

    def _templates(self, dtype: str) -> list[Sample]:
        samples = list(self._op.sample_rule(as_dtype(dtype))) if self._op.sample_rule else []
        if self._op.uses is None:
            return samples
        widened = {tuple(specs_of(each)): each for each in map(self._widened, samples)}
        return [*widened.values(), *(x for x in samples if tuple(specs_of(x)) not in widened)]

    def _widened(self, template: Sample) -> Sample:
        """With no length of 1 that the op does not need. A body's samples are guesses, and most of
        those that it takes are taken only because a 1 broadcasts."""
        for at, axis, length in list(axes_of(template)):
            used = lengths_in(template)
            for other in (max(used, default=1) + 1, *used) if length == 1 else ():
                with contextlib.suppress(*CALLER_ERRORS):
                    wider = with_length(template, at, axis, other)
                    program_of(self._snapshot, self._op, wider)
                    template = wider
                    break
        return template

    def _drawn(self, templates: Sequence[Sample]) -> list[Scenario]:
        for budget in (USUAL_ELEMENTS, MOST_ELEMENTS):
            drawn = [self.resized(each, {}) for each in templates]
            drawn += [self.resized(each, least_distinct(each)) for each in templates]
            drawn += [self.resized(each, one_row(each)) for each in templates]
            for number in range(_DRAWS if templates else 0):
                template = self._varied(templates[number % len(templates)], _NEAR_RANKS)
                drawn.append(self.resized(template, self._lengths(template, budget)))
            found = [each for each in drawn if each and each.size <= 4 * budget]
            if not any(is_filled(each.call) for each in found):
                starts = itertools.islice(itertools.cycle(templates), _CLIMBS)
                found += [each for start in starts for each in self._climbed(start, budget)]
            if found:
                return found + self._redrawn(found, budget)
        return []

    def _climbed(self, template: Sample, budget: int) -> Iterator[Scenario]:
        """Hill climbing, for a condition of so many clauses that no draw meets them all."""
        best, stalled = self._made(template, {}), 0
        fewest = self._unmet(best.call) if best else 0
        while best and (stalled := stalled + 1) <= _PATIENCE:
            each = self._neighbour(best, budget)
            if each is None or (unmet := self._unmet(each.call)) > fewest:
                continue
            if unmet < fewest:
                best, fewest, stalled = each, unmet, 0
            elif each.template is best.template and is_filled(each.call):
                best = each  # a bound on the size may need several lengths to shrink
            if not unmet:
                yield each

    def _neighbour(self, scenario: Scenario, budget: int) -> Scenario | None:
        """With one other length, or with other attributes, ranks and inputs."""
        rng, template, lengths = self._rng, scenario.template, dict(scenario.lengths)
        if lengths and rng.random() < 0.5:
            pool = rng.choice([_SHORT, _LONG, self._written or _LONG, self._named or _LONG])
            lengths[rng.choice(list(lengths))] = rng.choice(pool)
        else:
            template = self._varied(template, _FAR_RANKS)
        each = self._made(template, lengths)
        is_affordable = each and math.prod(each.lengths.values()) <= budget
        return each if each and is_affordable and each.size <= 4 * budget else None

    def _redrawn(self, found: Sequence[Scenario], budget: int) -> list[Scenario]:
        """A condition that fixes ranks admits few draws, so those few are resized again."""
        templates = itertools.cycle(each.template for each in _fullest(found))
        more = itertools.islice(templates, max(_ENOUGH_ADMITTED - len(found), 0))
        drawn = (self.resized(each, self._lengths(each, budget)) for each in more)
        return [each for each in drawn if each and each.size <= 4 * budget]

    def _squashed(self, bases: Sequence[tuple[Sample, Mapping[int, int]]]) -> list[Scenario]:
        """The first call of each combination of ranks, with each axis of each input cut to 1 in
        turn. Resizing keeps equal lengths equal, so it never makes an input broadcast."""
        firsts: dict[tuple[int, ...], tuple[Sample, Mapping[int, int]]] = {}
        for base in bases:
            firsts.setdefault(tuple(spec.ndim for spec in specs_of(base[0])), base)
        tries = (
            self.resized(with_length(template, at, axis, 1), lengths)
            for ranks, (template, lengths) in firsts.items()
            for at, axis, length in axes_of(template)
            if length > 1 and len(ranks) > 1
        )
        return list(filter(None, itertools.islice(tries, _MOST_SQUASHED)))

    def _lengthened(self, drawn: Sequence[Scenario]) -> list[Scenario]:
        """The long calls that the draws missed. A kernel is given none unless it passed one."""
        groups: dict[Form, list[Scenario]] = {}
        for each in drawn:
            # A call on 0-d tensors has no length to stretch.
            if is_filled(each.call) and each.lengths:
                groups.setdefault(form_of(each.call).short, []).append(each)
        found: list[Scenario] = []
        for (form, group), tier in itertools.product(groups.items(), _LONG_TIERS):
            tries = (
                self.resized(each.template, {**each.lengths, length: long})
                for long in tier
                for each in group[:_LONG_BASES]
                for length in each.lengths
            )
            fitting = (
                each
                for each in itertools.chain(sorted(group, key=_smallness), tries)
                if each and form_of(each.call) == form.long and each.size <= 4 * USUAL_ELEMENTS
                if min(tier) <= max(spec.size for spec in each.call.given) < 8 * min(tier)
            )
            found += itertools.islice(fitting, 1)
        return found

    def _lengths(self, template: Sample, budget: int) -> dict[int, int]:
        """Equal lengths stay equal. Their product, which bounds the work, stays within budget."""
        rng, old = self._rng, lengths_in(template)
        if len(self._written) >= len(old) > 1 and rng.random() < 0.2:  # as in x.shape == (16, 48)
            start = rng.randint(0, len(self._written) - len(old))
            in_order = dict.fromkeys(n for x in specs_of(template) for n in x.shape if n > 1)
            if math.prod(written := self._written[start:][: len(old)]) <= budget:
                return dict(zip(in_order, written, strict=True))
        longest = 2 ** rng.uniform(0, math.log2(budget) + 2)
        # A condition on several lengths is seldom met unless they all come from it.
        pools: list[Sequence[int]] = [self._named] if self._named and rng.random() < 0.3 else []
        is_named, lengths = bool(pools), {}
        for length in rng.sample(old, len(old)):
            if not is_named:
                pools = [[length], _SHORT, _LONG, _LONG[-6:], self._named or _LONG]
            fitting = [n for n in rng.choice(pools) if n <= min(longest, budget)] or [length]
            lengths[length] = rng.choice(fitting)
            budget //= max(lengths[length], 1)
        return lengths

    def _varied(self, template: Sample, ranks: Sequence[int]) -> Sample:
        """With other attributes, ranks and inputs, and other dtypes if the condition names any."""
        rng, signature = self._rng, self._op.signature
        given = self._by_name(template)
        for each in signature.attributes:
            if rng.random() < 0.5:
                choices = list(self._alternatives(each, given.get(each.name, each.default)))
                given |= {each.name: rng.choice(choices)} if choices else {}
        dtypes = [each for each in self._condition.constants if each in NAMES]
        for name, value in given.items():
            if isinstance(value, Spec) and f"{name}.dtype" in self._condition.names and dtypes:
                given[name] = Spec(value.shape, rng.choice([value.dtype, *dtypes]))
        for each in signature.parameters:
            value = given.get(each.name)
            if isinstance(value, Spec) and each.optional and rng.random() < 0.3:
                given[each.name] = None
            elif isinstance(value, list) and value and isinstance(value[0], Spec):
                given[each.name] = (value * _MOST_VARIADIC)[: rng.randint(1, _MOST_VARIADIC)]
        return reranked(Sample((), given), rng.choice(ranks))

    def _alternatives(self, attribute: Parameter, value: Any) -> Iterator[Any]:
        if attribute.type == "Bool":
            yield not value
        elif attribute.type in ("Axis", "Axes"):
            yield from (0, 1, -1, -2)
        elif attribute.type == "Int" and type(value) is int:
            yield from (value - 1, value + 1, 2 * value, 1)
        elif attribute.type == "Float":
            yield from (2 * (value or 1.0), (value or 1.0) / 2, (value or 0.0) + 1)
        elif attribute.type in ("Ints", "Floats") and isinstance(value, list | tuple):
            yield from (value[::-1], [each + 1 for each in value])
        elif attribute.type == "Shape" and attribute.default is not REQUIRED:  # as a stride is
            yield from (attribute.default, 1, 2, 3)
        elif attribute.type == "Str" and self._op.uses:
            yield from _WORDS
        kinds = {"Int": (int,), "Float": (int, float), "Str": (str,)}.get(attribute.type, ())
        yield from (x for x in self._condition.constants if type(x) in kinds and x not in NAMES)


def _as_sample(call: Call) -> Sample:
    pairs = zip(call.inputs, call.scalars, strict=True)
    inputs = [spec if number is None or (spec and spec.ndim) else number for spec, number in pairs]
    return Sample(tuple(call.op.arrange(inputs)), call.attrs)


def _smallness(scenario: Scenario) -> tuple[int, int]:
    return scenario.size, sum(scenario.lengths.values())


def _fullest(scenarios: Iterable[Scenario]) -> list[Scenario]:
    return sorted(scenarios, key=lambda each: (short_axes(each.call), each.size))
