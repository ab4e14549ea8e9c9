"""Let a float32 product read 16-bit weights as they are stored, and not a widened copy."""

from dataclasses import replace
from typing import Any

from opyard._array.array import Array
from opyard._core.dtypes import FLOAT32, HALVES, name_of
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.value import Value
from opyard_service.ops.matmul import matmul
from opyard_service.registry.declarations import EXPERIMENTAL
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector

_VIEWS = ("permute_dims", "matrix_transpose", "reshape")
_PRODUCTS = ("matmul", "conv")
_LARGE = 2**16  # elements


def with_vectors_as_rows(program: Program, selector: Selector) -> Program:
    """A vector times a large input of 16-bit floats goes to the tile, as a row does. Loops would
    widen each element twice, and fall behind memory."""
    program = within_regions(program, lambda region: with_vectors_as_rows(region, selector))
    if selector.device != "cpu" or not (widened := _widened(program)):
        return program
    builder, given = Builder(selector.snapshot, poll=selector.poll), set(program.inputs)
    for node in program.nodes:
        if node.call.op.key in _VIEWS and node.inputs[0] in given:
            given.update(node.outputs)

    def as_row(x1: Array, x2: Array) -> Any:
        return (x1[None] @ x2 if x1.ndim == 1 else x2[None] @ x1.mT).reshape(-1)

    def rule(node: Node) -> Fragment | None:
        if node.call.op is not matmul or sorted(x.ndim for x in node.call.given) != [1, 2]:
            return None
        matrix = max(node.reads, key=lambda value: value.spec.ndim)
        if matrix not in widened or widened[matrix][0].inputs[0] not in given:
            return None
        if matrix.spec.size < _LARGE or selector.at(node).choose(node.call).claims:
            return None
        return builder.fragment(Scope.of(node), builder.trace, as_row, node.inputs, {}).named_as(
            node
        )

    return rewrite(program, rule)


def read_narrow_weights(program: Program, selector: Selector) -> Program:
    """It comes late, since the factors of its products differ in dtype, as no others do."""
    program = within_regions(program, lambda region: read_narrow_weights(region, selector))
    if not (ways := _ways_from_casts(program, selector)):
        return program
    builder = Builder(selector.snapshot, poll=selector.poll)
    calls: dict[tuple[Call, str], Call] = {}

    def narrow(way: list[Node]) -> list[Value]:
        value = next(way[0].reads)
        for view in way[1:]:
            (value,) = builder.add(view.call.op, [value], view.call.attrs)
        return [value]

    def rule(node: Node) -> Fragment | None:
        if (way := ways.get(node.outputs[0]) if node.outputs else None) is None:
            return None
        views, (weight,) = builder.fragment(Scope.of(node), narrow, way)
        mixed = Call(
            node.call.op, [node.call[0], weight.spec, *node.call.inputs[2:]], node.call.attrs
        )
        call = calls.setdefault((node.call, name_of(weight.spec.dtype)), mixed)
        if not _packs(node, call, selector):
            return None
        product = replace(node, call=call, inputs=[node.inputs[0], weight, *node.inputs[2:]])
        return Fragment([*views, product], node.outputs)

    return rewrite(program, rule).pruned()


def casts_for_products(program: Program, selector: Selector) -> set[Node]:
    """Those that `read_narrow_weights` will leave with no reader."""
    ways = _ways_from_casts(program, selector)
    on_the_way = {node for way in ways.values() for node in way}
    read = set(program.outputs)
    for node in (each for each in program.nodes if ways and each not in on_the_way):
        is_product = node.call.op.key in _PRODUCTS and node.outputs[0] in ways
        read.update(x for at, x in enumerate(node.inputs) if x and not (is_product and at == 1))
    shared = {way[0] for way in ways.values() if any(x.outputs[0] in read for x in way)}
    return {way[0] for way in ways.values()} - shared


def _ways_from_casts(program: Program, selector: Selector) -> dict[Value, list[Node]]:
    """By a product's result: the cast that widens its right operand, and the views after that."""
    widened = _widened(program)
    return {
        node.outputs[0]: widened[node.inputs[1]]
        for node in (program.nodes if widened else ())
        if node.call.op.key in _PRODUCTS and node.inputs[1] in widened
        if _packs(node, node.call, selector)
    }


def _widened(program: Program) -> dict[Value | None, list[Node]]:
    """By a value: the cast from 16-bit floats that it comes from, and the views after that."""
    widened: dict[Value | None, list[Node]] = {}
    for node in program.nodes:
        call = node.call
        if call.op.key == "astype" and name_of(call[0].dtype) in HALVES:
            widened |= {node.outputs[0]: [node]} if call.out.dtype == FLOAT32 else {}
        elif call.op.key in _VIEWS and node.inputs[0] in widened:
            widened[node.outputs[0]] = [*widened[node.inputs[0]], node]
    return widened


def _packs(node: Node, call: Call, selector: Selector) -> bool:
    """Of the built-in kernels, those that take an epilogue are the CPU's tile. Winograd's, which
    is experimental, keeps transformed filters that need float32."""
    kernel = selector.at(node).choose(call).kernel
    is_tile = kernel and kernel.is_built_in and kernel.takes_epilogue
    return bool(kernel and is_tile and kernel.priority < EXPERIMENTAL)
