"""The graph of a registered op or a model, and the bound on how much of such graphs is copied."""

from collections.abc import Mapping
from dataclasses import dataclass

from opyard._core.errors import LimitExceeded
from opyard._core.graph import Graph
from opyard._core.spec import Spec

MAX_INLINED_BYTES = 2**27


@dataclass(frozen=True)
class StoredGraph:
    graph: Graph
    weights: Mapping[str, Spec]
    """By digest, which is the id of each variable."""
    is_model: bool
    """Its author knows its nodes by name, so errors and plans use those names."""
    counts_streams: bool
    """Otherwise, its draws that name no stream all have the same one."""


class Inlining:
    """Counts each copy of a body. Its nodes are counted too, but one node may be of any size."""

    def __init__(self, free_bytes: int = 0) -> None:
        self._left = MAX_INLINED_BYTES + free_bytes

    def add(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise LimitExceeded(
                "With a copy for each call, the bodies of its functions and ops come to over "
                f"{MAX_INLINED_BYTES:,} bytes. Pass large constants as inputs."
            )
