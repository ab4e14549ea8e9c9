"""Put a composite op in place of the primitives that spell it out, if a kernel claims that op."""

import collections
import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from opyard._array.array import Array
from opyard._core.errors import InvalidCall
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program, needed_for
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call, Pattern
from opyard_service.registry.selection import Selector


def match_patterns(program: Program, selector: Selector) -> Program:
    """A pattern sees no node that a kernel claims, and must leave none of its own work behind."""
    program = within_regions(program, lambda region: match_patterns(region, selector))
    patterns = selector.snapshot.patterns
    if not any(node.call.op.key in patterns for node in program.nodes):
        return program
    matcher, notes = _Matcher(program, selector), list[str]()

    def first_match(node: Node) -> Fragment | None:
        for pattern in patterns.get(node.call.op.key, ()):
            if made := matcher.tried(pattern, node):
                notes.append(f"{made.nodes[-1].call} was rebuilt from the ops that spell it out.")
                return made
        return None

    matched = rewrite(program, first_match, notes=notes)
    return matched.pruned() if notes else program


class _Matcher:
    def __init__(self, program: Program, selector: Selector) -> None:
        self._program, self._selector = program, selector
        unclaimed = (n for n in program.nodes if not selector.at(n).choose(n.call).claims)
        self._builder = Builder(selector.snapshot, known=unclaimed)
        self._calls: dict[tuple[Call, Hashable], Call] = {}

    @functools.cached_property
    def _readers(self) -> collections.Counter[Value]:
        read = (value for node in self._program.nodes for value in node.reads)
        return collections.Counter([*read, *self._program.outputs])

    def tried(self, pattern: Pattern, root: Node) -> Fragment | None:
        builder, variants = self._builder, []

        def traced(result: Array) -> Sequence[Array]:
            found = pattern.body(result)
            variants.append(found and found.variant)
            return [found.result] if found else []

        try:
            made = builder.fragment(Scope.of(root), builder.trace, traced, root.outputs[:1], {})
        except InvalidCall:  # the op does not take all that the matched code does
            return None
        made = made._replace(nodes=needed_for(made.outputs, made.nodes))
        if not (last := made.last) or not self._selector.at(root).choose(last.call).claims:
            return None
        if made.mismatch(root) or self._is_needed(root, made.nodes):
            return None
        last = replace(last, call=self._as_variant(last.call, *variants))
        return made._replace(nodes=[*made.nodes[:-1], last]).named_as(root)

    def _is_needed(self, root: Node, made: Sequence[Node]) -> bool:
        """Whether anything else reads a value on the way from the new nodes' inputs to `root`."""
        kept = {value for node in made for value in node.reads}
        inner = collections.Counter(self._reads_back_from(root, kept, set()))
        return any(count < self._readers[value] for value, count in inner.items())

    def _reads_back_from(self, node: Node, kept: set[Value], seen: set[Value]) -> Iterator[Value]:
        for value in node.reads:
            if value not in kept and (maker := self._builder.maker(value)):
                yield value
                if value not in seen:
                    seen.add(value)
                    yield from self._reads_back_from(maker, kept, seen)

    def _as_variant(self, call: Call, variant: Hashable) -> Call:
        if (call, variant) not in self._calls:
            self._calls[call, variant] = varied = copy.copy(call)
            varied.variant = variant
        return self._calls[call, variant]
