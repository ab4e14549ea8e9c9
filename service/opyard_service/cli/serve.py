"""`opyard serve` and `migrate`. Every command loads this file, so it imports little until run."""

import contextlib
import enum
import gc
from pathlib import Path
from typing import Annotated, Any

import typer

from opyard._core.limits import Limits
from opyard_service.cli.flags import flag, from_flags, size_flag, with_flags_for
from opyard_service.cli.settings import (
    DEFAULT_PORT,
    Settings,
    configured_compiler,
    configured_token,
    data_folder,
)
from opyard_service.runtime.bounds import Bounds


class DeviceChoice(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


DataDir = Annotated[
    Path | None,
    flag("DATA_DIR", "Holds the store and compiled kernels.", show_default="the user's"),
]
DatabaseUrl = Annotated[
    str | None,
    flag("DATABASE", "Such as postgresql://user@host/name.", metavar="URL", show_default="SQLite"),
]


@with_flags_for(Limits, Bounds)
def serve(
    host: Annotated[str, flag("HOST", "The address to bind.")] = "127.0.0.1",
    # Kubernetes sets OPYARD_PORT itself, for a service named opyard.
    port: Annotated[int, flag("HTTP_PORT", "0 picks a free one.", min=0, max=65535)] = DEFAULT_PORT,
    grpc_port: Annotated[
        int | None,
        flag("GRPC_PORT", "For KServe over gRPC.", min=0, max=65535, show_default="none"),
    ] = None,
    model_repository: Annotated[
        Path | None,
        flag("MODEL_REPOSITORY", "A folder of ONNX models in Triton's layout.", metavar="DIR"),
    ] = None,
    warm: Annotated[
        list[str] | None,
        flag("WARM", "Models to plan and compile before it is ready.", metavar="NAME,…"),
    ] = None,
    data_dir: DataDir = None,
    database: DatabaseUrl = None,
    allow_native_kernels: Annotated[
        bool,
        typer.Option(
            "--allow-native-kernels",
            envvar="OPYARD_ALLOW_NATIVE_KERNELS",
            help="Take C and CUDA from clients, which runs with this user's rights.",
        ),
    ] = False,
    kernel_seconds: Annotated[
        float, flag("KERNEL_SECONDS", "After this, a client's kernel has hung.", min=0.1, max=1e6)
    ] = 30,
    device: Annotated[
        DeviceChoice, flag("DEVICE", "auto takes the GPUs, if there are any.")
    ] = DeviceChoice.AUTO,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", envvar="OPYARD_NO_AUTH", help="Ask for no token anywhere.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, flag("ALLOW_HOST", "With no token, another name for this server.")
    ] = None,
    tls_cert: Annotated[
        Path | None, flag("TLS_CERT", "Serve HTTPS, with this certificate chain in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, flag("TLS_KEY", "Its private key.", show_default="in the certificate's file")
    ] = None,
    log_level: Annotated[
        LogLevel | None, flag("LOG_LEVEL", "debug logs every request.", show_default="info")
    ] = None,
    threads: Annotated[
        int | None, flag("THREADS", "For kernels.", min=1, max=1024, show_default="usable cores")
    ] = None,
    memory_limit: Annotated[
        int | None,
        size_flag(
            "MEMORY_LIMIT", "For all tensors on the CPU.", show_default="3/4 of usable memory"
        ),
    ] = None,
    gpu_memory_limit: Annotated[
        int | None,
        size_flag(
            "GPU_MEMORY_LIMIT", "For those on each GPU.", show_default="9/10 of what is free"
        ),
    ] = None,
    resident_quota: Annotated[
        int | None,
        size_flag(
            "RESIDENT_QUOTA", "For resident ones, on each device.", show_default="most of its limit"
        ),
    ] = None,
    lease_seconds: Annotated[
        float, flag("LEASE_SECONDS", "How long a silent client's arrays stay.", min=0.1, max=1e7)
    ] = 600,
    cluster: Annotated[
        str | None, flag("CLUSTER", "local:N starts workers. tcp://… or tls://… joins Dask's.")
    ] = None,
    worker_memory_limit: Annotated[
        int | None,
        size_flag("WORKER_MEMORY_LIMIT", "For each local worker.", show_default="an equal share"),
    ] = None,
    exit_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
    private: Annotated[bool, typer.Option(hidden=True)] = False,
    **limits: Any,
) -> None:
    """Serve ops and kernels.

    Callers need a token, except on loopback until the first is made. The admin token is
    OPYARD_ADMIN_TOKEN, the file that OPYARD_ADMIN_TOKEN_FILE names, or one that is made at a
    start in a terminal, or by `opyard admin-token`.
    """
    gc.disable()  # modules last, so collections among their objects would only delay the start
    from opyard_service.cli.startup import run_server

    gc.freeze()
    gc.enable()
    settings = Settings(
        host=host.strip("[]"),
        port=port,
        grpc_port=grpc_port,
        model_repository=model_repository and model_repository.expanduser().absolute(),
        warm=_items(warm),
        data_dir=data_folder(data_dir),
        database=database,
        allow_native_kernels=allow_native_kernels,
        kernel_seconds=kernel_seconds,
        device=device,
        token=configured_token(),
        no_auth=no_auth,
        allowed_hosts=_items(allow_host),
        tls_cert=tls_cert,
        tls_key=tls_key,
        log_level=log_level,
        compiler=configured_compiler(),
        threads=threads,
        memory_limit=memory_limit,
        gpu_memory_limit=gpu_memory_limit,
        resident_quota=resident_quota,
        lease_seconds=lease_seconds,
        cluster=cluster,
        worker_memory_limit=worker_memory_limit,
        limits=from_flags(Limits, limits),
        bounds=from_flags(Bounds, limits),
    )
    run_server(settings, exit_with_stdin=exit_with_stdin, private=private)


def _items(options: list[str] | None) -> tuple[str, ...]:
    return tuple(item for each in options or () for item in each.replace(",", " ").split())


def migrate(data_dir: DataDir = None, database: DatabaseUrl = None) -> None:
    """Bring a store's schema up to date. A server does this itself for SQLite."""
    from opyard_service.store.database import Database

    store = Database(Settings(data_dir=data_folder(data_dir), database=database).store)
    with contextlib.closing(store):
        print(store.prepare(migrate=True) or f"The store at {store.name} is up to date.")


def admin_token(data_dir: DataDir = None, database: DatabaseUrl = None) -> None:
    """Make a new admin token in a server's store, and print it. It replaces the last one.

    It needs no token, only the server's data folder or database. The server need not restart.
    """
    from opyard_service.cli.auth import new_admin_token

    print(new_admin_token(Settings(data_dir=data_folder(data_dir), database=database)))
