"""The op that stands for a fused group. Its kernels are found like any other op's."""

from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS
from opyard_service.registry.signatures import Internal


@BUILTINS.op(internal=True, variadic_output=True, non_contiguous=True)
def fused(inputs: list[Spec], body: Internal) -> list[Spec]:
    """The region `body`, in one loop nest."""
    return [value.spec for value in body.outputs]
