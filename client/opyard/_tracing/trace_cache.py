"""The traces of a jit function, or of a method for one object."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from opyard._core.cache import Cache
from opyard._core.lengths import LengthSymbol, symbolic
from opyard._tracing.families import Family, Sizes
from opyard._tracing.frontend.control.loops import FROM_THE_SERVER
from opyard._tracing.frontend.state.guards import Guards
from opyard._tracing.inference import Answers
from opyard._tracing.inputs import Inputs
from opyard._tracing.lengths import Lengths
from opyard._tracing.traced_graph import Arguments, BoundGraph, TracedGraph

MAX_TRACES = 128
"""Of those for recent calls, and again of all that may serve a new one."""
MAX_REMEMBERED_NODES = 20_000
RETRACES_BEFORE_WARNING = 8
MOST_COMPARED_BYTES = 2**24

Tracing: TypeAlias = Callable[[Lengths, Sequence[Any]], TracedGraph]
"""Traces the function, given each leaf's shape or its int."""


class TraceCache:
    def __init__(self) -> None:
        self.recent: Cache[Hashable, BoundGraph] = Cache(MAX_TRACES)
        """By the very shapes and ints of a call, so that a repeated one checks no guard."""
        self.answers: Answers = Cache(MAX_REMEMBERED_NODES)
        self.method: Callable[[], Any] = lambda: None
        """A weak reference to the bound method, which holds the object."""
        self._families: Cache[Hashable, Family] = Cache(MAX_TRACES)
        self._last_traced: dict[str, Hashable] | None = None
        self._retraces: collections.Counter[str] = collections.Counter()
        self._warned: set[str] = set()
        self.fixes_floats = False
        """Each value of a float argument has its own trace."""
        self.unrolled: list[Hashable] = []
        """The loops whose ints have overflowed."""
        self.inputs = Inputs(self.recent, self._families)

    @contextlib.contextmanager
    def fixing_floats(self) -> Iterator[None]:
        """For good, unless the block fails too."""
        self.fixes_floats = True
        try:
            yield
        except Exception:
            self.fixes_floats = False
            raise

    def serving(self, sizes: Sizes, arguments: Arguments) -> BoundGraph | None:
        """If none does since something outside has changed, that may become an input."""
        family, newest = self._families.get(sizes.kind), None
        for graph, binding in family.admitting(sizes) if family else ():
            if graph.serves(arguments.places, arguments.leaves):
                return graph.bound(binding)
            newest = newest or graph
        if newest is not None:
            changes = list(newest.guards.changes())
            newest.is_outdated = not all(change.may_recur for change in changes)
            self.inputs.note(changes, newest.used_places)
            self._retraces.update(f"{change.place}, which it reads," for change in changes[:1])
        return None

    def made(self, sizes: Sizes, trace: Tracing) -> tuple[BoundGraph, str | None]:
        """A new trace, and the user's line that fixed a length in it, if one did."""
        family = self._families.setdefault(sizes.kind, Family(sizes))
        pattern, graph = family.pattern(sizes, lengths := Lengths()), None
        if lengths.named:
            given = [symbolic(x, lengths) if type(x) is LengthSymbol else x for x in pattern]
            try:
                graph = trace(lengths, sizes.by_leaf(given))
            except FROM_THE_SERVER:
                raise
            except Exception:
                pass  # some code takes only real ints, and any other error comes again with those
        if graph is None:
            has_failed, pattern, lengths = bool(lengths.named), sizes.values, Lengths()
            graph = trace(lengths, sizes.by_leaf(sizes.values))
            family.needs_ints |= has_failed
        family.traces = [(pattern, graph), *family.traces][:MAX_TRACES]
        self._families.put(sizes.kind, family, weight=len(family.traces))
        return graph.bound(lengths.hints), lengths.fixed_at

    def count_retrace(
        self, function: str, named: dict[str, Hashable], line: str | None, guards: Guards
    ) -> None:
        """`named` has the key of each leaf, and `line` is one that fixed a length."""
        last, self._last_traced = self._last_traced, named
        compared = sum(each.nbytes for each in guards.snapshots)
        if compared > MOST_COMPARED_BYTES:
            self._warn_once("comparing", _COMPARED.format(function, compared >> 20))
        changed = (name for name, key in named.items() if last and last.get(name) != key)
        self._retraces.update(f"its argument {name!r}" for name in changed)
        for what, count in self._retraces.most_common(1):
            if count >= RETRACES_BEFORE_WARNING:
                self._warn_once(
                    "retracing",
                    f"{function} has been traced again {count} times because {what} changed. "
                    f"{_FIXED.format(line) if line else _STATIC}",
                )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=7)


_COMPARED = (
    "Each call of {} compares {} MiB of NumPy arrays that it captures, in case they have changed. "
    "Put them on the server with yard.put, or make them read-only."
)
_FIXED = "{} needs the value of a length or an int, as a key, a list's index or a library does."
_STATIC = (
    "Bools, strings, dtypes, ranks, objects and the lengths of lists are static, as are numbers "
    "that only plain Python takes."
)
