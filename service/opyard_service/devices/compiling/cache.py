"""Compiled kernels on disk."""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
from pathlib import Path

from opyard._core.errors import Unavailable
from opyard_service.devices.compiling.private_folder import (
    CACHED_FILE,
    NotPrivate,
    is_private,
    opened_private,
)

MAX_CACHE_BYTES = 2**30

_SLACK = 16  # a trim leaves this share of the limit free, and the next comes once it is written

_log = logging.getLogger("opyard")


class DiskCache:
    """Each file ends with the hash of the rest, since loading a cut one would kill the server.

    Processes share it with no lock: a file appears whole, and any may go at any time. The server
    runs what it reads here, so a folder or a file that another user could write is never read.
    """

    def __init__(self, folder: Path, limit: int = MAX_CACHE_BYTES) -> None:
        self.folder, self.limit = folder, limit
        self.hits = self.misses = 0
        self._room = 0
        """What this process may still write before it looks at the folder again."""
        self._trimming = threading.Lock()
        self._has_warned = False
        try:
            with self.opened():
                pass
        except NotPrivate as error:
            raise Unavailable(
                f"The server will not run the code in {folder}, since {error}. "
                "Move it away, or choose another --data-dir."
            ) from None
        except OSError:
            pass  # the first write makes the folder, or says why it cannot

    def opened(self) -> contextlib.AbstractContextManager[Path]:
        """The folder, once it is known to be private."""
        return opened_private(self.folder)

    def path(self, identity: str, suffix: str) -> Path:
        """`identity` is all that the file depends on: source, flags, compiler and hardware."""
        return self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()}{suffix}"

    def read(self, path: Path) -> bytes | None:
        try:
            with self.opened() as folder:
                content = _read_private(folder / path.name)
        except OSError:
            content = b""
        if hashlib.sha256(content[:-32]).digest() != content[-32:]:
            self.misses += 1
            return None
        self.hits += 1
        return content[:-32]

    def write(self, path: Path, content: bytes) -> bool:
        """Whether it did. A cache that fails costs only time."""
        content += hashlib.sha256(content).digest()
        if len(content) > self.limit:
            return False
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.opened() as folder:
                self._write(folder / path.name, content)
        except OSError as error:
            if self.folder.is_dir() and isinstance(error, FileNotFoundError):
                return False  # another process has trimmed the draft
            self.warn(error)
            return False
        return True

    def _write(self, path: Path, content: bytes) -> None:
        draft = path.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            with self._trimming:
                self._room -= len(content)
                if self._room < 0:
                    self._trim(path.parent, len(content))
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                    file.write(content)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            reason, advice = error.strerror or error, "Choose another --data-dir."
            _log.warning("Kernels are not cached in %s: %s. %s", self.folder, reason, advice)

    def _trim(self, folder: Path, coming: int) -> None:
        """The least recently used go first, and in time the drafts of a process that was killed."""
        files = []
        with os.scandir(folder) as entries:
            for entry in (each for each in entries if CACHED_FILE.match(each.name)):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        slack = self.limit // _SLACK
        free = self.limit - coming - sum(size for _, size, _ in files)
        for _, size, name in sorted(files):
            if free >= slack:
                break
            Path(name).unlink(missing_ok=True)
            free += size
        self._room = min(free, slack)


def _read_private(path: Path) -> bytes:
    if not is_private(path.lstat()):  # a link never is
        return b""
    with contextlib.suppress(OSError):
        os.utime(path)  # which makes it the most recently used
    return path.read_bytes()
