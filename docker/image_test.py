"""Build the image, and check what docs/reference/docker.md promises of it."""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from engines import GRPC_PORT, MODELS, PORT, ROOT, Buildah, Docker, output_of, succeeds
from triton_smoke import write_repository

MAX_MEGABYTES = 700
START_SECONDS = 120
# `docker stop` kills after this long.
STOP_SECONDS = 10

Engine = Docker | Buildah


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def log_of_start(engine: Engine, server: subprocess.Popen[str]) -> str:
    """What the server prints until it is ready, or has exited."""
    deadline = threading.Timer(START_SECONDS, engine.terminate)
    deadline.start()
    log = ""
    try:
        while "opyard ready on" not in log and (line := server.stdout.readline()):
            log += line
    finally:
        deadline.cancel()
    print(log, end="", flush=True)
    return log


@contextlib.contextmanager
def serving(engine: Engine) -> Iterator[list[str]]:
    """Run a healthy server for the block, and give the warnings of its start."""
    _, *health_check = engine.config["Healthcheck"]["Test"]
    with engine.started() as server:
        log = log_of_start(engine, server)
        check("opyard ready on http://0.0.0.0:" in log, "it listens on every address")
        check(not subprocess.call(engine.inside(*health_check)), "the health check passes")
        wrong_port = engine.inside("env", "OPYARD_HTTP_PORT=9", *health_check)
        refusal = subprocess.run(wrong_port, capture_output=True, text=True)
        check(refusal.returncode and "No server" in refusal.stderr, "it fails with no server")
        yield [line for line in log.splitlines() if "warning" in line.lower()]
        engine.terminate()
        rest, _ = server.communicate(timeout=STOP_SECONDS)
        print(rest, end="")
        check("opy_" not in log + rest, "its log holds no token")
        check(server.returncode == 0, "SIGTERM stops it with status 0")


def smoke(engine: Engine, token: str) -> subprocess.CompletedProcess[str]:
    command = engine.beside(sys.executable, str(ROOT / "docker/smoke.py"))
    url = f"http://{engine.address(PORT)}"
    environment = {**os.environ, "OPYARD_URL": url, "OPYARD_TOKEN": token}
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)


def check_smoke(engine: Engine, token: str, claim: str) -> None:
    done = smoke(engine, token)
    print(done.stderr, end="")
    check(done.returncode == 0, claim)


def check_triton(engine: Engine, token: str, claim: str) -> None:
    script = str(ROOT / "docker/triton_smoke.py")
    command = engine.beside(sys.executable, script, *map(engine.address, (PORT, GRPC_PORT)))
    environment = {**os.environ, "OPYARD_TOKEN": token, "no_grpc_proxy": "127.0.0.1"}
    check(not subprocess.call(command, env=environment), claim)


def kernels(engine: Engine) -> set[tuple[str, ...]]:
    """The owner, name and inode of each kernel in the volume. A new compile changes the inode."""
    listing = output_of(*engine.inside("find", "/data", "-name", "*.so", "-printf", r"%U %f %i\n"))
    return {tuple(line.split()) for line in listing.splitlines()}


def megabytes(engine: Engine) -> int:
    usage = output_of(*engine.as_root("du", "-sx", "--apparent-size", "--block-size=MB", "/"))
    return int(usage.partition("MB")[0])


def check_cpu(engine: Engine) -> None:
    size = megabytes(engine)
    check(size < MAX_MEGABYTES, f"the image's {size} MB are under {MAX_MEGABYTES}")
    with serving(engine) as warnings:
        check(succeeds(*engine.inside("python", "-c", "import psycopg")), "it can use PostgreSQL")
        check(succeeds(*engine.inside("test", "-s", "/data/registry.db")), "the store is in /data")
        check("Unauthorized" in smoke(engine, "").stderr, "a call with no token is refused")
        advice = re.search(r"run `(opyard admin-token.*?)`", "".join(warnings))
        check(advice and len(warnings) == 1, "its one warning gives a command that makes a token")
        token = output_of(*engine.inside(*shlex.split(advice[1])))
        check(succeeds(*engine.inside("mountpoint", "/data")), "/data is a volume")
        at_start = kernels(engine)
        check_triton(engine, token, "it serves the mounted repository over HTTP and gRPC")
        check(kernels(engine) == at_start, "that model was compiled before the server was ready")
        check_smoke(engine, token, "the smoke test passes with that token")
        compiled = kernels(engine)
        check(compiled > at_start, "its kernels were compiled into the volume")
        check({owner for owner, *_ in compiled} == {"10001"}, "the server runs as its own user")
    with serving(engine) as warnings:
        check(not warnings, "the second start has no warning")
        check_smoke(engine, token, "the token still works")
        check_triton(engine, token, "the repository is served again")
        check(kernels(engine) == compiled, "no kernel was compiled again")


def check_cuda(engine: Engine) -> None:
    print(f"The image has {megabytes(engine)} MB.")
    with engine.started() as server:
        log = log_of_start(engine, server)
        check("needs a GPU" in log, "it refuses to start with no GPU")
        check(server.wait(STOP_SECONDS) != 0, "its status says so")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", choices=["cuda12", "cuda13"], help="test the cuda target instead")
    parser.add_argument("--suite", default="trixie", help="the base's Debian release")
    options = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opyard-image-")))
        write_repository(folder / MODELS)
        engine = (Docker if Docker.is_available() else Buildah)(folder, cleanup)
        print(f"Building with {type(engine).__name__}, on Debian {options.suite}.", flush=True)
        if options.cuda:
            extra = f"--build-arg=CUDA_EXTRA={options.cuda}"
            engine.build("--target=cuda", extra, suite=options.suite)
            check_cuda(engine)
        else:
            engine.build(suite=options.suite)
            check_cpu(engine)


if __name__ == "__main__":
    main()
