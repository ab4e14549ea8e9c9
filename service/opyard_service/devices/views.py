"""The kernel of every view, on any device. It does no work."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opyard_service.registry.launch import Launch, Site, View, strides_of


def view(site: Site) -> Launch | None:
    """NumPy takes the view of an array that has the input's strides, and that is never read."""
    call = site.node.call
    assert call.op.view is not None
    ghost = as_strided(np.empty(1, bool), call[0].shape, site.strides[0])
    result = call.op.view(ghost, **call.attrs)
    if result is None:
        return None
    start, moved = (each.__array_interface__["data"][0] for each in (ghost, result))
    return Launch(View(moved - start if result.size else 0, strides_of(result)))
