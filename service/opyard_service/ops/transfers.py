"""The copies between a GPU's memory and the CPU's, which the compiler places inside a plan."""

from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS


@BUILTINS.op(internal=True)
def to_host(x: Spec) -> Spec:
    """A copy in the CPU's memory."""
    return x


@BUILTINS.op(internal=True)
def to_device(x: Spec) -> Spec:
    """A copy in the GPU's memory."""
    return x
