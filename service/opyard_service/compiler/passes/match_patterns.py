"""Put a composite op in place of the primitives that spell it out, if a kernel claims that op."""

import collections
import copy
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opyard._array.array import Array
from opyard._core.dtypes import FLOAT32, FLOAT64, DType, kind_of, widened
from opyard._core.errors import InvalidCall
from opyard._core.schema import EXPANSION
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program, needed_for
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.terms import Bindings, Makers, Operand
from opyard_service.ir.value import Value
from opyard_service.ops.common import cast
from opyard_service.registry.op import Call, Match, Pattern
from opyard_service.registry.selection import Choice, Selector


def match_patterns(program: Program, selector: Selector) -> Program:
    """A pattern sees no node that must stay, and must leave none of its own work behind.
    The walk is backwards, so a `layer_norm` takes its bias, and attention its softmax."""
    program = within_regions(program, lambda region: match_patterns(region, selector))
    if not (patterns := _wanted(program, selector)):
        return program
    matcher, rebuilt, notes = _Matcher(program, selector, patterns), {}, list[str]()
    needed: set[Value | None] = set(program.outputs)
    for node in reversed(program.nodes):
        if needed.isdisjoint(node.outputs) and not node.has_effect:
            continue
        if found := next(matcher.rebuilt(node), None):
            call, rebuilt[node] = found
            notes.append(f"{call} was rebuilt from the ops that spell it out.")
        needed.update(x for each in (found[1].nodes if found else [node]) for x in each.inputs)
    return rewrite(program, rebuilt.get, notes=notes[::-1]).pruned() if notes else program


def _wanted(program: Program, selector: Selector) -> dict[str, list[Pattern]]:
    """By their roots, those that the program may hold, and whose op has a kernel."""
    snapshot, wanted = selector.snapshot, collections.defaultdict(list)
    ops = dict.fromkeys(node.call.op.key for node in program.nodes).keys()
    for root in ops:
        for pattern in snapshot.patterns.get(root, ()):
            kernels = snapshot.kernels.get(pattern.op.key, ()) if ops >= pattern.term.needs else ()
            if any(kernel.device == selector.device for kernel in kernels):
                wanted[root].append(pattern)
    return dict(wanted)


class _Matcher:
    def __init__(
        self, program: Program, selector: Selector, patterns: Mapping[str, Sequence[Pattern]]
    ) -> None:
        self._program, self._selector, self._patterns = program, selector, patterns
        free = (n for n in program.nodes if not _stays(selector.at(n).choose(n.call)))
        self._makers = {value: node for node in free for value in node.outputs}
        self._builder = Builder(selector.snapshot)
        self._calls: dict[tuple[Call, Hashable], Call] = {}

    @functools.cached_property
    def _readers(self) -> collections.Counter[Value]:
        read = (value for node in self._program.nodes for value in node.reads)
        return collections.Counter([*read, *self._program.outputs])

    def rebuilt(self, root: Node) -> Iterator[tuple[Call, Fragment]]:
        """16-bit floats count only if the code casts them to float32 and back, as the ops do.
        Otherwise each of its steps rounds."""
        is_cast = root.call.op.key == "astype"
        last = self._makers.get(next(root.reads) if is_cast else root.outputs[0])
        if last is None or last.call.op.key not in self._patterns:
            return
        dtype, inner = root.call.out.dtype, last.call.out.dtype
        if inner not in (FLOAT32, FLOAT64) or root.call.is_empty:
            return
        for pattern in self._patterns[last.call.op.key]:
            if widened(dtype) != inner and not (pattern.mixes_floats and dtype == FLOAT32):
                continue
            makers = Makers(self._makers.get, pattern.mixes_floats)
            for found in pattern.term.matches(Operand.of(last.outputs[0]), {}, makers):
                given = found if dtype == inner else _narrowed(found, dtype, makers)
                if given and (made := self._tried(pattern, given, root)):
                    yield made

    def _tried(self, pattern: Pattern, found: Bindings, root: Node) -> tuple[Call, Fragment] | None:
        builder, scope, matches = self._builder, Scope.of(root), list[Match]()

        def argument(bound: Any) -> Any:
            if not isinstance(bound, Value):
                return bound
            array = builder.as_arrays(bound)
            return cast(array, root.call.out.dtype) if pattern.mixes_floats else array

        def traced() -> Sequence[Array]:
            given = {name: argument(bound) for name, bound in found.items()}
            matches.extend(filter(None, [pattern.body(**given)]))
            return [each.result for each in matches]

        try:
            made = builder.fragment(scope, builder.trace, traced, (), {})
        except InvalidCall:  # the op does not take all that the matched code does
            return None
        if not (last := made.last) or made.mismatch(root):
            return None
        choice = self._selector.at(root).choose(last.call)
        if not (choice.claims and choice.kernel) or self._is_needed(root, made.nodes):
            return None
        if choice.kernel.published and self._selector.pin == EXPANSION:
            return None
        ((result, variant, corrected),) = matches
        if choice.kernel.is_built_in:
            varied = replace(last, call=self._as_variant(last.call, variant))
            made = Fragment([*made.nodes[:-1], varied], made.outputs)
        elif corrected:
            nodes, outputs = builder.fragment(
                scope, builder.trace, lambda: corrected(result), (), {}
            )
            made = Fragment([*made.nodes, *nodes], outputs)
        return last.call, made._replace(nodes=needed_for(made.outputs, made.nodes)).named_as(root)

    def _is_needed(self, root: Node, made: Sequence[Node]) -> bool:
        """Whether anything else reads a value on the way from the new nodes' inputs to `root`."""
        kept = {value for node in made for value in node.reads}
        inner = collections.Counter(self._reads_back_from(root, kept, set()))
        return any(count < self._readers[value] for value, count in inner.items())

    def _reads_back_from(self, node: Node, kept: set[Value], seen: set[Value]) -> Iterator[Value]:
        for value in node.reads:
            if value in kept or not (maker := self._makers.get(value)) or _is_cheap(maker, kept):
                continue
            yield value
            if value not in seen:
                seen.add(value)
                yield from self._reads_back_from(maker, kept, seen)

    def _as_variant(self, call: Call, variant: Hashable) -> Call:
        if (call, variant) not in self._calls:
            self._calls[call, variant] = varied = copy.copy(call)
            varied.variant = variant
        return self._calls[call, variant]


def _stays(choice: Choice) -> bool:
    """A measured kernel was timed beside its own op only, and not beside a larger one."""
    published = choice.kernel and choice.kernel.published
    return choice.pinned or (choice.claims and not (published and published.is_measured))


def _narrowed(found: Bindings, dtype: DType, makers: Makers) -> Bindings | None:
    """With the floats as they were before they were cast up from `dtype`, if all of them were."""
    floats = {
        name: value if value.spec.dtype == dtype else makers.cast_from(value)
        for name, value in found.items()
        if isinstance(value, Value) and kind_of(value.spec.dtype) == "f"
    }
    return found | floats if all(x and x.spec.dtype == dtype for x in floats.values()) else None


def _is_cheap(node: Node, kept: set[Value]) -> bool:
    """A cast of an input or of a length, which other code often shares."""
    is_cast = node.call.op.key in ("astype", "fit")
    return is_cast and all(value in kept or value.constant is not None for value in node.reads)
