"""What the routes that run calls share."""

from collections.abc import Mapping, Sequence
from typing import Any

from opyard._core.errors import Error
from opyard._core.sbp import CLUSTER, checked_placement
from opyard_service.api.requests import Options
from opyard_service.api.routing import Context
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.transforms.micro_batches import MicroBatches
from opyard_service.runtime.slices import Slicing
from opyard_service.runtime.work import Work

_ONLY_KEEPS = Target(keep=True)


def target_of(options: Options) -> Target:
    given = (options.device, options.kernel, options.fuse, options.experimental, options.keep)
    target = Target(*given, precision=options.precision)
    if options.sbp is not None or options.placement is not None:
        placement = None if options.placement is None else checked_placement(options.placement)
        target = target._replace(
            device=options.device or CLUSTER, sbp=options.sbp, placement=placement
        )
    if options.micro_batches == 1:
        return target
    cut = MicroBatches(options.micro_batches, tuple(options.batch_inputs))
    return target._replace(micro_batches=cut)


def slicing_of(
    op: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options
) -> Slicing | None:
    """For a call that has been bound, if it only takes a slice and keeps it."""
    slicing = options.keep and not (kwargs or options.profile) and Slicing.of(op, args)
    is_plain = slicing and target_of(options)._replace(fuse=True, precision="exact") == _ONLY_KEEPS
    return slicing if slicing and is_plain else None


def count_failure(context: Context, label: str, work: Work | None, error: Exception) -> None:
    device = work.planned_for if work else ""
    codes = context.engine.failures.of((label,), device, is_built_in="." not in label)
    codes[error.code if isinstance(error, Error) else Error.code] += 1
