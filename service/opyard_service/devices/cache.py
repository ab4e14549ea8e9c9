"""Compiled kernels on disk."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

_log = logging.getLogger("opyard")


class DiskCache:
    """Each file ends with the hash of the rest, since loading a cut one would kill the server."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._has_warned = False

    def path(self, identity: str, suffix: str) -> Path:
        """`identity` is all that the file depends on: source, flags, compiler and hardware."""
        return self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()}{suffix}"

    def read(self, path: Path) -> bytes | None:
        try:
            content = path.read_bytes()
        except OSError:
            return None
        return content[:-32] if hashlib.sha256(content[:-32]).digest() == content[-32:] else None

    def write(self, path: Path, content: bytes) -> None:
        """A cache that fails costs only time."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(content + hashlib.sha256(content).digest())
                os.replace(draft, path)
        except OSError as error:
            self.warn(error)

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("Kernels are not cached: %s. Choose another --data-dir.", error)
