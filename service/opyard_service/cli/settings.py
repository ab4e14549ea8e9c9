"""What an operator may set."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from opyard._core.errors import InvalidValue
from opyard._core.limits import Limits
from opyard_service.runtime.bounds import Bounds

DEFAULT_PORT = 8470
DATABASE_FILE = "registry.db"


def data_folder(given: str | Path | None) -> Path:
    import platformdirs

    return Path(given or platformdirs.user_data_path("opyard")).expanduser().absolute()


def configured_compiler() -> str:
    return os.environ.get("CC") or "cc"


def configured_token() -> str | None:
    token, file = os.environ.get("OPYARD_ADMIN_TOKEN"), os.environ.get("OPYARD_ADMIN_TOKEN_FILE")
    if token and file:
        raise InvalidValue("Set OPYARD_ADMIN_TOKEN or OPYARD_ADMIN_TOKEN_FILE, not both.")
    if file:
        token = Path(file).read_text(encoding="utf-8-sig", errors="replace")
    elif not token:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InvalidValue("The admin token must be one line of printable ASCII, and not empty.")
    return token


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None asks for a value that suits the machine."""

    data_dir: Path
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    grpc_port: int | None = None
    """None is no gRPC."""
    model_repository: Path | None = None
    warm: tuple[str, ...] = ()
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
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def store(self) -> str | Path:
        return self.database or self.data_dir / DATABASE_FILE
