"""A folder of code that the server runs, which no other user may change."""

import contextlib
import logging
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

CACHED_FILE = re.compile(r"[0-9a-f]{64}\.")

_log = logging.getLogger("opyard")


class NotPrivate(OSError):
    """Other users may write to the folder, and it is not ours to close and empty."""


def is_private(status: os.stat_result) -> bool:
    return _is_trusted(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def opened_private(folder: Path) -> Iterator[Path]:
    """A path to the very folder that was checked, even if another is renamed into its place.

    One that others may write to is first closed and emptied.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        opened = Path(f"/proc/self/fd/{descriptor}")
        if needs_closing(folder, opened):
            _close_and_empty(folder, opened)
        yield opened
    finally:
        os.close(descriptor)


def needs_closing(folder: Path, opened: Path) -> bool:
    """Raises `NotPrivate` where closing it would not do, or might harm what is not ours."""
    status, entry = opened.stat(), folder.lstat()
    if not (_is_trusted(status) and _is_trusted(entry)):
        raise NotPrivate("it belongs to another user")
    if is_private(status):
        return False
    if not os.path.samestat(status, entry):
        raise NotPrivate("it links to a folder that other users may write to")
    if foreign := [name for name in os.listdir(opened) if not CACHED_FILE.match(name)]:
        raise NotPrivate(f"other users may write to it, and {foreign[0]!r} in it is no kernel")
    return True


def _close_and_empty(folder: Path, opened: Path) -> None:
    try:
        opened.chmod(0o700)
        for path in opened.iterdir():
            path.unlink(missing_ok=True)
    except OSError as error:
        detail = f"other users may write to it, and closing it failed: {error.strerror}"
        raise NotPrivate(detail) from None
    if not is_private(opened.stat()):
        raise NotPrivate("other users may write to it, and its file system ignores chmod")
    _log.warning("Other users could write to %s, so it has been closed and emptied.", folder)


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0)
