"""Apply the back end's adaptations, and expand what no kernel claims."""

from collections.abc import Sequence
from dataclasses import replace

from opyard._core.errors import Error, InvalidCall, NotFound, Rejected
from opyard._core.schema import EXPANSION
from opyard_service.compiler.passes.adapt import adapted, spec_mismatch
from opyard_service.compiler.transforms.shard.composed import can_be_split, is_better_whole
from opyard_service.ir.builder import MAX_DEPTH, Builder
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.selection import Selector


def lower(
    program: Program, selector: Selector, builder: Builder, *, shards: bool = False
) -> Program:
    """`builder` made `program`, so new nodes get fresh names and can merge with equal old ones.
    With `shards`, the program goes on to the shard pass."""
    builder.folding = False
    lowering = _Lowering(selector, builder, shards)
    for node in program.nodes:
        try:
            lowering.visit(node, depth=0)
        except Error as error:
            error.context.setdefault("node", node.origin or "")
            raise
    return program.rebuilt(lowering.nodes, lowering.replacements, lowering.notes)


def require_pin_used(program: Program, selector: Selector) -> None:
    is_pinned = any(selector.choose(node.call).pinned for node in program.nodes)
    if selector.pin not in (None, EXPANSION) and not (is_pinned or program.measures):
        kernels = (selector.snapshot.kernels.get(n.call.op.key, ()) for n in program.nodes)
        known = (
            ", ".join(sorted({kernel.pinned_name for group in kernels for kernel in group}))
            or "none"
        )
        raise NotFound(f"No op in this call has a kernel {selector.pin!r}. They have: {known}.")


def _without_headers(node: Node) -> Node:
    """The call has the spec of a header-only input, so nothing is computed or kept for it."""
    if not (headers := node.call.op.headers):
        return node
    inputs = [None if at in headers else value for at, value in enumerate(node.inputs)]
    return replace(node, inputs=inputs)


class _Lowering:
    def __init__(self, selector: Selector, builder: Builder, shards: bool) -> None:
        self._shards = shards
        self._selector = selector
        self._builder = builder
        self.nodes: list[Node] = []
        self.replacements: dict[Value, Value] = {}
        self.notes: list[str] = []

    def visit(self, node: Node, depth: int, *, on_host: bool = False) -> None:
        node = node.rewired(self.replacements)
        if on_host or (node.call.op.cpu_only and self._selector.device != "cpu"):
            node = replace(node, on_host=True)
        builder, selector = self._builder, self._selector.at(node)
        builder.origin, builder.label, builder.nodes = node.origin, node.label, []
        is_forced = selector.pin == EXPANSION and node.call.op.key in selector.snapshot.expanders
        choice = selector.choose(node.call)
        is_claimed = choice.claims and not is_forced
        if self._shards and not choice.pinned:
            stays_whole = can_be_split if is_claimed else is_better_whole
            is_claimed = node.call.op.steers_sharding or stays_whole(node, selector.snapshot)
        outputs = None if is_claimed else self._rewritten(node, selector)
        if outputs is None:
            self.nodes.append(_without_headers(node))
            return
        if depth == MAX_DEPTH:
            raise Rejected(f"The expansion of {node.call} leads back to itself.")
        for each in builder.nodes:
            self.visit(each, depth + 1, on_host=node.on_host)
        for old, new in zip(node.outputs, outputs, strict=True):
            self.replacements[old] = self.replacements.get(new, new)

    def _rewritten(self, node: Node, selector: Selector) -> Sequence[Value] | None:
        outputs = adapted(node, "select", self._builder, selector, self.notes)
        return outputs or self._expanded(node)

    def _expanded(self, node: Node) -> Sequence[Value] | None:
        call = node.call
        expander = self._selector.snapshot.expanders.get(call.op.key)
        if expander is None:
            return None
        name = expander.body.__name__
        if unmet := expander.condition.first_unmet(self._selector.facts(call)):
            refusal: str | None = f"it needs {unmet}."
        else:
            try:
                outputs = self._builder.expand(node) or ()
            except InvalidCall as error:
                refusal = str(error)
            else:
                refusal = spec_mismatch(outputs, node)
        if refusal:
            self.notes.append(f"{call} stays whole, and is not expanded by {name}: {refusal}")
            return None
        self.notes.append(f"{call} was expanded by {name}.")
        return outputs
