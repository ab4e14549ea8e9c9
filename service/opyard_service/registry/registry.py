"""The registry: each change that passes its checks becomes a new snapshot."""

import itertools
import threading
from collections.abc import Iterable

from opyard._core.errors import Rejected
from opyard_service.registry.declarations import (
    Declaration,
    Kernel,
    Publication,
)
from opyard_service.registry.draft import Draft, conditionals_in, label_of
from opyard_service.registry.op import Op
from opyard_service.registry.snapshot import Snapshot


def exchanged(base: Snapshot, old: Iterable[Publication], new: Iterable[Publication]) -> Snapshot:
    """What is in both stays as it is, and so do the plans that read it. Kernels are always put
    back, which gives them the order of `new`."""
    draft, changed, old, new = Draft(base), set(), list(old), list(new)
    staying = {each for each in set(old) & set(new) if not isinstance(each, Kernel)}
    for each in itertools.filterfalse(staying.__contains__, old):
        draft.withdraw(each)
        changed.add(_op_key(each))
    for each in itertools.filterfalse(staying.__contains__, new):
        draft.publish(each)
        changed.add(_op_key(each))
    findings = base.findings.copy()  # readers may be adding to it
    draft.snapshot.findings.update(
        (key, found) for key, found in findings.items() if changed.isdisjoint(found.consulted)
    )
    return draft.snapshot


def _op_key(publication: Publication) -> str:
    op = publication if isinstance(publication, Op) else publication.op
    return op if isinstance(op, str) else op.key


class Registry:
    def __init__(self, *libraries: Iterable[Declaration]) -> None:
        self.snapshot = Snapshot()
        self._lock = threading.Lock()
        self.register(each for library in libraries for each in library)

    def register(self, declarations: Iterable[Declaration]) -> None:
        """Add all of the declarations or none. They may come in any order.

        One fault is raised as it is. Several are raised together, as one `Rejected`.
        """
        with self._lock:
            draft = Draft(self.snapshot)
            faults = list(draft.add_all(list(declarations)))
            if len(faults) > 1:
                listed = "".join(f"\n  {fault}" for fault in faults)
                raise Rejected(f"{len(faults)} declarations are broken:{listed}")
            if faults:
                raise faults[0]
            self.snapshot = draft.snapshot

    def exchange(self, old: Iterable[Publication], new: Iterable[Publication]) -> None:
        """Swap what clients published, which was checked when it was written."""
        with self._lock:
            self.snapshot = exchanged(self.snapshot, old, new)

    def orphans(self) -> list[str]:
        """What still waits for its op. A server reports these once everything is loaded."""
        snapshot = self.snapshot
        return [
            f"{label_of(each)} is for an op that does not exist."
            for each in conditionals_in(snapshot)
            if each.op not in snapshot.ops
        ]
