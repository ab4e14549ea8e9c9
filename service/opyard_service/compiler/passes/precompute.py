"""Take out of a program whatever depends only on a model's weights, to be computed once."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from opyard._core.dtypes import NDArray
from opyard._core.spec import Spec
from opyard._core.wire.literals import exact_repr
from opyard_service.compiler.passes.narrow_weights import casts_for_products
from opyard_service.ir.binding import is_open
from opyard_service.ir.program import Node, Program
from opyard_service.ir.streams import SEED
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector

MOST_GROWTH = 4
"""Of a node's outputs over its inputs: as much as from int8 to float32, but no broadcast."""
MOST_NODES = 64

Compute: TypeAlias = Callable[[Call, Sequence[Any]], list[NDArray]]
Read: TypeAlias = Callable[[str, Spec], NDArray]


@dataclass(frozen=True, eq=False)
class Weight:
    """A stored array, or with `node` one that is computed from others."""

    digest: str
    spec: Spec
    node: Node | None = None
    inputs: Mapping[Value, "Weight"] | None = None
    output: int = 0
    cost: int = 0
    """How many nodes `array` runs."""

    @property
    def is_seed(self) -> bool:
        """Then it is not stored, and each call brings its own."""
        return self.digest == SEED

    def array(self, read: Read, compute: Compute) -> NDArray:
        """`read` gives a stored array."""
        if self.node is None or self.inputs is None:
            return read(self.digest, self.spec)
        arrays = {value: weight.array(read, compute) for value, weight in self.inputs.items()}
        given = [value and arrays.get(value, value.constant) for value in self.node.inputs]
        return compute(self.node.call, given)[self.output]


def precompute(
    program: Program, stored: Mapping[str, Value], selector: Selector
) -> tuple[Program, list[Weight]]:
    """The weights that the rest still reads become its last inputs, after the seed if it reads
    that. `stored` is by digest."""
    weights = {value: Weight(digest, value.spec) for digest, value in stored.items()}
    weights.pop(seed := stored.get(SEED), None)  # type: ignore[arg-type]
    stay = casts_for_products(program, selector) if stored else set()
    for node in program.nodes if stored else ():
        if node not in stay and _is_worthwhile(node, weights, selector):
            weights |= _derived(node, weights)
    needed: set[Value] = set(program.outputs)
    kept: list[Node] = []
    for node in reversed(program.nodes):
        # A view costs nothing, and would be a second copy. Its kernel reads it by its strides.
        is_taken_out = node.outputs[0] in weights and not node.call.op.view
        if not (is_taken_out or needed.isdisjoint(node.outputs)) or node.has_effect:
            needed.update(node.reads)
            needed.difference_update(node.outputs)
            kept.append(node)
    read = {seed: Weight(SEED, seed.spec)} if seed and seed in needed else {}
    read |= {value: weight for value, weight in weights.items() if value in needed}
    count = sum(weight.node is not None for weight in read.values())
    notes = [f"{count} values depend only on weights, and are computed once."] * bool(count)
    rest = program.rebuilt(kept[::-1], {}, notes)
    return replace(rest, inputs=[*program.inputs, *read]), list(read.values())


def _is_worthwhile(node: Node, weights: Mapping[Value, Weight], selector: Selector) -> bool:
    """Only in a model. The constants of another op are often its caller's, and change."""
    known = [weights[value] for value in dict.fromkeys(node.reads) if value in weights]
    if node.label is None or any(v not in weights and v.constant is None for v in node.reads):
        return False
    if is_open(node):
        return False
    given, made = (sum(v.spec.nbytes for v in side) for side in (node.reads, node.outputs))
    return (
        node.call.op.reference_kernel is not None
        and not selector.at(node).choose(node.call).claims
        and made <= MOST_GROWTH * given
        and sum(weight.cost for weight in known) < MOST_NODES
    )


def _derived(node: Node, weights: Mapping[Value, Weight]) -> dict[Value, Weight]:
    """Equal work has one digest, so the plans for all shapes share its result."""
    inputs = {value: weights[value] for value in node.reads if value in weights}
    sources = [
        inputs[value].digest if value in inputs else constant is not None and constant.tobytes()
        for value, constant in zip(node.inputs, node.constants, strict=True)
    ]
    work = exact_repr((node.call.op.key, node.call.attrs, node.call.inputs, sources))
    digest = hashlib.sha256(work.encode()).hexdigest()
    cost = 1 + sum(weight.cost for weight in inputs.values())
    return {
        value: Weight(f"{digest}/{at}", value.spec, node, inputs, at, cost)
        for at, value in enumerate(node.outputs)
    }
