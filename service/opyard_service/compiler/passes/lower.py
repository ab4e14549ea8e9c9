"""Apply the back end's adaptations, and expand what no kernel claims."""

from dataclasses import replace

from opyard._core.errors import InvalidCall, NotFound
from opyard._core.schema import EXPANSION
from opyard_service.compiler.passes.adapt import adapted
from opyard_service.compiler.passes.match_patterns import match_patterns
from opyard_service.compiler.passes.quantized_products import QuantizedProducts
from opyard_service.compiler.passes.simplify import simplify
from opyard_service.compiler.transforms.axes.derived import gets_axis_rule
from opyard_service.compiler.transforms.shard.composed import is_better_whole
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.registry.selection import Selector


def lower(
    program: Program,
    selector: Selector,
    builder: Builder,
    *,
    shards: bool = False,
    fuses: bool = False,
) -> Program:
    """`builder` made `program`, so new nodes get fresh names and can merge with equal old ones.
    With `shards`, the program goes on to the shard pass. If the plan `fuses`, a product of
    dequantized factors multiplies their integers."""
    lowering = _Lowering(selector, builder, shards, fuses)
    program = rewrite(program, lowering.rule, again=True, notes=lowering.notes)
    return within_regions(
        program, lambda x: lower(x, selector, builder, shards=shards, fuses=fuses)
    )


def require_pin_used(program: Program, selector: Selector, *, fuses: bool) -> None:
    """If the plan `fuses`, the pinned kernel's op may also be spelled out."""

    def uses_pin(each: Program) -> bool:
        return any(selector.choose(node.call).pinned for node in each.all_nodes())

    if selector.pin in (None, EXPANSION) or program.measures or uses_pin(program):
        return
    if not (fuses and uses_pin(match_patterns(simplify(program), selector))):
        nodes = program.all_nodes()
        kernels = (selector.snapshot.kernels.get(n.call.op.key, ()) for n in nodes)
        known = (
            ", ".join(sorted({kernel.pinned_name for group in kernels for kernel in group}))
            or "none"
        )
        raise NotFound(f"No op in this call has a kernel {selector.pin!r}. They have: {known}.")


class _Lowering:
    def __init__(self, selector: Selector, builder: Builder, shards: bool, fuses: bool) -> None:
        self._selector, self._builder, self._shards = selector, builder, shards
        self.notes: list[str] = []
        self._final: set[Node] = set()
        self._quantized = QuantizedProducts(selector, builder) if fuses else None

    def rule(self, node: Node) -> Fragment | None:
        if self._quantized is None:
            return self._lowered(node)
        made = self._quantized.rule(node) or self._lowered(node)
        self._quantized.note(node, (made or node).outputs)
        return made

    def _lowered(self, node: Node) -> Fragment | None:
        if node in self._final:
            return None
        if node.call.op.cpu_only and self._selector.device != "cpu" and not node.on_host:
            return Fragment([replace(node, on_host=True)], node.outputs)
        selector = self._selector.at(node)
        if not self._is_claimed(node, selector):
            made = adapted(node, "select", Scope.of(node), self._builder, selector, self.notes)
            if made := made or self._expanded(node):
                return made
        return self._without_headers(node)

    def _is_claimed(self, node: Node, selector: Selector) -> bool:
        is_forced = selector.pin == EXPANSION and node.call.op.key in selector.snapshot.expanders
        choice = selector.choose(node.call)
        is_claimed = choice.claims and not is_forced
        if self._shards and not choice.pinned:
            stays_whole = gets_axis_rule if is_claimed else is_better_whole
            return node.call.op.steers_sharding or stays_whole(node.call, selector.snapshot)
        return is_claimed

    def _without_headers(self, node: Node) -> Fragment | None:
        """The call has the spec of a header-only input, so nothing is computed or kept for it."""
        if not (headers := node.call.op.headers):
            return None
        inputs = [None if at in headers else value for at, value in enumerate(node.inputs)]
        self._final.add(final := replace(node, inputs=inputs))
        return Fragment([final], node.outputs)

    def _expanded(self, node: Node) -> Fragment | None:
        call = node.call
        expander = self._selector.snapshot.expanders.get(call.op.key)
        if expander is None:
            return None
        name = expander.body.__name__
        if unmet := expander.condition.first_unmet(self._selector.facts(call)):
            refusal: str | None = f"it needs {unmet}."
        else:
            try:
                made = self._builder.expansion(node)
            except InvalidCall as error:
                refusal = str(error)
            else:
                refusal = made.mismatch(node)
        if refusal:
            self.notes.append(f"{call} stays whole, and is not expanded by {name}: {refusal}")
            return None
        self.notes.append(f"{call} was expanded by {name}.")
        return made
