"""From settings to who may call, and how a server's owner gets an admin token."""

import contextlib
import functools
import logging
import os
import shlex
import socket
import stat
import sys
import time
from pathlib import Path

from opyard._core.errors import InvalidValue, NotFound
from opyard._core.wire.addresses import is_loopback
from opyard_service.api.access import Access
from opyard_service.cli.assembly import open_store
from opyard_service.cli.settings import Settings
from opyard_service.publishing.catalog import FOLLOW_SECONDS, Catalog
from opyard_service.publishing.principals import ADMIN, administrator
from opyard_service.publishing.tokens import digest_of, replace_admin_token
from opyard_service.store.engines import locate
from opyard_service.store.session import Reader

TOKEN_FILE = "admin-token.sha256"
"""Where release 0.1.0 kept the hash of the admin token that it made."""

_log = logging.getLogger("opyard")


def build_access(settings: Settings, catalog: Catalog) -> Access:
    access = functools.partial(
        Access, stored=catalog.tokens, stale_seconds=settings.bounds.stale_seconds
    )
    if settings.token and settings.no_auth:
        raise InvalidValue("--no-auth and an admin token contradict each other. Remove one.")
    if settings.token:
        return access(admin_digest=digest_of(settings.token))
    is_local = is_loopback(settings.host)
    names = frozenset(name.strip().lower() for name in settings.allowed_hosts)
    if settings.no_auth:
        if not is_local:
            names |= {settings.host.lower(), socket.gethostname().lower()}
        return access(without_token="anybody", hosts=names, any_address=not is_local)
    built = access(
        admin_digest=_digest_in_file(settings),
        without_token="local users" if is_local else "nobody",
        hosts=names,
    )
    if built.needs_token and not built.admin_digest:
        _offer_admin_token(settings, catalog)
    return built


def new_admin_token(settings: Settings) -> str:
    """Write one straight to the store. Running servers have it by the time that this returns."""
    place = locate(settings.store) if isinstance(settings.store, str) else settings.store
    if isinstance(place, Path) and not place.exists():
        raise NotFound(f"There is no store at {place}. Give the server's --data-dir or --database.")
    store = open_store(settings)
    with contextlib.closing(store.database), store.writing(ADMIN) as writer:
        token = replace_admin_token(writer)
    if (file := settings.data_dir / TOKEN_FILE).exists():
        advice = f"The token of {file} works too, until you delete that file and restart."
        print(f"note: {advice}", file=sys.stderr)
    time.sleep(2 * FOLLOW_SECONDS)
    return token


def _offer_admin_token(settings: Settings, catalog: Catalog) -> None:
    """If the store has no admin. Output that is not a terminal is a log, which others read."""
    with catalog.store.reading() as reader:
        if _has_admin(reader):
            return
    if not sys.stdout.isatty():
        advice = "There is no admin token. To make one, run %s. With Docker Compose, begin with %s."
        _log.warning(advice, _command_for(settings), "`docker compose exec SERVICE`")
        return
    with catalog.writing(administrator(ADMIN)) as writer:
        if _has_admin(writer):  # from a replica that started at the same time
            return
        token = replace_admin_token(writer)
    print(f"admin token (shown only now; `opyard admin-token` replaces it): {token}", flush=True)


def _has_admin(reader: Reader) -> bool:
    return any("admin" in each.scopes.split() and not each.revoked for each in reader.tokens())


def _command_for(settings: Settings) -> str:
    if settings.database:  # whose URL may hold a password
        return "`opyard admin-token`, with this server's --database or OPYARD_DATABASE"
    return f"`opyard admin-token --data-dir {shlex.quote(str(settings.data_dir))}`"


def _digest_in_file(settings: Settings) -> bytes | None:
    path = settings.data_dir / TOKEN_FILE
    if not path.exists():
        return None
    status = path.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        raise InvalidValue(
            f"Another user could have written {path}, and so chosen the admin token. "
            "Delete it, or if it is sound, make it this user's alone."
        )
    try:
        digest = bytes.fromhex(path.read_text())
    except ValueError:
        digest = b""
    if len(digest) != len(digest_of("")):
        raise InvalidValue(f"{path} is damaged. Delete it, and run `opyard admin-token`.")
    return digest
