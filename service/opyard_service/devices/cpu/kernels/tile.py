"""What the kernels that are built on `tile.h` share: their tiling, and how they end."""

import functools
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from opyard._core.lengths import Interval, deferred, same
from opyard_service.codegen import scalars
from opyard_service.codegen.arrangement import in_order
from opyard_service.codegen.c import PRELUDE, render
from opyard_service.codegen.geometry import ceil_div, round_up
from opyard_service.codegen.lowering import lower_to_loops
from opyard_service.devices.cpu.kernels.factors import Factors
from opyard_service.devices.cpu.kernels.loops import ADDS_PER_NANOSECOND
from opyard_service.devices.cpu.machine import Registers
from opyard_service.ir.strides import contiguous_strides
from opyard_service.registry.launch import ConstantBuffer, Launch, Native, Site

POSITIVE = Interval(1)
ROWS = 6  # of a tile, which is two or four vectors wide: that fills the registers
PASSES_PER_CARRY = 32  # then partial sums move into doubles, so that a long k does not drift
ROW_PADDING = 16  # elements between rows in scratch, so that they fall in different cache sets
TASKS_PER_THREAD = 4

_MULADDS_PER_NANOSECOND = 30
_HEADERS = ("vectors.h", "factors.h", "tile.h")
_ENDING_WORDS = 4
_MOST_ALIKE = 63


class RegisterTile(NamedTuple):
    source: str
    lanes: int
    panel: int
    """The columns of a tile."""
    depth: int
    """How many words of k one pass takes."""
    itemsize: int
    group: int
    """The factors in a word."""


@functools.cache
def tiling_of(
    factors: Factors,
    registers: Registers,
    *files: str,
    widest_panel: int = 64,
    depth_bytes: int = 1536,
) -> RegisterTile:
    """`depth_bytes` are those of k in one pass, so that a panel's part stays in the cache."""
    itemsize, result = factors.itemsize, factors.result
    lanes, depth = registers.nbytes // itemsize, depth_bytes // itemsize
    vectors = min(registers.number // 8, widest_panel // lanes)
    folder = resources.files(__package__)
    lines = [
        # Here alone a multiply and an add may fuse, which no result's exactness depends on.
        '#pragma GCC optimize("fp-contract=fast")',
        # On Arm, GCC would load a step's every operand first, and run out of registers.
        '#pragma GCC optimize("no-schedule-insns")',
        "#pragma STDC FP_CONTRACT ON",
        PRELUDE,
        f"typedef {scalars.stored_type(factors.x)} stored;",
        f"typedef {scalars.stored_type(result)} result;",
        f"typedef {scalars.value_type(result)} real;",
        f"typedef int{8 * itemsize}_t bits;",
        f"#define LOAD(x) {scalars.loaded(factors.x, '(x)')}",
        f"#define STORE(x) {scalars.stored(result, '(x)')}",
        *factors.definitions(),
        f"#define VECTOR_BYTES {registers.nbytes}",
        f"#define EACH_LANE(f, x) {', '.join(f'f({lane}, x)' for lane in range(lanes))}",
        f"enum {{ VECTORS = {vectors}, ROWS = {ROWS}, DEPTH = {depth} }};",
        f"enum {{ CARRY = {PASSES_PER_CARRY} }};\n",
        *(folder.joinpath(name).read_text() for name in (*_HEADERS, *files)),
    ]
    return RegisterTile("\n".join(lines), lanes, vectors * lanes, depth, itemsize, factors.group)


@deferred(POSITIVE)
def even_part(length: int, most: int, unit: int = 1) -> int:
    """A multiple of `unit` that cuts `length` into nearly equal parts of about `most` or less."""
    return round_up(ceil_div(length, ceil_div(length, most)), unit)


def tiled_launch(
    site: Site,
    tiling: RegisterTile,
    entry: str,
    params: Sequence[int],
    *,
    muladds: int,
    threads: int,
    scratch: int,
    shared_scratch: int = 0,
    constant: ConstantBuffer | None = None,
) -> Launch:
    """`params` follow the `Ending` of tile.h, and `scratch` is a thread's. What they share
    follows theirs.

    An epilogue is a library of its own, so that all share one compile of the tile, and so that
    its multiplies and adds never fuse.
    """
    node = site.node
    tensors = len(node.inputs) + len(node.outputs)
    params = (0, _ENDING_WORDS + len(params), tensors, _alike(site), *params)
    native = Native(tiling.source, entry, params, muladds // _MULADDS_PER_NANOSECOND, threads)
    scratch = threads * scratch + shared_scratch
    if node.call.epilogue is None:
        return Launch(native, scratch, constant)
    lowered = lower_to_loops(site)
    arrangement = in_order(lowered.nest, lowered.geometry)
    rendered = render(lowered.nest, arrangement.form, tensors)
    native = native._replace(
        params=(*params, *rendered.params(arrangement, lowered.geometry)),
        work=native.work + node.call.out.size * lowered.cost // ADDS_PER_NANOSECOND,
        epilogue=rendered.source,
    )
    return Launch(native, scratch, constant, lowered.in_place, lowered.faults)


def zero_points(site: Site, axis: int) -> tuple[int, int, int]:
    """The `ZeroPoints` of factors.h. Those of the weights may differ along their `axis`."""
    call = site.node.call
    of_x, of_weight = call.inputs[2:4] if Factors.of(call).are_integers else (None, None)
    step = site.strides[3][axis] if of_weight and of_weight.size > 1 else 0
    return int(of_x is not None), int(of_weight is not None), step


def _alike(site: Site) -> int:
    """A bit for each of the node's tensors that its ending walks as it does the result."""
    node, result = site.node, site.node.call.out
    strides = [*site.strides, *(contiguous_strides(each.spec) for each in node.outputs)]
    tensors = list(enumerate(zip([*node.inputs, *node.outputs], strides, strict=True)))
    return sum(
        1 << at
        for at, (value, steps) in tensors[len(node.call.inputs) : _MOST_ALIKE]
        if value and value.spec.dtype.itemsize == result.dtype.itemsize
        if same((value.spec.size, steps), (result.size, contiguous_strides(value.spec)))
    )
