"""What an operator may set."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from opyard._limits import Limits
from opyard_service.runtime.bounds import Bounds

DEFAULT_PORT = 8470
DATABASE_FILE = "registry.db"


def data_folder(given: str | Path | None) -> Path:
    import platformdirs

    return Path(given or platformdirs.user_data_path("opyard")).expanduser().absolute()


def configured_compiler() -> str:
    return os.environ.get("CC") or "cc"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None asks for a value that suits the machine."""

    data_dir: Path
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    database: str | Path | None = None
    """A URL, or the path of an SQLite file."""
    allow_native_kernels: bool = False
    kernel_seconds: float = 30
    device: str = "auto"
    token: str | None = None
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    log_level: str | None = None
    compiler: str = "cc"
    threads: int | None = None
    memory_limit: int | None = None
    gpu_memory_limit: int | None = None
    resident_quota: int | None = None
    lease_seconds: float = 600
    cluster: str | None = None
    worker_memory_limit: int | None = None
    limits: Limits = field(default_factory=Limits)
    bounds: Bounds = field(default_factory=Bounds)

    @property
    def store(self) -> str | Path:
        return self.database or self.data_dir / DATABASE_FILE
