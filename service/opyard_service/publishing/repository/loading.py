"""Loading and unloading models, for KServe's callers on this server."""

import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path

from opyard._core.errors import Error, InvalidValue, Rejected, within
from opyard_service.devices.memory.pool import Reservation
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.publishing import formats, ops
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import Principal
from opyard_service.publishing.repository.config import CONFIG_FILE, read_settings
from opyard_service.publishing.repository.layouts import layout_of
from opyard_service.publishing.served import REPOSITORY, Entry, Layout, Version
from opyard_service.publishing.warming import is_model, takes_batches, warm
from opyard_service.registry.definitions import check_name
from opyard_service.registry.op import Op

_VERSION = re.compile(r"[1-9][0-9]*")
_COPIES = 2
"""Of a file's weights at once: in the parsed message, and as bytes or arrays."""

_log = logging.getLogger("opyard")


def names_in(folder: Path) -> list[str]:
    """Of the models. Hidden folders are such as .git, and those of a Kubernetes volume."""
    try:
        return sorted(x.name for x in folder.iterdir() if x.is_dir() and x.name[0] != ".")
    except OSError as error:
        raise InvalidValue(f"Cannot read --model-repository {folder}: {error.strerror}.") from None


def load_from_repository(
    catalog: Catalog, author: Principal, name: str, has_left: Callable[[], bool]
) -> None:
    """Publish and warm what its folder now holds. Versions that were served stay so until then,
    and for good if this fails."""
    served, op_name = catalog.served, f"{REPOSITORY}.{name}"
    assert served.folder is not None
    with served.turn:
        try:
            entry = Entry(_versions(catalog, author, served.folder / name, has_left))
        except Exception as cause:  # whatever one model does, the others are served
            error = _error(cause)
            error.detail = error.detail.replace(f"{served.folder}/", "")  # callers may read it
            if not served.entries.get(name, Entry()).versions:
                served.entries = {**served.entries, name: Entry(failure=error.detail)}
            raise within(f"The model {name} was not loaded", error) from None
        served.entries = {**served.entries, name: entry}
        served.unloaded.discard(op_name)
        catalog.republish([op_name])


def load(catalog: Catalog, op: Op, has_left: Callable[[], bool]) -> None:
    """For an op that is not from the repository."""
    with catalog.served.turn:
        if is_model(op):
            warm_or_warn(catalog, op, None, has_left)
        catalog.served.unloaded.discard(op.name)


def unload(catalog: Catalog, name: str) -> None:
    """Let go of an op's plans and weights. Running calls go on, and the store keeps it."""
    engine, records = catalog.engine, catalog.versions(name, "op")
    if catalog.is_built_in(name):
        raise Rejected(f"{name} is built in, and cannot be unloaded.")
    with catalog.served.turn:
        catalog.served.unloaded.add(name)
        catalog.republish([name])  # so that no call which was prepared still runs
    meters = {id(meter) for (label, _), meter in engine.planner.meters.items() if label == name}
    engine.planner.plans.discard_if(lambda variant: id(variant.meter) in meters)
    engine.weights.forget({digest for r in records for digest in formats.arrays_of(r.definition)})


def warm_or_warn(
    catalog: Catalog, op: Op, layout: Layout | None, has_left: Callable[[], bool]
) -> None:
    """A model that refuses inputs which are made up may still take real ones."""
    try:
        warm(catalog.engine, op, layout, has_left)
    except Error as error:
        if has_left():
            raise
        _log.warning("%s was not warmed, so its first call will be slow. %s", op.key, error)


def _versions(
    catalog: Catalog, author: Principal, folder: Path, has_left: Callable[[], bool]
) -> dict[str, Version]:
    name, settings = f"{REPOSITORY}.{folder.name}", read_settings(folder)
    check_name(name, "a model")
    found = [int(x.name) for x in folder.iterdir() if x.is_dir() and _VERSION.fullmatch(x.name)]
    if not (numbers := settings.version_policy.served(found)):
        raise InvalidValue("It has no version, which is a folder such as 1/.")
    if ignored := ", ".join(dict.fromkeys(settings.ignored())):
        _log.warning("These settings in %s/%s are ignored: %s.", folder.name, CONFIG_FILE, ignored)
    versions, poll = {}, CallContext(has_left=has_left).poll
    for number in numbers:
        path = folder / str(number) / settings.default_model_filename
        try:
            path = path / "model.onnx" if path.is_dir() else path
            op = _publish(catalog, author, name, number, path, has_left)
            proof = functools.partial(takes_batches, catalog, op, poll)
            layout = layout_of(op.schema, settings, folder, proof)
        except Exception as cause:
            # With no policy Triton reads only the highest, so the others may be in any state.
            if number == numbers[-1] or settings.version_policy.is_given or has_left():
                raise
            _log.warning("Version %d of %s is left out. %s", number, folder.name, _error(cause))
            continue
        if op.version != number:
            _log.info("Version %d of %s is stored as %s.", number, folder.name, op.key)
        warm_or_warn(catalog, op, layout, has_left)
        versions[str(number)] = Version(op.key, layout)
    if catalog.engine.registry.snapshot.ops.get(name) is not op:
        ops.roll_back_op(catalog, author, name, op.version, None)
    return versions


def _publish(
    catalog: Catalog,
    author: Principal,
    name: str,
    number: int,
    path: Path,
    has_left: Callable[[], bool],
) -> Op:
    from opyard._core.onnx_files import detached
    from opyard_service.onnx.convert import convert

    with Reservation(catalog.engine.host_pool) as room:
        room.grow(_COPIES * path.stat().st_size)
        model, large = detached(path)
        converted = convert(model, catalog.engine.registry.snapshot)
        weights = converted.arrays(large.__getitem__)
        key = ops.register_version(
            catalog, author, name, number, converted.definition, weights, has_left
        )
    return catalog.engine.registry.snapshot.op(key)


def _error(cause: Exception) -> Error:
    if isinstance(cause, Error):
        return cause
    if isinstance(cause, OSError):
        return InvalidValue(f"Cannot read {cause.filename or 'a file'}: {cause.strerror}.")
    _log.error("Loading a model raised an error that was not expected.", exc_info=cause)
    return Error(f"It raised {type(cause).__name__}, and the server's log has the traceback.")
