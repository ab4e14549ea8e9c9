"""Reading and writing the store, within one transaction."""

import contextlib
import datetime
import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import sqlalchemy as sa

from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.errors import NotFound, Unavailable
from opyard._core.spec import Spec
from opyard_service.store.database import Database
from opyard_service.store.tables import chunks, history, records, state, tokens, uses

Kind: TypeAlias = Literal["op", "kernel", "array", "token", "request"]

CARRIED_OVER = "carried over"
"""The action that copies a kernel to a new version of its op."""

_CHUNK_BYTES = 2**22
_NAMES_AT_ONCE = 500
_REASON_LENGTH = 4096


class Record(NamedTuple):
    """One version of an op, of a kernel, or of a named array."""

    name: str
    kind: Kind
    kernel: str
    """With the kind "kernel", `name` is that of its op."""
    version: int
    op_version: int
    """The version of its op that a kernel belongs to, or 0."""
    definition: str
    is_current: bool = True
    disabled: str | None = None
    author: str = ""
    created: str = ""
    revision: int = 0

    @property
    def op_key(self) -> str:
        """Of the op that it is, or that it is a kernel of."""
        version = self.version if self.kind == "op" else self.op_version
        return f"{self.name}@{version}" if version else self.name

    @property
    def label(self) -> str:
        of = f" of {self.op_key}" if self.kind == "kernel" else ""
        return f"{self.kind} {self.kernel or self.name}@{self.version}{of}"


class Event(NamedTuple):
    revision: int
    name: str
    kind: Kind
    kernel: str
    version: int
    action: str
    author: str
    at: str
    content: str
    """A hash of the definition."""


class Token(NamedTuple):
    digest: str
    name: str
    scopes: str
    namespaces: str | None
    """Like `scopes`, words with spaces between. None is every namespace."""
    author: str = ""
    created: str = ""
    revoked: str | None = None
    read_namespaces: str | None = None
    """What it may read besides `namespaces`. None is every namespace."""


def digest_of(array: NDArray) -> str:
    """Of a contiguous array's spec and bytes. The store keeps it under this."""
    digest = hashlib.sha256(str(Spec.of(array)).encode())
    digest.update(bytes_of(array).data)
    return digest.hexdigest()


class Reader:
    def __init__(self, connection: sa.Connection) -> None:
        self._execute = connection.execute

    def events(self, *, after: int) -> list[Event]:
        query = sa.select(history).where(history.c.revision > after).order_by(history.c.revision)
        return list(map(Event._make, self._execute(query)))

    def records(self, names: Collection[str] | None = None) -> list[Record]:
        """Oldest first, so an op comes after those that it calls. Many names give all."""
        query = sa.select(records).order_by(records.c.revision)
        if names is not None and len(names) <= _NAMES_AT_ONCE:
            query = query.where(records.c.name.in_(names))
        found = map(Record._make, self._execute(query))
        return [record for record in found if names is None or record.name in names]

    def tokens(self) -> list[Token]:
        order = (tokens.c.created, tokens.c.name, tokens.c.revoked.is_(None))
        return list(map(Token._make, self._execute(sa.select(tokens).order_by(*order))))

    def read_into(self, digest: str, array: NDArray) -> None:
        if not self._is_used(digest):
            raise NotFound(f"The stored array {digest[:12]} has been removed.")
        detail = f"The stored array {digest[:12]} is damaged. Restore the store from a backup."
        damaged = Unavailable(detail, status=500)  # a client would retry a 503
        memory = bytes_of(array)
        for position, start in enumerate(range(0, memory.nbytes, _CHUNK_BYTES)):
            query = sa.select(chunks.c.data).filter_by(digest=digest, position=position)
            data, part = self._execute(query).scalar(), memory[start : start + _CHUNK_BYTES]
            if not isinstance(data, bytes) or len(data) != len(part):
                raise damaged
            part[:] = np.frombuffer(data, np.uint8)
        if digest_of(array) != digest:
            raise damaged

    def _is_used(self, digest: str) -> bool:
        return self._execute(sa.select(uses).filter_by(digest=digest).limit(1)).first() is not None


class Writer(Reader):
    """Each change is an event in the history, with a revision of its own."""

    def __init__(self, connection: sa.Connection, author: str) -> None:
        super().__init__(connection)
        self._author = author
        self._now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def next_version(self, name: str, kind: Kind, kernel: str = "") -> int:
        query = sa.select(sa.func.max(history.c.version))
        last = self._execute(query.filter_by(name=name, kind=kind, kernel=kernel)).scalar()
        return int(last or 0) + 1

    def may_have(self, record: Record) -> bool:
        """Whether its version number has never stood for anything else."""
        same = {key: getattr(record, key) for key in ("name", "kind", "kernel", "version")}
        query = sa.select(history).filter_by(**same).where(history.c.content != _content(record))
        return self._execute(query.limit(1)).first() is None

    def add(
        self, record: Record, arrays: Mapping[str, NDArray], action: str = "registered"
    ) -> None:
        """`arrays` are all those that the record uses, by digest."""
        revision = self._log(record, action)
        if record.is_current:
            self._execute(records.update().where(_siblings(record)).values(is_current=False))
        stamped = record._replace(
            author=record.author or self._author,
            created=record.created or self._now,
            revision=revision,
        )
        self._execute(records.insert().values(stamped._asdict()))
        for digest, array in arrays.items():
            if not self._is_used(digest):
                self._write(digest, bytes_of(array))
            self._execute(uses.insert().values(revision=revision, digest=digest))

    def carry_over(self, kernel: Record, copy: Record) -> None:
        """The copy keeps the kernel's author, and shares its arrays."""
        revision = self._log(copy, CARRIED_OVER)
        stamped = copy._replace(created=self._now, revision=revision)
        self._execute(records.insert().values(stamped._asdict()))
        for digest in self._digests(kernel):
            self._execute(uses.insert().values(revision=revision, digest=digest))

    def reserve(self, op: str) -> None:
        """Give an op its place in the history, with no version."""
        self._log(Record(op, "op", "", 0, 0, ""), "reserved")

    def make_current(self, record: Record) -> None:
        self._log(record, "rolled back to")
        is_it = records.c.version == record.version
        self._execute(records.update().where(_siblings(record)).values(is_current=is_it))

    def set_disabled(self, record: Record, reason: str | None) -> None:
        self._log(record, "disabled" if reason else "enabled")
        # It may quote a crashed process, and must suit PostgreSQL's text and an import.
        reason = reason and reason.replace("\0", "")[:_REASON_LENGTH]
        self._execute(records.update().filter_by(revision=record.revision).values(disabled=reason))

    def remove(self, doomed: Iterable[Record]) -> None:
        """Their arrays go too, unless something else uses them."""
        for record in doomed:
            self._log(record, "removed")
            own, digests = {"revision": record.revision}, self._digests(record)
            self._execute(records.delete().filter_by(**own))
            self._execute(uses.delete().filter_by(**own))
            for digest in itertools.filterfalse(self._is_used, digests):
                self._execute(chunks.delete().filter_by(digest=digest))

    def is_repeat(self, request_id: int | str | None, *subject: str) -> bool:
        """Whether this author has made this request before, on any server. From now on it has.

        A number is not remembered, since a program that counts starts again at each run.
        """
        if not isinstance(request_id, str):
            return False
        name = hashlib.sha256(ascii((self._author, request_id, subject)).encode()).hexdigest()
        if self._execute(sa.select(history).filter_by(name=name, kind="request")).first():
            return True
        self._log(Record(name, "request", "", 0, 0, ""), "made")
        return False

    def add_token(self, token: Token) -> None:
        self._log(Record(token.name, "token", "", 0, 0, ""), "created")
        stamped = token._replace(author=self._author, created=self._now)
        self._execute(tokens.insert().values(stamped._asdict()))

    def revoke(self, token: Token) -> None:
        self._log(Record(token.name, "token", "", 0, 0, ""), "revoked")
        self._execute(tokens.update().filter_by(digest=token.digest).values(revoked=self._now))

    def _digests(self, record: Record) -> list[str]:
        query = sa.select(uses.c.digest).filter_by(revision=record.revision)
        return list(self._execute(query).scalars())

    def _log(self, record: Record, action: str) -> int:
        revision = int(self._execute(sa.select(state)).scalar_one()) + 1
        event = Event(revision, *record[:4], action, self._author, self._now, _content(record))
        self._execute(state.update().values(revision=revision))
        self._execute(history.insert().values(event._asdict()))
        return revision

    def _write(self, digest: str, memory: NDArray) -> None:
        for position, start in enumerate(range(0, memory.nbytes, _CHUNK_BYTES)):
            data = memory[start : start + _CHUNK_BYTES].tobytes()
            self._execute(chunks.insert(), {"digest": digest, "position": position, "data": data})


def _content(record: Record) -> str:
    return hashlib.sha256(f"{record.op_version} {record.definition}".encode()).hexdigest()


def _siblings(record: Record) -> Any:
    """All the versions of one thing."""
    same = ("name", "kind", "kernel", "op_version")
    return sa.and_(*(records.c[column] == getattr(record, column) for column in same))


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        with self.database.transaction(writes=False) as connection:
            yield Reader(connection)

    @contextlib.contextmanager
    def writing(self, author: str) -> Iterator[Writer]:
        """All of it is on disk when the block ends, or none of it is."""
        with self.database.transaction(writes=True) as connection:
            self.database.take_turn(connection)
            yield Writer(connection, author)
