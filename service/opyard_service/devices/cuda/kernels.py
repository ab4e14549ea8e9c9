"""The GPU's kernels, declared for every op from the op's own rules. Planning them needs no CUDA."""

import functools
from collections.abc import Iterable
from typing import Any

from opyard_service.codegen.cuda import render
from opyard_service.codegen.lowering import lower_to_loops
from opyard_service.codegen.tiling import tile
from opyard_service.devices.common_kernels import CONTROL, view
from opyard_service.devices.cuda import matmul
from opyard_service.devices.cuda.patches import patches
from opyard_service.registry.declarations import GENERATED, Declaration, Library, planner
from opyard_service.registry.launch import VECTOR_BYTES, Launch, Queued, Site
from opyard_service.registry.op import Op


def cuda_kernels(declarations: Iterable[Declaration], *, unavailable: str | None) -> Library:
    library = Library()
    on_gpu = functools.partial(
        planner, library, device="cuda", is_built_in=True, unavailable=unavailable
    )
    generated = functools.partial(on_gpu, priority=GENERATED)
    for op in (each for each in declarations if isinstance(each, Op) and not each.cpu_only):
        if op.view:
            on_gpu(op.name, name="cuda_view", takes_lengths=True)(view)
        elif build := CONTROL.get(op.name):
            on_gpu(op.name, name=f"cuda_{build.__name__}", takes_lengths=True)(build)
        elif op.reference_kernel:
            on_gpu(op.name)(cupy)
        if op.loop_rule:
            generated(op.name, when="fusible")(cuda_loops)
        if op.name == "fused":
            generated(op.name)(cuda_loops)
        if op.name == "matmul":
            generated(op.name, when=matmul.WHEN, beats_loops=True)(matmul.cublas)
            when = f"dtype == 'float32' and {matmul.WHEN}"
            rounding = functools.partial(on_gpu, op.name, when=when, beats_loops=True)
            rounding(priority=GENERATED + 1, precision="tf32")(matmul.tf32)
            rounding(priority=GENERATED + 2, precision="bfloat16")(matmul.cublas_bfloat16)
        if op.name in ("unfold", "fold"):
            generated(op.name)(patches)
        if op.name in ("to_host", "to_device"):
            on_gpu(op.name)(memcpy)
    return library


def cupy(site: Site) -> Launch:
    def run(*arrays: Any) -> None:
        from opyard_service.devices.cuda import namespace

        site.node.call.reference(namespace)(*arrays)

    return Launch(run)


def cuda_loops(site: Site) -> Launch:
    node, lowered = site.node, lower_to_loops(site)
    alignments = [*site.alignments, *[VECTOR_BYTES] * len(node.outputs)]
    tiling = tile(lowered.nest, lowered.geometry, alignments)
    grid, scratch = render(tiling, lowered.geometry, len(alignments))
    # One part of a split row could overwrite what another has yet to read.
    in_place = () if tiling.is_split else lowered.in_place
    return Launch(grid, scratch=scratch, in_place=in_place, faults=lowered.faults)


def memcpy(site: Site) -> Launch:
    nbytes = site.node.call.out.nbytes
    return Launch(Queued(lambda gpu, at: gpu.copy(at[1], at[0], nbytes, gpu.stream)))
