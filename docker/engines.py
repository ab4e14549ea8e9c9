"""Two ways to build the image and run it: Docker, and buildah where there is no engine."""

import contextlib
import json
import os
import resource
import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
# Not the image's default, so that the health check has to follow the variable.
PORT = 8471
GRPC_PORT = 8480
MODELS = "models"
"""The repository, in an engine's folder."""
ENVIRONMENT = [
    f"--env=OPYARD_HTTP_PORT={PORT}",
    # Nothing listens there, so whatever obeys this fails.
    "--env=http_proxy=http://127.0.0.1:9",
    "--env=no_proxy=",
]

Command = list[str]


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def run(*command: str) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def mount_of_models(folder: Path) -> str:
    return f"--volume={folder / MODELS}:/models:ro"


def secret_options(folder: Path) -> Command:
    """Give the build the host's CA bundle and pip index as secrets, which no layer keeps."""
    options = []
    if bundle := pip_setting("cert") or ssl.get_default_verify_paths().cafile:
        options.append(f"--secret=id=ca-bundle,src={bundle}")
    if index := pip_setting("index-url"):
        (folder / "pip.conf").write_text(f"[global]\nindex-url = {index}\n")
        options.append(f"--secret=id=pip-conf,src={folder / 'pip.conf'}")
    return options


def pip_setting(name: str) -> str | None:
    lines = output_of(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = {key: value.strip("'") for key, _, value in (each.partition("=") for each in lines)}
    keys = (f"{section}.{name}" for section in (":env:", "install", "global"))
    return next((settings[key] for key in keys if key in settings), None)


class Docker:
    """Runs the image as docker-compose.yml does, and publishes it on a free port of loopback."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self._folder = folder
        self._cleanup = cleanup
        self._name = f"opyard-image-test-{os.getpid()}"

    @staticmethod
    def is_available() -> bool:
        return bool(shutil.which("docker")) and succeeds("docker", "info")

    def build(self, *arguments: str, suite: str) -> None:
        options = [*arguments, f"--build-arg=BASE=debian:{suite}-slim", f"--tag={self._name}"]
        run("docker", "build", *options, *secret_options(self._folder), str(ROOT))
        self._cleanup.callback(run, "docker", "image", "rm", self._name)
        self._cleanup.callback(run, "docker", "volume", "rm", "--force", self._name)
        self.config = json.loads(output_of("docker", "image", "inspect", self._name))[0]["Config"]

    def as_root(self, *command: str) -> Command:
        return ["docker", "run", "--rm", "--user=0", "--entrypoint=", self._name, *command]

    @contextlib.contextmanager
    def started(self) -> Iterator[subprocess.Popen[str]]:
        command = ["docker", "run", f"--name={self._name}", f"--volume={self._name}:/data"]
        command += ["--read-only", "--tmpfs=/tmp", "--cap-drop=ALL"]
        command += ["--security-opt=no-new-privileges", mount_of_models(self._folder)]
        command += [f"--publish=127.0.0.1::{each}" for each in (PORT, GRPC_PORT)]
        with logged([*command, *ENVIRONMENT, self._name]) as process:
            try:
                yield process
            finally:
                run("docker", "rm", "--force", self._name)

    def address(self, port: int) -> str:
        return output_of("docker", "port", self._name, str(port))

    def inside(self, *command: str) -> Command:
        return ["docker", "exec", self._name, *command]

    def beside(self, *command: str) -> Command:
        return list(command)

    def terminate(self) -> None:
        run("docker", "kill", "--signal=TERM", self._name)


class Buildah:
    """Needs root. It pulls nothing, and keeps its images in `folder`.

    Chroot isolation shares the caller's network, so the server gets a network namespace that has
    only loopback. It can then bind every address, as it does under Docker.
    """

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        tools = ("buildah", "debootstrap", "ip", "unshare", "nsenter")
        if os.geteuid() or not all(map(shutil.which, tools)):
            sys.exit(f"With no Docker engine, this needs root and {', '.join(tools)}.")
        self._folder = folder
        # vfs works on any file system, but copies every layer whole.
        overlay = self._command("overlay")
        self._buildah = overlay if succeeds(*overlay, "info") else self._command("vfs")
        cleanup.callback(run, *self._buildah, "rm", "--all")

    def _command(self, driver: str) -> Command:
        # The other format, OCI, has no health check.
        settings = ["BUILDAH_FORMAT=docker", "BUILDAH_ISOLATION=chroot", f"TMPDIR={self._folder}"]
        storage = [f"--{each}={self._folder / driver / each}" for each in ("root", "runroot")]
        return ["env", *settings, "buildah", f"--storage-driver={driver}", *storage]

    def build(self, *arguments: str, suite: str) -> None:
        options = [*arguments, f"--build-arg=BASE={self._base(suite)}"]
        options += [*secret_options(self._folder), "--pull-never", "--tag=opyard"]
        subprocess.run([*self._buildah, "bud", *options, str(ROOT)], check=True)
        image = json.loads(output_of(*self._buildah, "inspect", "--type=image", "opyard"))
        self.config = image["Docker"]["config"]
        # The container has the image's volume, which lasts from one run to the next.
        # Docker passes its own limit on open files on, where buildah would set 1,024.
        files = "--ulimit=nofile={}:{}".format(*resource.getrlimit(resource.RLIMIT_NOFILE))
        self._container = output_of(*self._buildah, "from", "--pull-never", files, "opyard")

    def _base(self, suite: str) -> str:
        """Debian's minimal system without its docs, which is how its slim images are made."""
        root = self._folder / "base"
        run("debootstrap", "--variant=minbase", suite, str(root))
        docs = [f"usr/share/{each}/*" for each in ("doc", "info", "locale", "man/*")]
        excluded = "".join(f"path-exclude /{each}\n" for each in docs)
        (root / "etc/dpkg/dpkg.cfg.d/slim").write_text(excluded)
        unwanted = [*docs, "var/cache/apt/*", "var/lib/apt/lists/*"]
        run("rm", "-r", *(str(path) for each in unwanted for path in root.glob(each)))
        container = output_of(*self._buildah, "from", "scratch")
        run(*self._buildah, "add", "--quiet", container, str(root), "/")
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        run(*self._buildah, "config", f"--env=PATH={path}", container)
        run(*self._buildah, "commit", "--quiet", "--rm", container, "base")
        return "localhost/base"

    def as_root(self, *command: str) -> Command:
        return [*self._buildah, "run", "--user=0", self._container, "--", *command]

    @contextlib.contextmanager
    def started(self) -> Iterator[subprocess.Popen[str]]:
        isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        server = self._run(*self.config["Entrypoint"], *self.config["Cmd"])
        with logged([*isolated, *server]) as self._process:
            try:
                yield self._process
            finally:
                if self._process.poll() is None:
                    for each in self._descendants():
                        with contextlib.suppress(psutil.NoSuchProcess):
                            each.kill()

    def address(self, port: int) -> str:
        return f"127.0.0.1:{port}"

    def inside(self, *command: str) -> Command:
        return self.beside(*self._run(*command))

    def beside(self, *command: str) -> Command:
        return ["nsenter", f"--target={self._process.pid}", "--net", *command]

    def terminate(self) -> None:
        """Signal the entry point alone, as Docker does, and not buildah's own processes."""
        entry_point = self.config["Entrypoint"][0]
        next(each for each in self._descendants() if each.name() == entry_point).terminate()

    def _descendants(self) -> list[psutil.Process]:
        return psutil.Process(self._process.pid).children(recursive=True)

    def _run(self, *command: str) -> Command:
        options = [*ENVIRONMENT, mount_of_models(self._folder)]
        return [*self._buildah, "run", *options, self._container, "--", *command]


def logged(command: Command) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes)
