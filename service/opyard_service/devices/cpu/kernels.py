"""The CPU's kernels, declared for every op from the op's own rules."""

import functools
from collections.abc import Iterable

import numpy as np

from opyard_service.codegen.c import render
from opyard_service.codegen.nest import lower_to_loops
from opyard_service.devices.cpu import attention, blas, conv, deep, matmul
from opyard_service.devices.cpu.columns import OF_COLUMNS, column_sums
from opyard_service.devices.views import view
from opyard_service.registry.declarations import GENERATED, OPTIMIZED, Declaration, Library, planner
from opyard_service.registry.launch import Launch, Native, Site
from opyard_service.registry.op import Op

# A small call by itself goes to NumPy, and waits for no compiler.
_WORTH_COMPILING = "(size >= 65536 or not lone)"
_WORTH_TILING = "(out.size * k >= 1048576 or not lone)"
# Packing all of a long table would copy it to read it a few times.
_IS_NO_TABLE = "(k < 16384 or k < 16 * max(m, n)) and (m < 16384 or n > 16)"
_WORTH_PACKING = f"({_IS_NO_TABLE} or {deep.WHEN} or not lone)"
_ADDS_PER_NANOSECOND = 8
_BYTES_PER_NANOSECOND = 16


def cpu_kernels(
    declarations: Iterable[Declaration], *, threads: int, vector_bytes: int, no_compiler: str | None
) -> Library:
    library = Library()
    on_cpu = functools.partial(planner, library, device="cpu")
    generated = functools.partial(
        on_cpu, priority=GENERATED, compiles=True, unavailable=no_compiler
    )
    ending = functools.partial(generated, takes_epilogue=True)

    def numpy(site: Site) -> Launch:
        call = site.node.call
        return Launch(blas.with_threads(call.reference(np), call, threads))

    def loops(site: Site) -> Launch:
        return _loops(site, threads)

    def columns(site: Site) -> Launch:
        return column_sums(site, threads=threads)

    def packed(site: Site) -> Launch:
        build = conv.packed_conv if site.node.call.op.name == "conv" else matmul.packed_matmul
        return build(site, vector_bytes=vector_bytes, threads=threads)

    def tiled(site: Site) -> Launch:
        return attention.tiled_attention(site, vector_bytes=vector_bytes, threads=threads)

    for op in (each for each in declarations if isinstance(each, Op)):
        if op.view:
            on_cpu(op.name)(view)
        elif op.reference_kernel:
            on_cpu(op.name)(numpy)
        if op.loop_rule:
            generated(op.name, when=f"dtype not in complexes and fusible and {_WORTH_COMPILING}")(
                loops
            )
        if op.name == "fused":
            generated(op.name, when=_WORTH_COMPILING)(loops)
        if op.name == "sum":
            generated(op.name, when=f"{OF_COLUMNS} and {_WORTH_COMPILING}")(columns)
        if op.name == "matmul":
            ending(op.name, when=f"{matmul.WHEN} and {_WORTH_TILING} and {_WORTH_PACKING}")(packed)
        if op.name == "conv":
            # At this priority the op is not expanded.
            ending(op.name, when=f"{conv.WHEN} and {_WORTH_TILING}", priority=OPTIMIZED)(packed)
        if op.name == "attention":
            when = f"{attention.WHEN} and (out.size * keys >= 1048576 or not lone)"
            generated(op.name, when=when, priority=OPTIMIZED)(tiled)
    return library


def _loops(site: Site, threads: int) -> Launch:
    node, lowered = site.node, lower_to_loops(site)
    geometry = lowered.geometry
    rendered = render(lowered.nest, len(node.inputs) + len(node.outputs))
    moved = sum(value.spec.nbytes for value in (*node.reads, *node.outputs))
    elements = geometry.row_count * geometry.row_length
    work = elements * lowered.cost / _ADDS_PER_NANOSECOND
    work += min(moved, 16 * elements) / _BYTES_PER_NANOSECOND
    # Threads never share a row that is reduced.
    team = min(threads, geometry.row_count) if rendered.reduces else threads
    return Launch(
        Native(rendered.source, "kernel", rendered.params(geometry), work, team),
        scratch=team * rendered.scratch_bytes(geometry),
        in_place=lowered.in_place,
        faults=lowered.faults,
    )
