"""What the parts of the catalog know of the whole."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from opyard_service.publishing.principals import Principal
from opyard_service.registry.declarations import Expander
from opyard_service.registry.op import Op
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.engine import Engine
from opyard_service.store.session import Record, Writer


class Defined(NamedTuple):
    """One version of an op."""

    op: Op
    expander: Expander | None
    record: Record
    depth: int
    """How deep its body nests registered ops."""
    nesting: int
    """Of the loops and branches in its body, with those in its callees'."""


class Contents(Protocol):
    """The `Catalog`, which describes these."""

    engine: Engine
    records: dict[str, list[Record]]
    defined: dict[str, Defined]

    def writing(self, author: Principal) -> contextlib.AbstractContextManager[Writer]: ...
    def republish(self, names: Sequence[str]) -> None: ...
    def settled(self) -> Snapshot: ...
