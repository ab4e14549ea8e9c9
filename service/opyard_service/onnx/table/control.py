"""Branches and loops. Their graphs have a last input for each value that they read from outside,
and `captured` counts those."""

import contextlib
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import value_of, xp
from opyard._core.dtypes import BOOL
from opyard._core.errors import InvalidCall, InvalidValue
from opyard._core.spec import Shape
from opyard_service.ir.builder import recording_builder
from opyard_service.ir.inspection import as_length, constant_of
from opyard_service.ir.regions import Code, as_flag
from opyard_service.onnx.containers import are_alike, closed_over, is_tensor
from opyard_service.onnx.loops import Loop
from opyard_service.onnx.table.common import Sizing, adapts, moved, one_integer, require_lengths
from opyard_service.registry.signatures import Ints, Subgraph

_NO_COUNT = 2**63 - 1


@adapts("If", to="cond")
def branch(
    cond: Sizing, operands: list[Array], *, then_branch: Subgraph, else_branch: Subgraph
) -> Any:
    """Where no one `cond` can hold both branches, each value of the flag gets a plan."""
    flag = as_flag(cond)
    if constant_of(flag) is None:
        with contextlib.suppress(InvalidCall):
            return _either(flag, operands, then_branch, else_branch)
    is_true = recording_builder().resolved(value_of(flag), "onnx.If").scalar
    return (then_branch if is_true else else_branch)(*operands)


def _either(flag: Array, operands: Sequence[Array], *branches: Code) -> Any:
    shapes: dict[int, Shape] = {}

    def checked(code: Code) -> Code:
        def region(*given: Array) -> Any:
            for at, x in enumerate(results := code(*given)):
                if not (is_tensor(x) and are_alike(x.shape, shapes.setdefault(at, x.shape))):
                    raise InvalidValue(f"Its branches differ in their output {at}.")
            return results

        return region

    (if_true, tensors), (if_false, _) = (closed_over(checked(x), operands) for x in branches)
    return xp.cond([flag, *tensors], if_true, if_false)


@adapts("Loop", to="while_loop")
def loop(
    count: Sizing | None,
    cond: Array | None,
    operands: list[Array],
    *,
    body: Subgraph,
    captured: int,
    ranks: Ints,
    outputs: int,
) -> Any:
    """As in ONNX Runtime, the body's flag counts even with no `cond`, and the counter and the flag
    are vectors if the body declares so. `ranks` has what it declares."""

    def step(counter: Any, *given: Array) -> Any:
        own = (counter, xp.astype(True, BOOL))
        return body(*(x[None] if rank else x for x, rank in zip(own, ranks, strict=False)), *given)

    end, flag = _NO_COUNT if count is None else one_integer(count), True if cond is None else cond
    return Loop(step, end, flag, *_parted(operands, captured)).results(outputs)


@adapts("Scan", to="scan")
def scan(
    first: Array | None,
    operands: list[Array],
    *,
    body: Subgraph,
    captured: int,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    opset: int,
    outputs: int,
) -> Any:
    """In opset 8, `first` has the length of each sequence of a batch."""
    own, shared = _parted(operands if opset < 9 or first is None else [first, *operands], captured)
    if not 0 < num_scan_inputs <= len(own) <= outputs + num_scan_inputs:
        raise InvalidValue(f"Its inputs and outputs do not suit num_scan_inputs={num_scan_inputs}.")
    state, xs = _parted(own, num_scan_inputs)
    backwards = _each(len(xs), directions=directions or scan_input_directions)
    if opset < 9:
        return _scan_batch(body, first, state, xs, shared, backwards, outputs)
    axes = _each(len(xs), scan_input_axes=scan_input_axes)
    count = _common_length(xs, axes)
    results = _scanned(body, count, state, xs, shared, axes, backwards, outputs)
    last, stacks = results[: len(state)], results[len(state) :]
    places = _each(len(stacks), scan_output_axes=scan_output_axes)
    flips = _each(len(stacks), scan_output_directions=scan_output_directions)
    stacks = [x[::-1] if flip else x for x, flip in zip(stacks, flips, strict=True)]
    return [*last, *(moved(x, 0, to) for x, to in zip(stacks, places, strict=True))]


def _scanned(
    body: Code,
    count: int,
    state: Sequence[Array],
    xs: Sequence[Array],
    shared: Sequence[Array],
    axes: Ints,
    backwards: Ints,
    outputs: int,
) -> list[Any]:
    def step(counter: Array, *given: Array) -> Any:
        ways = zip(given[len(state) :], axes, backwards, strict=False)
        rows = [xp.take(x, count - 1 - counter if back else counter, at) for x, at, back in ways]
        return [True, *body(*given[: len(state)], *rows, *given[len(state) + len(xs) :])]

    return Loop(step, count, True, state, [*xs, *shared]).results(outputs)


def _scan_batch(
    body: Code,
    lengths: Array | None,
    state: Sequence[Array],
    xs: Sequence[Array],
    shared: Sequence[Array],
    backwards: Ints,
    outputs: int,
) -> list[Any]:
    """Every operand and result has the batch as axis 0. Short sequences' outputs end in zeros."""
    longest = _common_length(xs, [1] * len(xs))
    batched = [*state, *xs, *([] if lengths is None else [lengths])]

    def one(row: Array, *given: Array) -> Any:
        own = [xp.take(x, row, axis=0) for x in given[: len(batched)]]
        count = longest if lengths is None else as_length(own.pop(), "onnx.Scan")
        first, rows = _parted(own, len(xs))
        axes, rest = (0,) * len(xs), given[len(batched) :]
        found = _scanned(body, count, first, rows, rest, axes, backwards, outputs)
        padded = (
            xp.update_slice(xp.zeros((longest, *x.shape[1:]), x.dtype), x, (slice(count),))
            for x in found[len(state) :]
        )
        return [True, *found[: len(state)], *padded]

    batch = _common_length(batched, [0] * len(batched))
    return Loop(one, batch, True, [], [*batched, *shared]).results(outputs)


def _parted(items: Sequence[Array], last: int) -> tuple[list[Array], list[Array]]:
    return list(items[: len(items) - last]), list(items[len(items) - last :])


def _each(count: int, **given: Ints) -> Ints:
    """An attribute that has an entry for each of so many values, and that defaults to zeros."""
    filled = {name: values or (0,) * count for name, values in given.items()}
    require_lengths(count, **filled)
    return filled.popitem()[1]


def _common_length(xs: Sequence[Array], axes: Sequence[int]) -> int:
    lengths = [x.shape[normalize_axis_index(at, x.ndim)] for x, at in zip(xs, axes, strict=True)]
    if any(each != lengths[0] for each in lengths):
        raise InvalidValue(f"The axes that it goes along differ in length: {lengths}.")
    return lengths[0]
