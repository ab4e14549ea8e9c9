"""`while_loop`, `cond` and `scan` in a trace. Each is one node, whose graphs are its functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.number import Number
from opyard._array.symbol import Symbol, is_number
from opyard._core.dtypes import result_type
from opyard._core.errors import InvalidValue
from opyard._core.lengths import is_supposed
from opyard._core.spec import Spec
from opyard._tracing import local_control
from opyard._tracing.frontend.calls.native import Evaluated
from opyard._tracing.frontend.context import CONTEXT, Contents
from opyard._tracing.frontend.state.undo_log import Attempt, changed_by
from opyard._tracing.lines import users_line
from opyard._tracing.local_control import Code
from opyard._tracing.regions import Region
from opyard._tracing.states import Nesting, state_and_output
from opyard._tracing.trace import Trace

Function: TypeAlias = Callable[..., Any]
Traced: TypeAlias = Callable[[Trace, list[Any]], list[Any]]
Runner: TypeAlias = Callable[[Traced, Code, list[Any]], Any]
"""Given an op's code for a trace, its code for NumPy and its operands, it runs one of the two."""

_READ_ONLY = "{} cannot be written to. Write to a copy, and return that."


def in_trace(traced: Traced, _: Code, leaves: list[Any]) -> Any:
    return traced(CONTEXT.get().trace, leaves)


def while_loop(keep_going: Function, step: Function, state: Any, run: Runner = in_trace) -> Any:
    nesting, keep_going, step = Nesting(state, "state"), Evaluated(keep_going), Evaluated(step)

    def test(leaves: list[Any]) -> list[Any]:
        return [_flag(keep_going(nesting.of(leaves)), "What keep_going gives")]

    def body(leaves: list[Any]) -> list[Any]:
        return nesting.leaves_of(step(nesting.of(leaves)))

    def traced(trace: Trace, leaves: list[Any]) -> list[Any]:
        loop = _Loop(trace, leaves)
        regions = {"body": loop.settled("the step of a while_loop", body)[0]}
        with _isolated(trace, "the condition of a while_loop") as regions["condition"]:
            trace.result(*test(loop.arguments(_READ_ONLY.format("In keep_going, the state"))))
        return loop.results(
            trace.control("while_loop", leaves, regions, len(leaves), carried=len(leaves))
        )

    return nesting.of(
        run(traced, lambda leaves: local_control.while_loop(test, body, leaves), nesting.leaves)
    )


def cond(
    flag: Any, if_true: Function, if_false: Function, *operands: Any, run: Runner = in_trace
) -> Any:
    given, results = Nesting(operands, "operands"), list[Nesting]()

    def branch(function: Function, leaves: list[Any]) -> list[Any]:
        result = Evaluated(function)(*given.of(leaves))
        results.append(results[0] if results else Nesting(result, "result"))
        return results[0].leaves_of(result)

    def traced(trace: Trace, leaves: list[Any]) -> list[Any]:
        if not (isinstance(leaves[0], Symbol) or is_supposed(leaves[0])):
            return picked(leaves, functools.partial(_operand, trace))
        regions, outputs = {}, []
        for name, function in (("if_true", if_true), ("if_false", if_false)):
            with _isolated(trace, "a branch of a cond") as regions[name]:
                outputs.append(branch(function, [_operand(trace, each) for each in leaves[1:]]))
                trace.result(*outputs[-1])
        refs = trace.control("cond", leaves[:1], regions, len(outputs[0]))
        kinds = (Number if all(map(is_number, x)) else Array for x in zip(*outputs, strict=True))
        return [kind(trace, ref) for kind, ref in zip(kinds, refs, strict=True)]

    def picked(leaves: list[Any], read_only: Function = local_control.read_only) -> list[Any]:
        function = if_true if local_control.is_true(leaves[0]) else if_false
        return list(map(local_control.copied, branch(function, list(map(read_only, leaves[1:])))))

    outputs = run(traced, picked, [_flag(flag, "flag"), *given.leaves])
    return results[0].of(outputs)


def scan(
    step: Function,
    state: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    run: Runner = in_trace,
) -> tuple[Any, Any]:
    nesting, rows, outputs = Nesting(state, "state"), Nesting(xs, "xs"), list[Nesting]()
    carried, scanned = len(nesting.leaves), len(rows.leaves)

    def body(leaves: list[Any]) -> list[Any]:
        new, y = state_and_output(
            Evaluated(step)(nesting.of(leaves[:carried]), rows.of(leaves[carried:]))
        )
        outputs[:] = outputs or [Nesting(y, "y")]
        return [*nesting.leaves_of(new), *outputs[0].leaves_of(y)]

    def traced(trace: Trace, leaves: list[Any]) -> list[Any]:
        *operands, steps = leaves
        loop = _Loop(trace, operands[:carried], operands[carried:])
        region, count = loop.settled("the step of a scan", body)
        counts = {"carried": carried, "scanned": scanned, "length": steps}
        return loop.results(
            trace.control("scan", operands, {"body": region}, count, **counts, reverse=reverse)
        )

    def local(leaves: list[Any]) -> list[Any]:
        return local_control.scan(body, leaves[:carried], leaves[carried:-1], leaves[-1], reverse)

    length = length.item() if isinstance(length, np.generic | np.ndarray) else length
    results = run(traced, local, [*nesting.leaves, *rows.leaves, length])
    return nesting.of(results[:carried]), outputs[0].of(results[carried:])


@contextlib.contextmanager
def _isolated(trace: Trace, what: str) -> Iterator[Region]:
    """A region whose functions change only what they give."""
    context, attempt = CONTEXT.get(), Attempt()
    with trace.region(what) as region, context.undo_log.trying(attempt):
        yield region
        for place in changed_by(attempt):
            changes = "writes to an array" if isinstance(place, Contents) else f"changes {place}"
            raise InvalidValue(
                f"{attempt.lines[place]}: This {changes} from outside {region.what}. Make that "
                "part of the state, or write the loop or the branch as plain Python."
            )


def _flag(given: Any, name: str) -> Any:
    return Nesting(False, name).leaves_of(given)[0]


def _operand(trace: Trace, leaf: Any) -> Any:
    if not isinstance(leaf, Array | np.ndarray):
        return leaf
    kind = Number if is_number(leaf) else Array
    return kind(trace, trace.tensor(leaf), read_only=_READ_ONLY.format("An operand of a cond"))


class _Loop:
    """The specs of a loop's state. A Python number in it takes the spec of whatever the body gives
    in its place, so the body is traced again until they have settled."""

    def __init__(self, trace: Trace, state: Sequence[Any], xs: Sequence[Any] = ()) -> None:
        self._trace = trace
        self._specs = list(map(trace.spec, state))
        self._rows = list(map(self._row, xs))

    def _row(self, x: Any) -> Spec:
        spec = self._trace.spec(x)
        if self._trace.has_specs and not spec.ndim:
            raise InvalidValue(f"{users_line()}: A scan goes along axis 0, which {spec} lacks.")
        return Spec(spec.shape[1:], spec.dtype)

    def arguments(self, read_only: str | None = None) -> list[Any]:
        """The state, as inputs of the region that is being traced."""
        return [self._argument(spec, read_only) for spec in self._specs]

    def _argument(self, spec: Spec, read_only: str | None) -> Array:
        kind = Number if spec.weak else Array
        return kind(self._trace, self._trace.argument(spec), read_only=read_only)

    def settled(self, what: str, body: Code) -> tuple[Region, int]:
        """The body's region, and how many values it gives."""
        while True:
            with _isolated(self._trace, what) as region:
                state = self.arguments()
                rows = [self._argument(x, _READ_ONLY.format("A row of xs")) for x in self._rows]
                outputs = body([*state, *rows])
                self._trace.result(*outputs)
                before, self._specs = self._specs, list(map(self._joined, self._specs, outputs))
            if all(old is new for old, new in zip(before, self._specs, strict=True)):
                return region, len(outputs)

    def _joined(self, old: Spec, given: Any) -> Spec:
        """The server refuses any other change."""
        if not old.weak or not (new := self._trace.spec(given)).weak:
            return new if old.weak else old
        dtype = result_type(old.dtype, new.dtype)
        return old if dtype == old.dtype else Spec((), dtype, weak=True)

    def results(self, refs: Sequence[Any]) -> list[Any]:
        numbers = {at for at, spec in enumerate(self._specs) if spec.weak}
        return [(Number if at in numbers else Array)(self._trace, x) for at, x in enumerate(refs)]
