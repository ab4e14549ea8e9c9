"""The traces of a jit function, or of a method for one object."""

import collections
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from opyard._core.cache import Cache
from opyard._core.errors import ArrayLost, Timeout, Unauthorized, Unavailable
from opyard._core.lengths import Binding, LengthSymbol, symbolic
from opyard._tracing.families import Family, Sizes
from opyard._tracing.inference import Answers
from opyard._tracing.lengths import Lengths
from opyard._tracing.traced_graph import BoundGraph, TracedGraph

MAX_TRACES = 128
"""Of those for recent calls, and again of the symbolic ones."""
MAX_REMEMBERED_NODES = 20_000
RETRACES_BEFORE_WARNING = 8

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
        self._warned = False

    def serving(self, sizes: Sizes) -> BoundGraph | None:
        family = self._families.get(sizes.kind)
        return family.serving(sizes) if family else None

    def made(self, sizes: Sizes, trace: Tracing) -> tuple[BoundGraph, str | None]:
        """A new trace, and the user's line that fixed a length in it, if one did."""
        family = self._families.setdefault(sizes.kind, Family(sizes))
        pattern = family.pattern(sizes, lengths := Lengths())
        if lengths.named:
            given = [symbolic(x, lengths) if type(x) is LengthSymbol else x for x in pattern]
            try:
                graph = trace(lengths, sizes.by_leaf(given))
            except (ArrayLost, Timeout, Unauthorized, Unavailable):
                raise
            except Exception:
                pass  # some code takes only real ints, and any other error comes again with those
            else:
                family.traces = [(pattern, graph), *family.traces][:MAX_TRACES]
                self._families.put(sizes.kind, family, weight=len(family.traces))
                return graph.bound(lengths.hints), lengths.fixed_at
        graph = trace(Lengths(), sizes.by_leaf(sizes.values))
        family.needs_ints |= bool(lengths.named)
        return graph.bound(Binding()), None

    def count_retrace(self, function: str, named: dict[str, Hashable], line: str | None) -> None:
        """`named` has the key of each leaf, and `line` is one that fixed a length."""
        last, self._last_traced = self._last_traced, named
        if last is None or self._warned:
            return
        self._retraces.update(name for name, key in named.items() if last.get(name) != key)
        for name, count in self._retraces.most_common(1):
            if count >= RETRACES_BEFORE_WARNING:
                self._warned = True
                warnings.warn(
                    f"{function} has been traced again {count} times because its argument {name!r} "
                    f"changed. {_FIXED.format(line) if line else _STATIC}",
                    stacklevel=5,
                )


_FIXED = (
    "{} needs the value of a length or an int, as len(x), range(n) and np.zeros(n) do. Use "
    "x.shape[0], opyard.scan and yard.xp.zeros there."
)
_STATIC = "Bools, strings, dtypes and ranks are static, as are ints that only plain Python takes."
