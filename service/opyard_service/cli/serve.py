"""`opyard serve`. Every command loads this file, so it imports the server only to run it."""

import enum
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from opyard._errors import InvalidValue
from opyard_service.cli.settings import DEFAULT_PORT, Settings


class DeviceChoice(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MB or 8GiB.") from None


def _flag(variable: str, help: str, **options: Any) -> Any:
    return typer.Option(envvar=f"OPYARD_{variable}", help=help, **options)


def _size_flag(variable: str, help: str, default: str) -> Any:
    return _flag(variable, help, parser=_size, metavar="SIZE", show_default=default)


def serve(
    host: Annotated[str, _flag("HOST", "The address to bind.")] = "127.0.0.1",
    # Kubernetes sets OPYARD_PORT itself, for a service named opyard.
    port: Annotated[
        int, _flag("HTTP_PORT", "0 picks a free one.", min=0, max=65535)
    ] = DEFAULT_PORT,
    data_dir: Annotated[
        Path | None, _flag("DATA_DIR", "Holds compiled kernels.", show_default="the user's")
    ] = None,
    device: Annotated[
        DeviceChoice, _flag("DEVICE", "auto takes the GPUs, if there are any.")
    ] = DeviceChoice.AUTO,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", envvar="OPYARD_NO_AUTH", help="Ask for no token anywhere.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, _flag("ALLOW_HOST", "With no token, another name for this server.")
    ] = None,
    threads: Annotated[
        int | None, _flag("THREADS", "For kernels.", min=1, max=1024, show_default="usable cores")
    ] = None,
    memory_limit: Annotated[
        int | None,
        _size_flag("MEMORY_LIMIT", "For all tensors on the CPU.", "3/4 of usable memory"),
    ] = None,
    gpu_memory_limit: Annotated[
        int | None, _size_flag("GPU_MEMORY_LIMIT", "For those on each GPU.", "9/10 of what is free")
    ] = None,
    resident_quota: Annotated[
        int | None,
        _size_flag("RESIDENT_QUOTA", "For resident ones, on each device.", "most of its limit"),
    ] = None,
    lease_seconds: Annotated[
        float, _flag("LEASE_SECONDS", "How long a silent client's arrays stay.", min=0.1, max=1e7)
    ] = 600,
    exit_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
    quiet: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Serve ops and kernels.

    Any address but loopback needs a token: OPYARD_ADMIN_TOKEN, the file that
    OPYARD_ADMIN_TOKEN_FILE names, or one that is made and printed at the first start.
    """
    import platformdirs

    from opyard_service.cli.startup import run_server

    settings = Settings(
        host=host.strip("[]"),
        port=port,
        data_dir=(data_dir or platformdirs.user_data_path("opyard")).expanduser().absolute(),
        device=device,
        token=_configured_token(),
        no_auth=no_auth,
        allowed_hosts=tuple(name for each in allow_host or () for name in each.split(",")),
        compiler=os.environ.get("CC") or "cc",
        threads=threads,
        memory_limit=memory_limit,
        gpu_memory_limit=gpu_memory_limit,
        resident_quota=resident_quota,
        lease_seconds=lease_seconds,
    )
    run_server(settings, exit_with_stdin=exit_with_stdin, quiet=quiet)


def _configured_token() -> str | None:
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
