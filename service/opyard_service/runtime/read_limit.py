"""What a token may read and call, when it is limited to some namespaces."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import TypeVar

from opyard_service.registry.snapshot import Snapshot

T = TypeVar("T")


class ReadLimit:
    """To its holder, what clients have published elsewhere does not exist. Built-in ops and
    plugins' are for everyone."""

    def __init__(self, namespaces: Iterable[str]) -> None:
        self._prefixes = tuple(f"{each}." for each in namespaces)
        self._latest = Snapshot(), Snapshot()
        self.digest = hashlib.sha256(repr(self._prefixes).encode()).hexdigest()[:16]

    def allows(self, name: str) -> bool:
        return name.startswith(self._prefixes)

    def view(self, snapshot: Snapshot) -> Snapshot:
        """For looking up and listing names. An op in it may call others that are not."""
        whole, view = self._latest
        if whole is not snapshot:
            self._latest = snapshot, (view := self._filtered(snapshot))
        return view

    def require_ops(self, snapshot: Snapshot, names: Iterable[str]) -> None:
        view = self.view(snapshot)
        for name in names:
            view.overloads(name)

    def _filtered(self, snapshot: Snapshot) -> Snapshot:
        hidden = {key for key, op in snapshot.ops.items() if op.version and not self.allows(key)}

        def shown(by_op: Mapping[str, T]) -> dict[str, T]:
            return {key: each for key, each in by_op.items() if key not in hidden}

        return dataclasses.replace(
            snapshot,
            ops=shown(snapshot.ops),
            kernels=shown(snapshot.kernels),
            functions=shown(snapshot.functions),
            expanders=shown(snapshot.expanders),
            runnable={},
            findings={},
        )
