"""An SQLite store's file: making it, and what SQLite would not notice about it.

SQLite takes a file of no bytes for a new database. Ours appears with its first page already
written, so an empty one can only have been damaged.
"""

import contextlib
import fcntl
import logging
import os
import sqlite3
import stat
from pathlib import Path

from opyard._core.errors import Unavailable

_SMALLEST_PAGE = 512
_JOURNALS = ("-journal", "-wal")
_REMEDY = "Restore it from a backup, or delete {} to start with an empty store."

_log = logging.getLogger("opyard")


def is_present(file: Path) -> bool:
    """False if no store has been made there. Raises if one was, and has been emptied or lost.

    This comes before SQLite opens the file, since it deletes the journals of an empty one.
    """
    # Journals first: if another server is making the store, its file comes before they do.
    journals = [each for suffix in _JOURNALS if os.path.exists(each := f"{file}{suffix}")]
    if not os.path.exists(file):
        if os.path.islink(file):
            raise Unavailable(f"The store at {file} links to {file.readlink()}, which is missing.")
        if journals:
            detail = f"The store at {file} is missing, though {journals[0]} is still there."
            raise Unavailable(f"{detail} {_REMEDY.format('that')}")
        return False
    if not file.is_file():
        raise Unavailable(f"The store at {file} is not a file. Choose another store.")
    if (size := file.stat().st_size) < _SMALLEST_PAGE:
        raise _cut_short(file, size)
    return True


def require_whole_pages(file: Path, page_size: int) -> None:
    """SQLite notices a missing page, but reads the missing part of one as zeros."""
    if (size := file.stat().st_size) % page_size:
        raise _cut_short(file, size)


def require_writable(file: Path) -> None:
    """A write needs the folder too, for its journal."""
    for path in (file, file.resolve().parent):
        if not os.access(path, os.W_OK):
            raise Unavailable(
                f"The store at {file} cannot be written: {path} is read-only for this user. "
                "Make it writable, or choose another --data-dir or --database."
            )


def close_to_others(file: Path) -> None:
    """A restored copy has the umask's mode. Whoever may write to a store can add an admin token."""
    mode = stat.S_IMODE(file.stat().st_mode)
    if not mode & stat.S_IRWXO:
        return
    try:
        file.chmod(mode & ~stat.S_IRWXO)
    except OSError as error:
        raise Unavailable(
            f"The store at {file} is open to every user, and cannot be closed: {error.strerror}. "
            "Give it to the server's user with chown."
        ) from None


def close_folder_to_others(file: Path) -> None:
    """Whoever may write to its folder can put another store in its place.

    A group is the operator's choice, and so is a shared folder such as /tmp.
    """
    user, folder = os.geteuid(), file.parent
    if not (status := folder.stat()).st_mode & stat.S_IWOTH:
        return
    if file.lstat().st_uid not in (user, 0):
        raise Unavailable(
            f"The store at {file} belongs to another user, in a folder that anyone may write to. "
            f"If you trust it, run `chmod o-w {folder}`."
        )
    if status.st_uid == user and not status.st_mode & stat.S_ISVTX:
        folder.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IWOTH)
        _log.warning("Any user could write to %s, so it has been closed to them.", folder)


def create(file: Path) -> None:
    """An SQLite database with no tables. Of several servers that try at once, one makes it."""
    draft = file.with_name(f"{file.name}.draft")
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX)
            if file.exists():
                draft.unlink(missing_ok=True)
                return
            opened.truncate()
            opened.write(_first_page())
            opened.flush()
            os.fsync(opened)
            draft.rename(file)
    except OSError as error:
        reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise Unavailable(
            f"The store at {file} cannot be made: {reason}. "
            "Choose another --data-dir or --database."
        ) from None


def _first_page() -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        # The file shrinks when arrays are removed. Only an empty database can be told so.
        database.execute("PRAGMA auto_vacuum = FULL")
        return database.serialize()


def _cut_short(file: Path, size: int) -> Unavailable:
    detail = f"The store at {file} is damaged: it has been cut to {size} bytes."
    return Unavailable(f"{detail} It was left untouched. {_REMEDY.format('it')}")
