"""From a model's config and its own declarations, to the tensors that its callers see."""

from collections.abc import Callable, Sequence
from pathlib import Path

from opyard._core.errors import InvalidValue
from opyard._core.schema import Operand, Schema
from opyard_service.publishing.repository.config import CONFIG_FILE, ModelSettings, TensorSettings
from opyard_service.publishing.served import DATATYPES, UNLIMITED_BATCH, Layout, Port, can_reshape


def layout_of(
    schema: Schema, settings: ModelSettings, folder: Path, takes_batches: Callable[[], bool]
) -> Layout:
    """What the config leaves out comes from the model. If it lists outputs, a call gets those."""
    size = settings.max_batch_size
    if size is None:
        size = 0 if settings.input or settings.output or not takes_batches() else UNLIMITED_BATCH
    inputs = _configured(settings.input, schema.inputs, size, folder)
    inputs = {each.label: inputs.get(each.label) or _own(each, size) for each in schema.inputs}
    outputs = _configured(settings.output, schema.outputs, size, folder)
    outputs = outputs or {each.label: _own(each, size) for each in schema.outputs}
    return Layout(inputs, outputs, size, is_limited=bool(settings.max_batch_size))


def _own(operand: Operand, max_batch_size: int) -> Port:
    """As Triton completes a config, which gives a batch of scalars a second axis."""
    lengths = _lengths(operand, max_batch_size)
    if lengths == () and max_batch_size:
        return Port(operand.dtype, (1,), reshape=())
    return Port(operand.dtype, (-1,) if lengths is None else lengths)


def _configured(
    listed: Sequence[TensorSettings], operands: Sequence[Operand], max_batch_size: int, folder: Path
) -> dict[str, Port]:
    known, ports = {each.label: each for each in operands}, {}
    for each in listed:
        if (operand := known.get(each.name)) is None:
            raise InvalidValue(
                f"{CONFIG_FILE} lists {each.name!r}, and the model has only {', '.join(known)}."
            )
        dims, lengths = tuple(each.dims), _lengths(operand, max_batch_size)
        reshape = tuple(each.reshape.shape) if each.reshape else None
        if reshape is None and (dims, lengths) == ((1,), ()):
            reshape = ()
        if reshape is not None and not can_reshape(dims, reshape):
            raise InvalidValue(f"{CONFIG_FILE} reshapes {each.name!r} from {dims} to {reshape}.")
        own_type = operand.dtype and f"TYPE_{DATATYPES.get(operand.dtype)}"
        is_retyped = own_type and each.data_type not in (None, own_type)
        if is_retyped or not _agree(lengths, dims if reshape is None else reshape):
            raise InvalidValue(
                f"{CONFIG_FILE} has {each.name!r} as {each.data_type} {each.dims}, with "
                f"max_batch_size {max_batch_size}, and the model has {operand}."
            )
        labels = _lines(folder / each.label_filename) if each.label_filename else []
        ports[each.name] = Port(
            operand.dtype, dims, reshape, each.format, each.label_filename, labels
        )
    return ports


def _lengths(operand: Operand, max_batch_size: int) -> tuple[int, ...] | None:
    """Those after the batch's."""
    if operand.shape is None:
        return None
    lengths = tuple(n if isinstance(n, int) else -1 for n in operand.shape)
    if not max_batch_size:
        return lengths
    if lengths[:1] != (-1,) and (*lengths[:1], max_batch_size) != (1, 1):
        raise InvalidValue(f"max_batch_size is {max_batch_size}, and {operand} has no batch axis.")
    return lengths[1:]


def _agree(own: Sequence[int] | None, given: Sequence[int]) -> bool:
    if own is None:
        return True
    pairs = zip(own, given, strict=False)
    return len(own) == len(given) and all(a == b or -1 in (a, b) for a, b in pairs)


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
