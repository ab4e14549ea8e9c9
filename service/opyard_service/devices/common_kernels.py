"""The kernels that do no work of their own, on any device: views, and control flow."""

from collections.abc import Callable

from opyard._core.lengths import same
from opyard_service.ir.strides import Strided
from opyard_service.registry.launch import Blank, Control, Launch, Measure, Replanned, Site, View


def view(site: Site) -> Launch | None:
    call = site.node.call
    assert call.op.view is not None
    result = call.op.view(Strided(call[0].shape, site.strides[0]), **call.attrs)
    return result and Launch(View(result.offset, result.strides))


def blank(_: Site) -> Launch:
    return Launch(Blank())


def loop(_: Site) -> Launch:
    return Launch(Control(is_loop=True))


def branch(_: Site) -> Launch:
    return Launch(Control(is_loop=False))


def measure(site: Site) -> Launch:
    return Launch(Measure(site.node.call.attrs["symbols"]))


def replan(site: Site) -> Launch:
    """An array among its outputs may take the memory of an input that is like it. In a loop's body,
    the likeliest is the one in the same position."""
    call = site.node.call
    pairs = [
        (output, source)
        for output, new in enumerate(call.outputs)
        for source, old in enumerate(call.given)
        if new.dtype == old.dtype and same(new.shape, old.shape) and not same(new.size, 1)
    ]
    return Launch(Replanned(site.alignments), in_place=sorted(pairs, key=lambda x: x[0] != x[1]))


CONTROL: dict[str, Callable[[Site], Launch]] = {
    "blank": blank,
    "while_loop": loop,
    "cond": branch,
    "measure": measure,
    "replanned": replan,
}
"""By op."""
