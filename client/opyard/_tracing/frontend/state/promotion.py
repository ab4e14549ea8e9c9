"""NumPy's own arrays in a trace, such as what `np.zeros(3)` gives.

Each stays NumPy's, so that any library can use it, until traced data is written to it. From then on
its twin, a traced array, has its elements, and each of its views is taken of the twin.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.layouts import layout_of
from opyard._core.dtypes import NDArray
from opyard._core.graph import Ref
from opyard._core.spec import Shape
from opyard._tracing.frontend.state.aliases import Aliases
from opyard._tracing.frontend.state.outside import Outside
from opyard._tracing.frontend.state.places import Whole
from opyard._tracing.frontend.state.undo_log import UndoLog
from opyard._tracing.frontend.state.values import Refusal
from opyard._tracing.trace import Trace

_READ_ONLY = "assignment destination is read-only"


class _View(NamedTuple):
    array: NDArray
    base: NDArray
    take: Callable[[Any], Any]
    shapes: tuple[Shape, Shape]
    """The base's and its own as they were then, since an array's `shape` can be assigned to."""


class _Twin(NamedTuple):
    array: NDArray
    traced: Array
    first: Ref | None
    """The value that has the NumPy array's own elements."""


class Promotion:
    def __init__(self, trace: Trace, undo_log: UndoLog, outside: Outside, aliases: Aliases) -> None:
        self._trace, self._undo_log, self._outside, self._aliases = (
            trace,
            undo_log,
            outside,
            aliases,
        )
        self._views: dict[int, _View] = {}
        self._twins: dict[int, _Twin] = {}
        self._originals: dict[int, tuple[Array, NDArray]] = {}

    def note_view(self, view: NDArray, base: NDArray, take: Callable[[Any], Any]) -> None:
        self._views.setdefault(id(view), _View(view, base, take, (base.shape, view.shape)))

    def root(self, array: NDArray) -> NDArray:
        while (view := self._views.get(id(array))) is not None:
            array = view.base
        return array

    def adopt(self, array: NDArray, traced: Array, first: Ref | None = None) -> None:
        self._twins[id(array)] = _Twin(array, traced, first)
        self._originals[id(traced)] = traced, array

    def current(self, array: NDArray) -> Any:
        """What has its elements now: itself, or a traced array."""
        twin = self._twins.get(id(root := self.root(array)))
        if twin is None:
            self._require_no_twin_shares(root)
        elif twin.traced._value != twin.first:
            return self.traced(array)
        else:
            self._aliases.note_read(twin.traced)
        self._outside.read_elements(root)
        return array

    def is_writable_natively(self, array: NDArray) -> bool:
        """Not if that would have to be undone, or repeated on each step or each call."""
        root = self.root(array)
        return id(root) not in self._twins and not self._undo_log.is_old(root)

    def traced(self, array: NDArray) -> Any:
        if (view := self._views.get(id(array))) is not None:
            base = self.traced(view.base)
            taken = view.take(
                base if view.base.shape == view.shapes[0] else base.reshape(view.shapes[0])
            )
            taken = taken if array.shape == view.shapes[1] else taken.reshape(array.shape)
            self._originals[id(taken)] = taken, array
            return taken
        self._outside.used.add(Whole(array))
        if id(array) not in self._twins:
            self.current(array)
            first = self._trace.constant(array)
            read_only = None if array.flags.writeable else _READ_ONLY
            twin = Array(self._trace, first, read_only=read_only, is_variable=True)
            twin._born, twin._layout = self._undo_log.birth(array), layout_of(array)
            self._aliases.memory(twin).is_callers = self._outside.has(array)
            self.adopt(array, twin, first)
        return self._twins[id(array)].traced

    def twin_of(self, array: Any) -> Any:
        """None, for a NumPy array that has none."""
        if not isinstance(array, np.ndarray):
            return array
        twin = self._twins.get(id(self.root(array)))
        return twin and twin.traced

    def original(self, value: Any) -> Any:
        """The NumPy array that a traced one stands for, if any, since `is` must still know it."""
        return self._originals.get(id(value), (None, value))[1]

    def is_constant_twin(self, root: Any) -> bool:
        twin = self._twins.get(id(self.original(root)))
        return twin is not None and twin.first is not None

    def _require_no_twin_shares(self, array: NDArray) -> None:
        for twin in self._twins.values():
            is_related = array.base is not None or twin.array.base is not None
            is_written = twin.traced._value != twin.first and twin.first is not None
            if is_related and is_written and np.shares_memory(array, twin.array):
                raise Refusal(
                    "This array shares memory with one that traced data was written to, by a view "
                    "that a library made. Copy one of them."
                )
