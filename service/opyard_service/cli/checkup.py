"""The checks of `opyard doctor` that need the server's package. Each finding is a line of JSON.

They use the code that `opyard serve` starts with, and leave the data folder and the store alone.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opyard._core.errors import Error
from opyard._core.findings import Finding
from opyard._core.version import __version__
from opyard_service.cli.assembly import build_hardware, build_registry
from opyard_service.cli.settings import Settings, configured_compiler, data_folder
from opyard_service.devices.compiling.private_folder import NotPrivate, needs_closing
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cuda.backend import CudaBackend, has_driver, missing_software
from opyard_service.publishing.catalog import require_readable
from opyard_service.runtime.hardware import Hardware
from opyard_service.runtime.plugins import load_plugins
from opyard_service.store.database import Database
from opyard_service.store.engines import locate
from opyard_service.store.files import is_present
from opyard_service.store.session import Store

PCI_DEVICES = Path("/sys/bus/pci/devices")

_EXTRAS = {"cluster": "distributed", "onnx": "onnx", "postgres": "psycopg"}
_LITTLE_ROOM = 2**28
_NVIDIA = "0x10de"


def check_install() -> Finding:
    importlib.import_module("opyard_service.cli.startup")  # and so all that a server imports
    extras = [name for name, module in _EXTRAS.items() if importlib.util.find_spec(module)]
    versions = f"opyard {__version__} on Python {platform.python_version()}"
    return Finding("install", "ok", f"{versions}, with the extras: {', '.join(extras) or 'none'}.")


def check_plugins(hardware: Hardware) -> Iterator[Finding]:
    for name, error in load_plugins(build_registry(hardware), hardware):
        if error:
            detail = f"The plugin {name} is broken, and a server leaves it out. {error}"
            yield Finding("install", "warning", detail, "Upgrade or uninstall its package.")


def check_compiler(cpu: CpuDevice) -> Finding:
    if cpu.no_compiler:
        fix = "Install gcc or clang (`apt install build-essential`), or name one in CC."
        return Finding("compiler", "warning", f"Nothing will be fused. {cpu.no_compiler}", fix)
    return Finding("compiler", "ok", f"{cpu.compiler().detail} built a library, which loaded.")


def check_folder(folder: Path) -> Iterator[Finding]:
    """One that is not there yet will be made in the nearest that is."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"opyard")
    except OSError as error:
        detail = f"Nothing can be written in {nearest}: {error.strerror}."
        fix = "Make room there and let this user write, or choose another --data-dir."
        yield Finding("store", "failed", detail, fix)
        return
    if (free := shutil.disk_usage(nearest).free) < _LITTLE_ROOM:
        detail = f"The disk of {nearest} has only {free // 2**20} MiB free."
        yield Finding("store", "warning", detail, "Make room, or choose another --data-dir.")


def check_kernels(folder: Path) -> Iterator[Finding]:
    try:
        if needs_closing(folder, folder):
            detail = f"Other users may write to {folder}, so a server will close and empty it."
            yield Finding("store", "warning", detail, "Find what opened it, or it will again.")
    except NotPrivate as error:
        detail = f"A server will not run the code in {folder}, since {error}."
        yield Finding("store", "failed", detail, "Move it away, or choose another --data-dir.")
    except OSError:
        return  # it is not there yet, or `check_folder` says what is wrong


def check_store(where: str | Path) -> Finding:
    fix = "Check --database: that PostgreSQL runs, and the URL's host, name, user and password."
    try:
        place = locate(where) if isinstance(where, str) else where
        if isinstance(place, Path):
            fix = "Run as the file's owner, restore it from a backup, or choose another store."
            if not is_present(place):
                return Finding("store", "ok", f"A server will make {place}.")
        with contextlib.closing(Database(where)) as database:
            if not database.examine():
                return Finding("store", "ok", f"A server will set {database.name} up.")
            require_readable(Store(database))
    except Error as error:
        return Finding("store", "failed", error.detail, fix)
    return Finding("store", "ok", f"{database.name} is sound.")


def check_driver(cpu: CpuDevice, choice: str) -> Finding:
    if choice == "cpu":
        return Finding("driver", "skipped", "OPYARD_DEVICE is cpu.")
    if not (has_driver() or _has_card() or choice == "cuda"):
        return Finding("driver", "ok", "There is no NVIDIA card, so a server uses the CPU.")
    cuda = CudaBackend.start(cpu, memory_limit=None, resident_quota=None)
    if not cuda.absent:
        cards = ", ".join(f"{gpu.name} is {gpu.describe()['model']}" for gpu in cuda.gpus)
        return Finding("driver", "ok", f"{cards}, with {cuda.compiler().detail}.")
    if not has_driver():
        fix = "Install NVIDIA's driver. Give a container the card with `--gpus all`."
    elif missing_software():
        fix = "Install the extra cuda13, or cuda12 for a driver older than 580."
    else:
        fix = "See what `nvidia-smi` says, and CUDA_VISIBLE_DEVICES. Reboot after a new driver."
    return Finding("driver", "failed" if choice == "cuda" else "warning", cuda.absent, fix)


def _has_card() -> bool:
    return any(each.read_text().strip() == _NVIDIA for each in PCI_DEVICES.glob("*/vendor"))


def findings(settings: Settings) -> Iterator[Finding]:
    yield check_install()
    # An empty cache makes the compiler run.
    with tempfile.TemporaryDirectory(prefix="opyard-") as empty:
        hardware = build_hardware(dataclasses.replace(settings, data_dir=Path(empty), device="cpu"))
        yield from check_plugins(hardware)
        yield check_compiler(hardware.cpu)
        faults = list(check_folder(settings.data_dir))
        yield from faults
        yield from check_kernels(settings.data_dir / "kernels")
        if settings.database or all(each.verdict != "failed" for each in faults):
            yield check_store(settings.store)
        yield check_driver(hardware.cpu, settings.device)


def main() -> None:
    settings = Settings(
        data_dir=data_folder(os.environ.get("OPYARD_DATA_DIR")),
        database=os.environ.get("OPYARD_DATABASE"),
        device=os.environ.get("OPYARD_DEVICE") or "auto",
        compiler=configured_compiler(),
    )
    with open(os.dup(sys.stdout.fileno()), "w") as report:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for what a plugin or a driver prints
        for finding in findings(settings):
            print(json.dumps(finding), file=report, flush=True)


if __name__ == "__main__":
    main()
