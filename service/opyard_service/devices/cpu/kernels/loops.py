"""The kernel that runs a generated loop nest."""

from opyard._core.lengths import least
from opyard_service.codegen.c import render
from opyard_service.codegen.nest import lower_to_loops
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.launch import Launch, Native, Site

ADDS_PER_NANOSECOND = 8
_BYTES_PER_NANOSECOND = 16


def loop_nest(site: Site, cores: Cores) -> Launch:
    node, lowered = site.node, lower_to_loops(site)
    geometry = lowered.geometry
    rendered = render(lowered.nest, len(node.inputs) + len(node.outputs))
    moved = sum(value.spec.nbytes for value in (*node.reads, *node.outputs))
    elements = geometry.row_count * geometry.row_length
    work = elements * lowered.cost // ADDS_PER_NANOSECOND
    work += least(moved, 16 * elements) // _BYTES_PER_NANOSECOND
    # Threads never share a row that is reduced.
    threads = least(cores.threads, geometry.row_count) if rendered.reduces else cores.threads
    return Launch(
        Native(rendered.source, "kernel", rendered.params(geometry), work, threads),
        scratch=threads * rendered.scratch_bytes(geometry),
        in_place=lowered.in_place,
        faults=lowered.faults,
    )
