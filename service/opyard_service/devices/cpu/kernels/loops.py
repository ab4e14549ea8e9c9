"""The kernel that runs a generated loop nest."""

from opyard._core.lengths import Interval, deferred, least
from opyard_service.codegen.arrangement import arranged
from opyard_service.codegen.c import KEPT, render
from opyard_service.codegen.lowering import lower_to_loops
from opyard_service.codegen.schedule import schedule
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.launch import Launch, Native, Site

ADDS_PER_NANOSECOND = 8
_BYTES_PER_NANOSECOND = 16


def loop_nest(site: Site, cores: Cores) -> Launch:
    node, (nest, geometry, faults, in_place, cost) = site.node, lower_to_loops(site)
    has_sweeps = bool(nest.has_rows and schedule(nest, keeps=KEPT).kept)
    arrangement = arranged(nest, geometry, cores.threads, has_sweeps=has_sweeps, cost=cost)
    rendered = render(nest, arrangement.form, len(node.inputs) + len(node.outputs))
    moved = sum(value.spec.nbytes for value in (*node.reads, *node.outputs))
    elements = geometry.row_count * geometry.row_length
    work = elements * cost // ADDS_PER_NANOSECOND
    work += least(moved, 16 * elements) // _BYTES_PER_NANOSECOND
    units, parts, *_ = arrangement.shares
    threads = least(cores.threads, units * parts)
    partials = rendered.partial_bytes and rendered.partial_bytes * _cut_tasks(units, parts)
    return Launch(
        Native(rendered.source, "kernel", rendered.params(arrangement, geometry), work, threads),
        scratch=threads * rendered.thread_bytes(geometry) + partials,
        in_place=in_place,
        faults=faults,
    )


@deferred(Interval(0))
def _cut_tasks(units: int, parts: int) -> int:
    return units * parts if parts > 1 else 0
