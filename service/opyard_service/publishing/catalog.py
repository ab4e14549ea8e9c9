"""The store's contents in memory, kept in step with the store and with the registry.

A write goes only to the store. It reaches this server as it reaches a replica: by `refresh`.
"""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from opyard._core.errors import NotFound, Unavailable
from opyard._core.graph import Graph
from opyard._core.schema import short_forms
from opyard._core.spec import Spec
from opyard_service.native.sandbox import Sandbox
from opyard_service.publishing import formats
from opyard_service.publishing.contents import Defined
from opyard_service.publishing.kernel_loader import KernelLoader
from opyard_service.publishing.principals import Principal, StoredTokens
from opyard_service.publishing.served import Served
from opyard_service.publishing.short_names import ShortNames
from opyard_service.registry.declarations import Current, Publication
from opyard_service.registry.definitions import OpDefinition, define
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.engine import Engine
from opyard_service.store.session import CARRIED_OVER, Event, Kind, Reader, Record, Store, Writer

FOLLOW_SECONDS = 0.2
"""How often a server looks for what others have written to its store."""
_HISTORY_LENGTH = 200

_log = logging.getLogger("opyard")


class Catalog:
    def __init__(self, engine: Engine, store: Store, sandbox: Sandbox) -> None:
        self.engine, self.store = engine, store
        self.records: dict[str, list[Record]] = {}
        """By name, oldest first."""
        self.defined: dict[str, Defined] = {}
        """By the op's key."""
        self.tokens = StoredTokens()
        self.kernel_loader = KernelLoader(self, sandbox)
        self.short_names = ShortNames()
        self.served = Served()
        self._base = engine.registry.snapshot
        self.built_in_ops = list(self._base.ops)
        self._from_plugins = [name for name in self._base.public_ops if "." in name]
        self._published: dict[str, list[Publication]] = {}
        self._history: dict[str, list[Event]] = {}
        self._last: Event | None = None
        """The latest event that it has taken in."""
        self._lock = threading.RLock()
        self._turn = threading.Lock()
        """Writers queue here, where they hold no connection and keep no revocation out."""
        self._closed = threading.Event()
        self.refresh()
        threading.Thread(target=self._follow, name="opyard-follow", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.kernel_loader.close()
        self.store.database.close()

    @contextlib.contextmanager
    def writing(self, author: Principal) -> Iterator[Writer]:
        """Within it, this catalog is the store's, and no other writer anywhere has a turn."""
        with self._turn:
            with self.store.writing(author.name) as writer:
                with self._lock:
                    self._catch_up(writer)
                author.require_live()
                yield writer
            try:
                self.refresh()
            except Unavailable as error:  # as a 503, it would make the caller write again
                detail = f"The write was made, and shows once the store can be read. {error}"
                raise Unavailable(detail, status=500) from None

    def refresh(self) -> None:
        with self._lock:
            started = time.monotonic()
            with self.store.reading() as reader:
                self._catch_up(reader)
            self.tokens.read_at = started

    def versions(self, name: str, kind: Kind, kernel: str = "", of: int = 0) -> list[Record]:
        """Of an op, an array, or a kernel that belongs to version `of` of its op."""
        key = (kind, kernel, of)
        return [r for r in self.records.get(name, ()) if (r.kind, r.kernel, r.op_version) == key]

    def history(self, name: str) -> list[Event]:
        """The latest writes to a name, oldest first."""
        return self._history.get(name, [])

    def was_carried(self, kernel: Record) -> bool:
        """Whether one of those writes copied it from an earlier version of its op."""
        events = self.history(kernel.name)
        return any(x.revision == kernel.revision and x.action == CARRIED_OVER for x in events)

    def define(
        self, record: Record, definition: OpDefinition, known: Mapping[str, Defined]
    ) -> Defined:
        """`known` has the registered ops that a body may call."""
        if missing := [name for name in definition.uses if "@" in name and name not in known]:
            raise NotFound(f"It calls {missing[0]}, which is not registered.")
        callees = [known[name] for name in definition.uses if "@" in name]
        ops = (each.op for each in callees)
        op, expander = define(record.name, record.version, definition, self._base, ops)
        depth = max((each.depth for each in callees), default=0) + 1
        return Defined(op, expander, record, depth, _nesting(definition.body, known))

    def is_built_in(self, name: str) -> bool:
        return name in self._base.functions

    def meanings(self, short: str) -> list[str]:
        """The ops that a short name means, present or removed. Only plugins' can be several."""
        owner = self.short_names.owner(short)
        if short in self._base.ops or owner == short:
            return [short]
        installed = [name for name in self._from_plugins if short in short_forms(name)]
        return installed or ([owner] if owner else [])

    def republish(self, names: Sequence[str]) -> None:
        """Tell the registry what these names now hold."""
        with self._lock:
            old = [each for name in names for each in self._published.pop(name, ())]
            self._published |= {n: list(self._publications(n)) for n in names if n in self.records}
            new = [each for name in names for each in self._published.get(name, ())]
            if old or new:
                self.engine.registry.exchange(old, new)
                self.engine.planner.follow_registry()

    def settled(self) -> Snapshot:
        """The registry, once any change that is under way has reached it."""
        with self._lock:
            return self.engine.registry.snapshot

    def _follow(self) -> None:
        is_failing = False
        while not self._closed.wait(FOLLOW_SECONDS):
            try:
                self.refresh()
                if is_failing:
                    _log.warning("The store at %s is back.", self.store.database.name)
                is_failing = False
            except Exception as error:  # were this thread to end, no revocation would arrive
                if not is_failing:
                    _log.warning("%s Serving what it held when last read.", error)
                is_failing = True

    def _catch_up(self, reader: Reader) -> None:
        events = reader.events(after=self._last.revision - 1) if self._last else []
        # At the start, and if the store was restored from a backup, everything is read.
        is_sequel = events[:1] == [self._last]
        events = events[1:] if is_sequel else reader.events(after=0)
        if not events and (is_sequel or not self._last):
            return
        names = {event.name for event in events if event.kind not in ("token", "request")}
        names = names if is_sequel else names | set(self.records)
        records = reader.records(names)
        if not is_sequel or any(event.kind == "token" for event in events):
            self.tokens.take(reader.tokens())
        self._take_history(events, self._history if is_sequel else {})
        short_names = self.short_names if is_sequel else ShortNames()
        short_names.add(event.name for event in events if event.kind == "op")
        self.short_names = short_names
        self._take(names, records)
        self._last = events[-1] if events else None

    def _take_history(self, events: list[Event], history: dict[str, list[Event]]) -> None:
        for event in (each for each in events if each.kind != "request"):
            history[event.name] = [*history.get(event.name, [])[1 - _HISTORY_LENGTH :], event]
        self._history = history

    def _take(self, names: set[str], records: list[Record]) -> None:
        by_name: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            by_name[record.name].append(record)
        kept = set(map(_identity, records))
        gone = [r for name in names for r in self.records.get(name, ()) if _identity(r) not in kept]
        for record in (each for each in gone if each.kind == "op"):
            self.defined.pop(record.op_key, None)
        for record in records:
            if record.kind == "op" and record.op_key not in self.defined:
                with _skipped_if_broken(record):
                    definition = formats.decode_op(record.definition)
                    self.defined[record.op_key] = self.define(record, definition, self.defined)
        for name in names:
            self.records[name] = by_name[name]
            if not by_name[name]:
                del self.records[name]
            self._name_array(name)
        self.kernel_loader.forget(gone)
        self.engine.weights.forget({d for r in gone for d in _arrays_if_readable(r)})
        self.republish(sorted(names))

    def _name_array(self, name: str) -> None:
        named = self.engine.weights.named
        arrays = [x for r in self.versions(name, "array") for x in _arrays_if_readable(r).items()]
        if arrays:
            named[name] = arrays[-1]
        else:
            named.pop(name, None)

    def _publications(self, name: str) -> Iterator[Publication]:
        for record in self.records[name]:
            if record.kind == "kernel":
                with _skipped_if_broken(record):
                    yield self.kernel_loader.kernel(record)
            elif record.kind == "op" and (defined := self.defined.get(record.op_key)):
                yield defined.op
                yield from filter(None, [defined.expander])
                # A plugin that was installed since may have taken the name.
                if record.is_current and not self.is_built_in(name):
                    yield Current(defined.op)


def require_readable(store: Store) -> None:
    """A server must not start on a registry of which it can read only a part."""
    with store.reading() as reader:
        records = reader.records()
    for record in records:
        if newer := formats.newer_format(record.definition):
            raise Unavailable(
                f"The store at {store.database.name} has the {record.label} with {newer}, from a "
                "newer opyard. It was left untouched. Upgrade opyard, or choose another store."
            )


def _identity(record: Record) -> Record:
    """Without what may change. In a restored store, a revision may stand for something else."""
    return record._replace(is_current=True, disabled=None)


def _nesting(graph: Graph | None, callees: Mapping[str, Defined]) -> int:
    depths = [0]
    for node in graph.calls if graph else ():
        depths += [callees[node.op].nesting] if node.op in callees else []
        depths += [1 + _nesting(each, callees) for each in node.regions]
    return max(depths)


@contextlib.contextmanager
def _skipped_if_broken(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a damaged definition makes its reader raise
        _log.warning("The stored %s was left out: %s", record.label, error)


def _arrays_if_readable(record: Record) -> dict[str, Spec]:
    with _skipped_if_broken(record):
        return formats.arrays_of(record.definition)
    return {}
