"""A task's program on its way to a worker, with whatever clients have published that it needs."""

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opyard._core.dtypes import NDArray
from opyard._core.version import __version__
from opyard_service.compiler.plan import Lowered
from opyard_service.ir.program import Program
from opyard_service.publishing import formats
from opyard_service.publishing.catalog import Catalog
from opyard_service.registry.declarations import Precision, Published
from opyard_service.registry.op import Op
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot
from opyard_service.store.session import Record


class Entry(NamedTuple):
    record: Record
    published: Published | None = None
    """Of a kernel: what the server's verification found."""
    arrays: Mapping[str, NDArray] = {}
    """Of an op whose body a kernel is checked against: what that body has captured, by digest."""


class Payload(NamedTuple):
    entries: Sequence[Entry]
    """Each op comes after those that it calls."""
    pickled: bytes
    """The program, whose ops go by their keys."""
    pin: str | None
    experimental: bool
    lone: bool
    fuse: bool
    precision: Precision

    def lowered(self, snapshot: Snapshot, device: str) -> Lowered:
        class Reader(pickle.Unpickler):
            persistent_load = staticmethod(snapshot.ops.__getitem__)

        options = (self.pin, self.experimental, self.lone)
        selector = Selector(snapshot, device, *options, measures=True, precision=self.precision)
        return Lowered(Reader(io.BytesIO(self.pickled)).load(), selector, self.fuse)


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return value.key if isinstance(value, Op) else None


def write_payload(program: Program, whole: Lowered, catalog: Catalog) -> bytes:
    selector = whole.selector
    _Writer(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(program)
    # A worker may expand a built-in op into any other, so it gets the kernels of them all.
    keys = dict.fromkeys(
        [*(node.call.op.key for node in program.all_nodes()), *catalog.built_in_ops]
    )
    seen: set[str] = set()
    entries = [entry for key in keys for entry in _entries(key, selector.snapshot, catalog, seen)]
    options = (selector.pin, selector.experimental, selector.lone, whole.fuse, selector.precision)
    return pickle.dumps(Payload(entries, pickled.getvalue(), *options))


def _entries(key: str, snapshot: Snapshot, catalog: Catalog, seen: set[str]) -> Iterator[Entry]:
    if key in seen:
        return
    seen.add(key)
    if defined := catalog.defined.get(key):
        for callee in defined.op.uses or ():
            yield from _entries(callee, snapshot, catalog, seen)
        specs, read = formats.arrays_of(defined.record.definition), catalog.engine.weights.read
        yield Entry(defined.record, arrays={digest: read(digest, x) for digest, x in specs.items()})
    usable = (k.published for k in snapshot.kernels.get(key, ()) if not k.unavailable)
    if verdicts := {each.revision: each for each in usable if each}:
        records = catalog.records.get(key.partition("@")[0], ())
        yield from (Entry(r, verdicts[r.revision]) for r in records if r.revision in verdicts)


def fingerprint(snapshot: Snapshot) -> str:
    """Of what is installed: the version, and the built-in ops and kernels with the plugins'."""
    ops = [key for key, op in snapshot.ops.items() if not op.version]
    kernels = [(k.op, k.name) for ks in snapshot.kernels.values() for k in ks if not k.published]
    return hashlib.sha256(repr((__version__, sorted(ops), sorted(kernels))).encode()).hexdigest()
