"""What a start does before the server is ready: `--model-repository` and `--warm`."""

import logging
from collections.abc import Callable

from opyard._core.errors import Error, InvalidValue, within
from opyard_service.cli.settings import Settings
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import administrator
from opyard_service.publishing.repository.loading import (
    load_from_repository,
    names_in,
    warm_or_warn,
)
from opyard_service.publishing.served import REPOSITORY, Entry
from opyard_service.publishing.warming import is_model
from opyard_service.registry.op import Op

_AUTHOR = administrator("--model-repository")

_log = logging.getLogger("opyard")


def list_repository(settings: Settings, catalog: Catalog) -> None:
    """Before any call is taken, so that none finds another op by one of these names."""
    if (folder := settings.model_repository) is None:
        return
    catalog.served.folder = folder
    catalog.served.entries = dict.fromkeys(names_in(folder), Entry())
    for name in catalog.served.entries:
        if others := [x for x in catalog.meanings(name) if x != f"{REPOSITORY}.{name}"]:
            _log.warning("Over KServe, %s means the repository's model, not %s.", name, others[0])


def load_models(settings: Settings, catalog: Catalog, is_stopping: Callable[[], bool]) -> None:
    """A model of the repository that fails is left out. A name that is wrong ends the start."""
    for name in catalog.served.entries:
        try:
            load_from_repository(catalog, _AUTHOR, name, is_stopping)
            versions = ", ".join(catalog.served.entries[name].versions)
            _log.info("The model %s is ready, with the versions %s.", name, versions)
        except Error as error:
            if is_stopping():
                return
            _log.error("%s", error)
    named = [_model(catalog, name) for name in settings.warm if name not in catalog.served.entries]
    for op in named:
        warm_or_warn(catalog, op, None, is_stopping)


def _model(catalog: Catalog, name: str) -> Op:
    short, at, version = name.partition("@")
    try:
        meant, *_ = catalog.meanings(short) or [short]
        if not is_model(op := catalog.engine.registry.snapshot.op(meant + at + version)):
            raise InvalidValue(f"{op.name} is not a model, so it declares no shapes to plan for.")
    except Error as error:
        raise within("--warm", error) from None
    return op
