"""Where a store is, and how to connect to it."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from opyard._core.errors import InvalidValue, Unavailable
from opyard_service.store import files

WAIT_SECONDS = 600
"""How long a writer waits for its turn."""

# Without these, a connection to a host that has vanished would wait for hours.
_LIBPQ_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}


def locate(url: str) -> sa.URL | Path:
    """A PostgreSQL database, or an SQLite file. No error quotes `url`, for its password."""
    advice = "--database is a URL like postgresql://user@host/name or sqlite:////path/to/file."
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidValue(advice) from None
    backend = parsed.get_backend_name()
    if backend == "sqlite" and parsed.database not in (None, "", ":memory:") and not parsed.host:
        return Path(str(parsed.database)).absolute()
    if backend not in ("postgres", "postgresql"):
        raise InvalidValue(advice)
    # The password ends at its first @, and the rest of it would be shown as the host's name.
    if parsed.password is not None and url.split(":", 2)[2].count("@") > 1:
        raise InvalidValue("--database has an @ too many. In a password, write it as %40.")
    return parsed


def postgres(url: sa.URL) -> sa.Engine:
    url = url.set(drivername="postgresql+psycopg", query={**_LIBPQ_DEFAULTS, **url.query})
    try:
        return sa.create_engine(url, pool_pre_ping=True)
    except ImportError:
        advice = "PostgreSQL needs opyard's extra postgres: pip install 'opyard[postgres]'."
        raise Unavailable(advice) from None
    except sa.exc.ArgumentError:
        raise InvalidValue("--database has hosts and ports that do not pair up.") from None


def sqlite(file: Path) -> sa.Engine:
    if not files.is_present(file):
        files.create(file)
    # With no isolation level, Python leaves BEGIN to us, and DDL is part of a transaction.
    arguments = {"timeout": WAIT_SECONDS, "isolation_level": None}
    url = sa.URL.create("sqlite", database=str(file))
    # A file is quick to open, so the connections of a burst are not kept.
    engine = sa.create_engine(url, connect_args=arguments, pool_size=1, max_overflow=14)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute("PRAGMA synchronous = EXTRA")

    return engine
