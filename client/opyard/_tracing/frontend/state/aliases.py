"""Arrays that may be the same array, depending on the path that a call takes.

After `x = u if flag else v`, `x` is a new array with the elements of one of the two. That is right
until one of the three is written to and another is then read. If that happens, the function is
traced again, and keeps the arrays apart at that branch or loop.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from opyard._array.symbol import Symbol, is_scalar, lineage


class Hazard(BaseException):
    """No `except Exception` on the way may catch it."""

    def __init__(self, site: Hashable) -> None:
        self.site = site


@dataclass(eq=False)
class Memory:
    """Of an array and its views."""

    root: Symbol
    is_callers: bool = False
    """The caller reads it afterwards."""
    peers: dict["Memory", Hashable] = field(default_factory=dict)
    """Each that it may be, and the site of the loop or the branch that made that so."""
    stale_by: Hashable | None = None
    """The site that links it to a peer that has been written to."""


class Aliases:
    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}
        self.stale: list[Memory] = []
        self._frozen: Memory | None = None

    def memory(self, array: Symbol) -> Memory:
        if (found := self._memories.get(id(array._family))) is None:
            found = self._memories[id(array._family)] = Memory(lineage(array)[0])
        return found

    def link(self, a: Memory, b: Memory, site: Hashable) -> None:
        a.peers[b] = b.peers[a] = site

    def freeze(self, array: Symbol, site: Hashable) -> None:
        """It must not be written to, and nor must any array that may be it, now or later."""
        if self._frozen is None:
            self._frozen = Memory(Symbol(array._backend, None), is_callers=True)
            self._frozen.root._born = -1
        for each in {(memory := self.memory(array)), *memory.peers} - {self._frozen}:
            self.link(each, self._frozen, site)

    def check_identity(self, a: Symbol, b: Symbol) -> None:
        if (site := self.memory(a).peers.get(self.memory(b))) is not None:
            raise Hazard(site)

    def note_stored(self, array: Symbol) -> None:
        """It outlives the call, so it must be the very array that a later write would reach."""
        memory = self.memory(array)
        for peer, site in memory.peers.items():
            if peer is not self._frozen and (
                peer.is_callers or peer.root._backend is not array._backend
            ):
                raise Hazard(site)
        memory.is_callers = True

    def note_read(self, array: Symbol) -> None:
        memory = self._memories.get(id(array._family)) if self.stale else None
        if memory and memory.stale_by is not None and not is_scalar(array):
            raise Hazard(memory.stale_by)

    def note_write(self, root: Symbol) -> None:
        memory = self._memories.get(id(root._family))
        for peer, site in memory.peers.items() if memory else ():
            if peer.is_callers or peer.root._backend is not root._backend:
                raise Hazard(site)
            if peer.stale_by is None:
                peer.stale_by = site
                self.stale.append(peer)
