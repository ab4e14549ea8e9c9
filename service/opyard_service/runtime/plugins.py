"""Installed packages that add to the registry."""

from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from opyard._core.errors import Error, Rejected
from opyard_service.registry.declarations import Library
from opyard_service.registry.registry import Registry
from opyard_service.runtime.hardware import Hardware

GROUP = "opyard.plugins"


class Plugin(NamedTuple):
    name: str
    error: str | None
    """Why none of its declarations are registered, if they are not."""


def load_plugins(registry: Registry, hardware: Hardware) -> list[Plugin]:
    """One plugin may call another's ops, so those that fail get another try after any that load."""
    waiting = sorted(entry_points(group=GROUP), key=str)
    errors: dict[EntryPoint, str | None] = {}
    while waiting:
        errors |= {entry: _load(entry, registry, hardware) for entry in waiting}
        failed = [entry for entry in waiting if errors[entry]]
        waiting = failed if len(failed) < len(waiting) else []
    return [Plugin(entry.name, error) for entry, error in errors.items()]


def _load(entry: EntryPoint, registry: Registry, hardware: Hardware) -> str | None:
    try:
        library = entry.load()
        if not isinstance(library, Library):
            raise Rejected(f"{entry.value} is a {type(library).__name__}, and not a Library.")
        registry.register([*hardware.kernels(library), *library])
    except (Exception, SystemExit) as error:  # whatever its author's code raises
        return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return None
