"""The CPU's kernels: those that follow from an op's own rules, and the tuned ones."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from opyard_service.devices.common_kernels import CONTROL, view
from opyard_service.devices.cpu.kernels import (
    attention,
    blas,
    conv,
    loops,
    matmul,
    scatter,
    searches,
    split_k,
    winograd,
)
from opyard_service.devices.cpu.kernels.factors import Dot
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.declarations import (
    EXPERIMENTAL,
    GENERATED,
    OPTIMIZED,
    Declaration,
    Library,
    Precision,
    planner,
)
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Op

T = TypeVar("T")


class _Compiled(NamedTuple):
    name: str
    build: Callable[..., Launch | None]
    when: str
    priority: int = GENERATED
    takes_epilogue: bool = False
    precision: Precision = "exact"


# A small call by itself goes to NumPy, and waits for no compiler.
_IS_LARGE = "(not lone or size >= 65536)"
_IS_LONG = "(not lone or out.size * k >= 1048576)"
# Packing all of a long table would copy it to read it a few times.
_IS_NO_TABLE = "(k < 16384 or k < 16 * max(m, n))"
_PACKS = f"{matmul.WHEN} and {_IS_LONG} and (not lone or {_IS_NO_TABLE} or {split_k.WHEN})"
_ATTENDS = f"{attention.WHEN} and (not lone or out.size * keys >= 1048576)"


def _in_bfloat16(kernel: _Compiled, *conditions: str) -> _Compiled:
    @functools.wraps(kernel.build)
    def build(site: Site, cores: Cores) -> Launch | None:
        return kernel.build(site, cores, Dot.BFLOAT16_PAIRS)

    return kernel._replace(
        name="bfloat16",
        build=build,
        when=" and ".join(["dtype in ('float32', 'bfloat16')", *conditions, kernel.when]),
        priority=kernel.priority + 1,
        precision="bfloat16",
    )


_MULTIPLIES = _Compiled("packed", matmul.packed_matmul, _PACKS, takes_epilogue=True)
_TILED = _Compiled("tiled", attention.tiled_attention, _ATTENDS, OPTIMIZED)
_LOOPS = _Compiled("loops", loops.loop_nest, f"fusible and {_IS_LARGE}")
# From OPTIMIZED up, the op is not expanded.
_CONVOLVES = _Compiled("packed", conv.packed_conv, f"{conv.WHEN} and {_IS_LONG}", OPTIMIZED, True)
_TUNED = {
    "fused": [_LOOPS._replace(when=_IS_LARGE)],
    "matmul": [_MULTIPLIES, _in_bfloat16(_MULTIPLIES)],
    "conv": [
        _CONVOLVES,
        _in_bfloat16(_CONVOLVES, "weight.shape[1] > 1"),
        _Compiled("winograd", winograd.winograd_conv, winograd.WHEN, EXPERIMENTAL, True),
    ],
    "quantized_matmul": [
        _Compiled(
            "packed", matmul.packed_matmul, f"{matmul.OF_INTEGERS} and {_IS_LONG}", OPTIMIZED, True
        )
    ],
    "quantized_conv": [_CONVOLVES],
    "attention": [_TILED, _in_bfloat16(_TILED, "queries >= 16")],
    "nonzero": [_Compiled("blocks", searches.nonzero, searches.NONZERO)],
    "topk": [_Compiled("heap", searches.topk, f"{searches.TOPK} and {_IS_LARGE}")],
    "searchsorted": [
        _Compiled("branchless", searches.searchsorted, f"{searches.SEARCHSORTED} and {_IS_LARGE}")
    ],
    **{
        name: [_Compiled("in_order", scatter.scatter, f"{scatter.WHEN} and {_IS_LARGE}")]
        for name in scatter.WALKS
    },
}


def cpu_kernels(
    declarations: Iterable[Declaration], cores: Cores, *, no_compiler: str | None
) -> Library:
    library = Library()
    on_cpu = functools.partial(planner, library, device="cpu", is_built_in=True)

    def on_these_cores(build: Callable[[Site, Cores], T]) -> Callable[[Site], T]:
        return functools.wraps(build)(lambda site: build(site, cores))

    for op in (each for each in declarations if isinstance(each, Op)):
        if op.view:
            on_cpu(op.name, takes_lengths=True)(view)
        elif op.name in CONTROL:
            on_cpu(op.name, takes_lengths=True)(CONTROL[op.name])
        elif op.reference_kernel:
            on_cpu(op.name, name="numpy")(on_these_cores(blas.reference))
        for kernel in _compiled_for(op):
            options = kernel._asdict()
            build = on_these_cores(options.pop("build"))
            has_dot = kernel.precision == "exact" or cores.registers.has_bfloat16_dot
            why = no_compiler or (None if has_dot else "this CPU cannot multiply bfloat16")
            on_cpu(op.name, compiles=True, takes_lengths=True, unavailable=why, **options)(build)
    return library


def _compiled_for(op: Op) -> Iterator[_Compiled]:
    if op.loop_rule:
        yield _LOOPS
    yield from _TUNED.get(op.name, ())
