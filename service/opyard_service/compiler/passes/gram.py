"""Compute a large `x @ x.T` as the symmetric product that it is, with half the arithmetic."""

from opyard._core.dtypes import FLOAT64
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.value import Value
from opyard_service.ops.matmul import gram, matmul
from opyard_service.registry.selection import Selector

_LEAST_SIDE, _LEAST_DEPTH = 512, 256
"""Below these, our own tile and its fused epilogue are as fast."""


def find_gram_matrices(program: Program, selector: Selector) -> Program:
    builder = Builder(selector.snapshot, poll=selector.poll)
    transposes: set[frozenset[Value | None]] = set()

    def rule(node: Node) -> Fragment | None:
        if _is_transpose(node):
            transposes.add(frozenset([node.inputs[0], node.outputs[0]]))
        if node.call.op is not matmul or frozenset(node.inputs) not in transposes:
            return None
        if not _is_worth_it(node, selector.at(node)):
            return None
        return builder.fragment(Scope.of(node), builder.add, gram, node.inputs[:1], {}).named_as(
            node
        )

    def within(program: Program) -> Program:
        return within_regions(rewrite(program, rule).pruned(), within)

    has_doubles = any(
        x.call.op is matmul and x.call.out.dtype == FLOAT64 for x in program.all_nodes()
    )
    return within(program) if has_doubles and selector.device == "cpu" else program


def _is_transpose(node: Node) -> bool:
    call = node.call
    if call.op.name not in ("permute_dims", "matrix_transpose") or call.out.ndim != 2:
        return False
    axes = call.attrs.get("axes")
    return axes is None or axes[0] % 2 == 1


def _is_worth_it(node: Node, selector: Selector) -> bool:
    """BLAS sums in the dtype itself, so only doubles do not drift. Someone's own choice of a kernel
    stays."""
    x = node.call[0]
    if x.dtype != FLOAT64 or x.shape[0] < _LEAST_SIDE or x.shape[1] < _LEAST_DEPTH:
        return False
    kernel = selector.choose(node.call).kernel
    return bool(kernel and kernel.is_built_in) and not selector.pin
