"""What an operator may set."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_PORT = 8470
DATABASE_FILE = "registry.db"


def data_folder(given: str | Path | None) -> Path:
    import platformdirs

    return Path(given or platformdirs.user_data_path("opyard")).expanduser().absolute()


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
    compiler: str = "cc"
    threads: int | None = None
    memory_limit: int | None = None
    gpu_memory_limit: int | None = None
    resident_quota: int | None = None
    lease_seconds: float = 600
    cluster: str | None = None
    worker_memory_limit: int | None = None

    @property
    def store(self) -> str | Path:
        return self.database or self.data_dir / DATABASE_FILE
