"""The packed matmul's way with a long summed axis: how it is cut into bands for `split_k.c`."""

from opyard_service.codegen.geometry import round_up
from opyard_service.devices.cpu.kernels.factors import Factors
from opyard_service.devices.cpu.kernels.tile import tiled_launch, tiling_of
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.conditions import Condition
from opyard_service.registry.facts import facts_of
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call

_LEAST_DEPTH = 16_384
# Under this a panel is mostly padding, and over it a band's sums leave the L2 cache.
_LEAST_SIDE, _MOST_SIDE = 32, 512
_SLICE_BYTES = 32_768  # of one panel, which then stays in the L1 cache

WHEN = (
    f"x1.ndim == x2.ndim == 2 and k >= {_LEAST_DEPTH} "
    f"and {_LEAST_SIDE} <= min(m, n) and max(m, n) <= {_MOST_SIDE}"
)
_CONDITION = Condition(WHEN)


def splits_k(call: Call) -> bool:
    return not _CONDITION.first_unmet(facts_of(call))


def split_k_matmul(site: Site, cores: Cores) -> Launch:
    call, threads = site.node.call, cores.threads
    (m, k), n = call[0].shape, call.out.shape[1]
    (row_stride, left_step), (right_step, column_stride) = site.strides[:2]
    tiling = tiling_of(Factors.of(call), cores.registers, "split_k.c")
    depth = min(_SLICE_BYTES // (tiling.panel * tiling.itemsize), tiling.depth)
    rows, columns = round_up(m, tiling.panel), round_up(n, tiling.panel)
    scratch = rows * columns * (tiling.itemsize + 8) + (rows + columns) * depth * tiling.itemsize
    product = (k, depth, threads, scratch, m, row_stride, left_step, n, column_stride, right_step)
    muladds = rows * k * columns
    return tiled_launch(
        site, tiling, "multiply", product, muladds=muladds, threads=threads, scratch=scratch
    )
