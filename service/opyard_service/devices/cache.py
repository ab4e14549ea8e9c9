"""Compiled kernels on disk."""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import threading
from pathlib import Path

MAX_CACHE_BYTES = 2**30

_OURS = re.compile(r"[0-9a-f]{64}\.")
_SLACK = 16  # a trim leaves this share of the limit free, and the next comes once it is written

_log = logging.getLogger("opyard")


class DiskCache:
    """Each file ends with the hash of the rest, since loading a cut one would kill the server.

    Processes share it with no lock: a file appears whole, and any may go at any time.
    """

    def __init__(self, folder: Path, limit: int = MAX_CACHE_BYTES) -> None:
        self.folder, self.limit = folder, limit
        self.hits = self.misses = 0
        self._room = 0
        """What this process may still write before it looks at the folder again."""
        self._trimming = threading.Lock()
        self._has_warned = False

    def path(self, identity: str, suffix: str) -> Path:
        """`identity` is all that the file depends on: source, flags, compiler and hardware."""
        return self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()}{suffix}"

    def read(self, path: Path) -> bytes | None:
        try:
            content = path.read_bytes()
        except OSError:
            content = b""
        if hashlib.sha256(content[:-32]).digest() != content[-32:]:
            self.misses += 1
            return None
        self.hits += 1
        with contextlib.suppress(OSError):
            os.utime(path)  # which makes it the most recently used
        return content[:-32]

    def write(self, path: Path, content: bytes) -> bool:
        """Whether it did. A cache that fails costs only time."""
        content += hashlib.sha256(content).digest()
        if len(content) > self.limit:
            return False
        draft = path.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._trimming:
                self._room -= len(content)
                if self._room < 0:
                    self._trim(len(content))
                draft.write_bytes(content)
            os.replace(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if self.folder.is_dir() and isinstance(error, FileNotFoundError):
                return False  # another process has trimmed the draft
            self.warn(error)
            return False
        return True

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("Kernels are not cached: %s. Choose another --data-dir.", error)

    def _trim(self, coming: int) -> None:
        """The least recently used go first, and in time the drafts of a process that was killed."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in (each for each in entries if _OURS.match(each.name)):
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
