"""All that the evaluator knows in one trace."""

import contextlib
import enum
import re
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from opyard._array.number import Number
from opyard._array.symbol import Symbol, value_of, xp
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidCall, within
from opyard._core.graph import Ref
from opyard._tracing.frontend.state.aliases import Aliases
from opyard._tracing.frontend.state.guards import Guards
from opyard._tracing.frontend.state.outside import Outside
from opyard._tracing.frontend.state.places import Place, Variable, Version
from opyard._tracing.frontend.state.promotion import Promotion
from opyard._tracing.frontend.state.undo_log import UndoLog, undo
from opyard._tracing.frontend.state.values import Either, Refusal
from opyard._tracing.frontend.state.widening import Widened
from opyard._tracing.frontend.syntax.sources import (
    is_library,
    is_users_class,
    is_users_module,
    package_of,
)
from opyard._tracing.lines import users_line
from opyard._tracing.trace import Observer, Trace

_UNHASHABLE = re.compile(r"unhashable type: '(Array|Number)'")
_LOCATED = re.compile(r".+?:\d+: ")


class Strategy(enum.IntEnum):
    """For one loop or branch. Each is tried when the one before it has failed."""

    MERGE = 0
    """Arrays from different paths become one new array."""
    KEEP_APART = 1
    """They stay themselves, in an `Either`."""
    UNROLL = 2


class NeedsInput(BaseException):
    """The function writes to a NumPy array that it captures, so that must be an input."""

    def __init__(self, array: NDArray) -> None:
        self.array = array


class Contents(Place):
    """The elements of a traced or a resident array that is no view."""

    __slots__ = ("_root", "_trace")

    def __init__(self, trace: Trace, root: Symbol) -> None:
        super().__init__(root)
        self._trace, self._root = trace, root

    @property
    def holder(self) -> Symbol:
        return self._root

    def get(self) -> Ref:
        return self._trace.contents(self._root)

    def set(self, value: Ref) -> None:
        self._trace.set_contents(self._root, value)
        self._root._family.writes += 1  # so that its views are taken again


class Context(Observer):
    call: Callable[..., Any]
    """`call(function, *args, **kwargs)`, as the evaluator calls anything."""

    def __init__(self, trace: Trace, strategies: Mapping[Hashable, Strategy]) -> None:
        self.trace, self.strategies = trace, strategies
        self.undo_log, self.aliases = UndoLog(), Aliases()
        self.widened = Widened()
        self.outside = Outside(self.undo_log)
        self.promotion = Promotion(trace, self.undo_log, self.outside, self.aliases)
        self.package: str | None = None
        """That of the traced function, whose code is the user's even if it is installed."""
        self.site: Hashable = None
        """The syntax that is being evaluated."""
        self.line: tuple[str, int] | None = None
        self._callers_line = users_line()
        self.raised: BaseException | None = None
        """The last exception of a `raise` or an `assert`."""
        self.rolled: dict[Hashable, bool] = {}
        """The rolled loops that could be unrolled, and whether each took Python's own values."""
        self.copies = 1
        """How many times the short loops around this code write it out."""
        self.written_in: dict[Hashable, list[Contents]] = {}
        """What each loop wrote to when it was last rolled."""
        self.first_writes: dict[int, str] = {}
        """By the id of an array, the line that first wrote to it."""
        self.generators: dict[int, tuple[object, Any]] = {}
        """By id, each of random numbers, and its traced seed. None, if the function seeded it."""
        self.spent_generators: set[int] = set()
        """The seeded ones whose state depends on data."""
        self._classes: dict[type, bool] = {}
        self._assumed: dict[Ref, bool] = {}
        self._negations: dict[Ref, Symbol] = {}

    def strategy(self, site: Hashable) -> Strategy:
        return self.strategies.get(site, Strategy.MERGE)

    def is_users(self, function: Any) -> bool:
        if type(function) is not types.FunctionType:
            return False
        return not is_library(function.__code__.co_filename) or package_of(function) == self.package

    def is_users_module(self, module: types.ModuleType) -> bool:
        return is_users_module(module) or package_of(module) == self.package

    def is_users_class(self, kind: type) -> bool:
        if kind not in self._classes:
            self._classes[kind] = is_users_class(kind) or package_of(kind) == self.package
        return self._classes[kind]

    @property
    def where(self) -> str:
        return "{}:{}".format(*self.line) if self.line else self._callers_line

    def located(self, error: Exception) -> Exception:
        """Our own errors begin with the user's line."""
        if type(error) is TypeError and _UNHASHABLE.search(str(error)):
            error = Refusal("A key, or an item of a set, cannot depend on data. Use np.unique.")
        if isinstance(error, InvalidCall) and not _LOCATED.match(error.detail):
            within(self.where, error)
        return error

    def read(self, place: Place) -> Any:
        return self.resolved(self.outside.read(place))

    def resolved(self, value: Any) -> Any:
        """With what the branches around it have decided."""
        while type(value) is Either and (known := self.known(value.flag)) is not None:
            value = value.if_true if known else value.if_false
        return value

    def known(self, flag: Any) -> bool | None:
        if not isinstance(flag, Symbol):
            return bool(flag)
        if (ref := value_of(flag)) in self._assumed:
            return self._assumed[ref]
        opposite = self._negations.get(ref)
        found = None if opposite is None else self._assumed.get(value_of(opposite))
        return None if found is None else not found

    @contextlib.contextmanager
    def assuming(self, flag: Any, truth: bool) -> Iterator[None]:
        outer = self._assumed
        self._assumed = {**outer, value_of(flag): truth}
        if (opposite := self._negations.get(value_of(flag))) is not None:
            self._assumed[value_of(opposite)] = not truth
        try:
            yield
        finally:
            self._assumed = outer

    def negation(self, flag: Any) -> Any:
        if not isinstance(flag, Symbol):
            return not flag
        if (opposite := self._negations.get(value_of(flag))) is None:
            opposite = self.flag(xp.logical_not(flag))
            self._negations[value_of(opposite)] = flag
        return opposite

    def flag(self, scalar: Any) -> Number:
        """A traced bool as Python's."""
        return Number(self.trace, value_of(xp.as_weak(scalar)), python_type=bool)

    def guards(self) -> Guards:
        """The function has returned. Its stores are undone."""
        undo(self.undo_log.outermost)
        for each in self.outside.snapshots.values():
            if not each.holds():  # native code has written to it
                each.restore()
                raise NeedsInput(each.array)
        return self.outside.guards()

    def note_read(self, array: Symbol) -> None:
        self.aliases.note_read(array)

    def has_made(self, array: NDArray) -> bool:
        return not self.outside.has(self.promotion.root(array))

    def note_download(self, root: Symbol) -> None:
        if self.undo_log.birth(root) < self.undo_log.outermost.began:
            self.outside.require_unchanged(Version(root))

    def is_older_than_step(self, array: Symbol) -> bool:
        return bool(self.undo_log.depth) and self.undo_log.is_old(array)

    def note_write(self, root: Symbol) -> None:
        original = self.promotion.original(root)
        is_captured = isinstance(original, np.ndarray) and self.outside.has(original)
        if is_captured and self.promotion.is_constant_twin(root):
            raise NeedsInput(original)
        self.aliases.note_write(root)
        self.first_writes.setdefault(id(root), self.where)
        if self.undo_log.depth:
            self.undo_log.note(Contents(self.trace, root))


def new_variable(context: Context, name: str, value: Any) -> Variable:
    variable = Variable(cell := types.CellType(), name)
    context.undo_log.note_birth(cell)
    variable.set(value)
    return variable


CONTEXT: ContextVar[Context] = ContextVar("context")
