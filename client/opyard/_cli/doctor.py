"""`opyard doctor`."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from opyard._cli.options import AsJson, Token, Url
from opyard._cli.text import print_lines
from opyard._client.client import Client, connect
from opyard._core.errors import Error, InvalidValue, Timeout, Unauthorized
from opyard._core.findings import MACHINE_CHECKS, REINSTALL, Finding
from opyard._core.version import __version__

_ANSWER_SECONDS = 10
_CHECKUP_SECONDS = 300


def doctor(
    url: Url = None,
    token: Token = None,
    data_dir: Annotated[
        str | None, typer.Option(help="As for serve.", show_default="OPYARD_DATA_DIR")
    ] = None,
    database: Annotated[
        str | None, typer.Option(help="As for serve.", show_default="OPYARD_DATABASE")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the install, the compiler, the store, the GPU's driver and the connection.

    It says how to fix each fault, and changes nothing. The status is 1 if a check failed.
    """
    given = {"OPYARD_DATA_DIR": data_dir, "OPYARD_DATABASE": database}
    environment = os.environ | {name: value for name, value in given.items() if value}
    findings = []
    for check in (_distributions(), _machine(environment), _connection(url, token)):
        for finding in check:
            findings.append(finding)
            if not as_json:
                _print(finding)
    if as_json:
        print(json.dumps({"findings": [each._asdict() for each in findings]}, indent=2))
    if any(each.verdict == "failed" for each in findings):
        raise typer.Exit(1)


def _print(finding: Finding) -> None:
    head = f"{finding.verdict:8} {finding.check:11} "
    print_lines(head + " ".join(finding.detail.split()))
    if finding.fix:
        print_lines(f"{'fix: ':>{len(head)}}{finding.fix}")


def _distributions() -> Iterator[Finding]:
    if all(any(importlib.metadata.distributions(name=n)) for n in ("opyard", "opyard-client")):
        detail = "Both opyard and opyard-client are installed, and they write the same files."
        fix = "Run `pip uninstall opyard opyard-client`, and install one of them."
        yield Finding("install", "failed", detail, fix)


def _machine(environment: dict[str, str]) -> Iterator[Finding]:
    """In a process of its own, which a broken library or driver may well take down."""
    if importlib.util.find_spec("opyard_service") is None:
        versions = f"opyard {__version__} on Python {platform.python_version()}"
        yield Finding("install", "ok", f"{versions}: the client alone.")
        yield from (
            Finding(each, "skipped", "Only a server needs it.") for each in MACHINE_CHECKS[1:]
        )
        return
    command = [sys.executable, "-P", "-m", "opyard_service.cli.checkup"]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, timeout=_CHECKUP_SECONDS
        )
    except subprocess.TimeoutExpired as expired:
        printed, ending = expired.stdout or b"", f"It did not end within {_CHECKUP_SECONDS} s."
    else:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        printed = done.stdout
        ending = f"The check ended with the status {done.returncode}. {last_words}"
    findings = [Finding(*json.loads(line)) for line in printed.splitlines()]
    yield from findings
    if unmade := [each for each in MACHINE_CHECKS if each not in {f.check for f in findings}]:
        fix = {
            "compiler": "Name another compiler in CC.",
            "store": "See whether another program holds the store, or its disk is stuck.",
            "driver": "See whether `nvidia-smi` works, or serve with --device cpu.",
        }.get(unmade[0], REINSTALL)
        yield Finding(unmade[0], "failed", ending, fix)
        yield from (Finding(each, "skipped", "An earlier check failed.") for each in unmade[1:])


def _connection(url: str | None, token: str | None) -> Iterator[Finding]:
    try:
        with connect(url, token, _ANSWER_SECONDS, retry_seconds=0) as yard:
            server = yard._connection.query("/v1/server", timeout=_ANSWER_SECONDS)
            yield _call(yard, server["version"])
            yield from _remarks_on(yard, server)
    except Error as error:
        is_named = url or os.environ.get("OPYARD_URL")
        if not is_named and "Connection refused" in error.detail:
            detail = "No server is named, and none runs on this machine's port 8470."
            yield Finding("connection", "warning", detail, "Run `opyard serve`, or set OPYARD_URL.")
        else:
            yield Finding("connection", "failed", error.detail, _fix_for(error))


def _call(yard: Client, version: str) -> Finding:
    try:
        total = yard.ops.add(1, 2)
    except Unauthorized as error:
        fix = "Ask an admin for `opyard token create NAME --scope run`."
        return Finding("connection", "warning", error.detail, fix)
    if total != 3:
        fix = "Look at `opyard show add` for a kernel to disable."
        return Finding("connection", "failed", f"{yard.url} says that 1 + 2 is {total}.", fix)
    way = "the stream" if yard.transport == "stream" else "HTTP"
    return Finding("connection", "ok", f"{yard.url} has opyard {version}, and ran a call by {way}.")


def _remarks_on(yard: Client, server: dict[str, Any]) -> Iterator[Finding]:
    if yard.transport == "http" and yard.url.startswith("http:"):
        detail = "The upgrade to the stream failed, so calls are slower."
        fix = "Have the proxy on the way pass the upgrade, as docker/nginx.conf does."
        yield Finding("connection", "warning", detail, fix)
    if server["version"] != __version__:
        detail = f"The server has {server['version']}, and this client {__version__}."
        yield Finding("connection", "warning", detail, "Upgrade the older one.")
    if not server["compilers"][0]["available"]:
        detail = "The server has no C compiler, so it fuses nothing."
        yield Finding("connection", "warning", detail, "Run `opyard doctor` on its machine.")


def _fix_for(error: Error) -> str:
    if isinstance(error, Unauthorized):
        makers = "`opyard token create` makes one, as does `opyard admin-token` on its machine"
        return f"Check --token and OPYARD_TOKEN. If the server needs a token, {makers}."
    if isinstance(error, InvalidValue):
        return "Correct --url and --token, or OPYARD_URL and OPYARD_TOKEN."
    if "CERTIFICATE_VERIFY_FAILED" in error.detail:
        return "Use the name in the certificate, and set SSL_CERT_FILE to its authority's file."
    if error.request_id:
        return f"Try again, and look for the request {error.request_id} in the server's log."
    if isinstance(error, Timeout):
        return "Look for a firewall on the way, and at the server's load."
    return "Check that the server runs, its --host and --port, and whether it is http or https."
