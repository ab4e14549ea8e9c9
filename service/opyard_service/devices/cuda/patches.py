"""`unfold` and `fold` as CUDA kernels, so that a convolution can be recorded in a graph."""

from importlib import resources

from opyard._core.dtypes import FLOATS, name_of
from opyard_service.codegen import scalars
from opyard_service.codegen.cuda import PRELUDE
from opyard_service.codegen.geometry import ceil_div
from opyard_service.ops.convolution import windows_of
from opyard_service.ops.windows import MAX_SPATIAL_AXES, Window
from opyard_service.registry.launch import Grid, Launch, Site

_THREADS = 256
_SOURCE = resources.files(__package__).joinpath("patches.cu")


def patches(site: Site) -> Launch:
    call = site.node.call
    images, dtype = call[0] if call.op.name == "unfold" else call.out, name_of(call.out.dtype)
    windows = windows_of(images.shape[2:], call.attrs["kernel_size"], call.attrs)
    params = [call.out.size]
    for w in (*[Window(1, 1)] * (MAX_SPATIAL_AXES - len(windows)), *windows):
        params += (w.length, w.size, w.stride, w.dilation, w.before, w.count)
    # 64-bit division is several times slower.
    extents = (call[0].size, call.out.size, *(w.before + w.length + w.after for w in windows))
    source = [
        PRELUDE,
        f"typedef {scalars.stored_type(dtype)} stored;",
        f"typedef {'double' if dtype in FLOATS else 'uint64_t'} total;",
        f"typedef {'uint32_t' if max(extents) < 2**31 else 'uint64_t'} place;",
        f"#define LOAD(x) {scalars.loaded(dtype, '(x)')}",
        f"#define STORE(x) {scalars.stored(dtype, scalars.rounded(dtype, '(x)'))}",
        f"#define ELEMENT {call.op.name}ed",
        _SOURCE.read_text(),
    ]
    blocks = ceil_div(call.out.size, _THREADS) or 1
    return Launch(Grid("\n".join(source), [tuple(params)], blocks, _THREADS))
