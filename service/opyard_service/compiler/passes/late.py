"""Launches for the kernels that need plain ints, at a site that has symbolic lengths."""

from opyard_service.ir.binding import at_hints, guarded, is_open, later
from opyard_service.registry.declarations import Kernel
from opyard_service.registry.launch import Late, Launch, Site


def launch_at(kernel: Kernel, site: Site) -> Launch | None:
    """The plan must know whether a late launch takes these strides, what it does in place, and how
    much scratch it needs. For one in Python, only the lengths that it gets can differ."""
    if kernel.takes_lengths or not is_open(site):
        return kernel.build(site)

    def terms(bound: Site) -> object:
        launch = kernel.build(bound)
        return launch and (type(launch.run), tuple(launch.in_place))

    def scratch(bound: Site) -> int:
        launch = kernel.build(bound)
        return launch.scratch if launch else 0

    example = kernel.build(at_hints(site))
    if not (example and example.is_python):
        guarded(terms, site)
    if example is None:
        return None
    assert example.constant is None, "a kernel with a constant buffer takes lengths"
    nbytes = 0 if example.is_python else later(scratch, site)
    late = Late(kernel.build, site, example)
    return Launch(late, nbytes, in_place=example.in_place, faults=example.faults)
