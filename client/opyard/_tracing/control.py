"""`while_loop`, `cond` and `scan`, in a trace, on resident arrays and on NumPy's."""

from typing import Any

from opyard._array.symbol import RECORDING
from opyard._tracing import control_nodes
from opyard._tracing.control_nodes import Function, Traced
from opyard._tracing.jit import Jitted, caller_among
from opyard._tracing.local_control import Code
from opyard._tracing.trace import Trace


def while_loop(keep_going: Function, step: Function, state: Any) -> Any:
    """`while keep_going(state): state = step(state)`, as one node. Gives the last state.

    A state is arrays and numbers, in tuples, lists and dicts. Each step must keep its nesting, and
    the shape and the dtype of each array. It may write to its own state, and to nothing outside.
    """
    return control_nodes.while_loop(keep_going, step, state, _run)


def cond(flag: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """`if_true(*operands) if flag else if_false(*operands)`, as one node. Only one of them runs.

    Both must give arrays of the same shapes and dtypes, nested in the same way. If Python already
    has the flag's value, as for `x.shape[0] > 3`, only the branch that it picks is traced.
    """
    return control_nodes.cond(flag, if_true, if_false, *operands, run=_run)


def scan(
    step: Function, state: Any, xs: Any = None, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """`for x in xs: state, y = step(state, x)`, as one node. Gives the last state and `ys`.

    The state is as for `while_loop`. `xs` and `y` may be nested too, or None. Each `x` has one row
    of each array in `xs`, and `ys` has each `y`, stacked. With no `xs`, `length` counts the steps.
    With `reverse` the rows are taken from the last, and each `y` keeps its row's place.
    """
    return control_nodes.scan(step, state, xs, length, reverse, _run)


def _run(traced: Traced, local: Code, leaves: list[Any]) -> Any:
    """Outside a trace, it is one call to the server that has its arrays, if any does."""
    if isinstance(trace := RECORDING.get(), Trace):
        return traced(trace, leaves)
    if (caller := caller_among(leaves)) is None:
        return local(leaves)
    return Jitted(caller, lambda given: _run(traced, local, given), "resident")(leaves)
