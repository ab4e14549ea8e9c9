"""Loops and branches: ops that hold regions.

Each region has an input for every operand. Array code may give Python functions for them, which may
also read arrays from outside.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, INT64, DType, kind_of
from opyard._core.errors import InvalidCall, InvalidValue, Rejected
from opyard._core.graph import INPUT, OUTPUT, Graph, Node, Ref
from opyard._core.spec import Spec
from opyard._core.wire.graphs import encode_graph
from opyard_service.ir.builder import internal_call
from opyard_service.ir.inspection import constant_of
from opyard_service.ir.program import Program
from opyard_service.ir.regions import Code, Regions, as_flag, copied
from opyard_service.ir.rules import AxisRule, Update, all_but
from opyard_service.ir.strides import Strided
from opyard_service.ops.common import BUILTINS, uncast
from opyard_service.ops.creation import blank_array
from opyard_service.ops.gathers import OUT_OF_BOUNDS
from opyard_service.ops.gradients import pulled_back
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Subgraph

control = functools.partial(
    BUILTINS.op, variadic_output=True, non_contiguous=True, takes_wanted=True, promote=uncast
)


def _specs(values: Sequence[Any]) -> list[Spec]:
    return [value.spec for value in values]


def _graph(op: str, *args: str | int, inputs: str, outputs: int = 1) -> dict[str, Any]:
    """Of one call, for a sample. Each input is named by a letter."""
    call = Node("result", op, [Ref(each) if isinstance(each, str) else each for each in args])
    results = (Node(f"out{at}", OUTPUT, [Ref(call.name)]) for at in range(outputs))
    return {"graph": encode_graph(Graph((*(Node(x, INPUT) for x in inputs), call, *results)))}


@control()
def while_loop(
    operands: list[Spec], condition: Subgraph, body: Subgraph, carried: int | None = None
) -> list[Spec]:
    """While `condition` gives true, `body` gives new values for the state, which is the first
    `carried` operands, and by default all. Both graphs take every operand. It gives the state."""
    return _specs(body.outputs)


@while_loop.regions
def while_regions(
    operands: list[Array], *, condition: Code, body: Code, carried: int | None
) -> Any:
    carried = len(operands) if carried is None else carried
    _require_counts(len(operands), carried=carried)
    state, shared = operands[:carried], operands[carried:]
    regions = Regions("The body of a while_loop", state, shared=shared)

    def test(*given: Array) -> Any:
        flags = condition(*given)
        if len(flags) != 1:
            raise InvalidValue(f"A loop's condition gives one value, not {len(flags)}.")
        return [as_flag(flags[0])]

    if (traced := regions.loop(body, test, outputs=0)) is None:
        # Its condition draws random numbers, so it must count them in the state as the body does.
        def step(_: Array, *given: Array) -> Any:
            new = body(*given)
            return [*test(*new, *given[carried:]), *new]

        flagged = [*test(*operands), *operands]
        return xp.while_loop(flagged, lambda flag, *_: [flag], step, carried + 1)[1:]
    inputs, (step_region, test_region) = traced
    return regions.results(xp.while_loop(inputs, test_region, step_region, regions.carried))


@while_loop.samples
def while_samples(dtype: DType) -> Iterator[Sample]:
    condition, body = _graph("any", "x", inputs="x"), _graph("zeros_like", "x", inputs="x")
    yield sample([Spec((4,), dtype)], condition, body)


@while_loop.gradient
def while_gradient(*_: Any, **__: Any) -> Any:
    raise Rejected(
        "A gradient cannot pass through a while_loop, since the count of its steps is not known "
        "beforehand. Use scan, with a length."
    )


@control()
def cond(operands: list[Spec], if_true: Subgraph, if_false: Subgraph) -> list[Spec]:
    """The outputs of `if_true` if the first operand is true, and otherwise those of `if_false`.
    Only that graph runs. Both take the other operands."""
    return _specs(if_true.outputs)


@cond.regions
def cond_regions(operands: list[Array], *, if_true: Code, if_false: Code) -> Any:
    if not operands:
        raise InvalidValue("Its first operand is the flag, and there is none.")
    flag, *shared = operands
    if (known := constant_of(flag)) is not None:
        if known:
            if_false = _or_else(if_false, if_true)
        else:
            if_true = _or_else(if_true, if_false)
    regions = Regions("The branches of a cond", [], shared=shared)
    inputs, branches = regions.branches(if_true, if_false)
    return regions.results(xp.cond([as_flag(flag), *inputs], *branches))


def _or_else(skipped: Code, taken: Code) -> Code:
    """A branch that never runs need not suit the call, as in `x[3] if len(x) > 3 else x[0]`."""

    def branch(*given: Array) -> Any:
        try:
            return skipped(*given)
        except InvalidCall:
            return taken(*given)

    return branch


@cond.samples
def cond_samples(dtype: DType) -> Iterator[Sample]:
    branches = _graph("add", "x", "x", inputs="x"), _graph("multiply", "x", "x", inputs="x")
    yield sample([Spec((), BOOL), Spec((3, 4), dtype)], *branches)


@cond.gradient
def cond_gradient(
    g: list[Array], out: Any, operands: list[Array], *, wanted: list[int], **branches: Program
) -> Any:
    def backward(branch: Program) -> Code:
        return lambda: _pulled(branch, operands[1:], g, [at - 1 for at in wanted])

    found = xp.cond(operands[:1], **{name: backward(each) for name, each in branches.items()})
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(operands))))


@control()
def scan(
    operands: list[Spec],
    body: Subgraph,
    carried: int = 0,
    scanned: int = 0,
    length: int | None = None,
    reverse: bool = False,
) -> list[Spec]:
    """Run `body` once for each row of the `scanned` operands, or `length` times. The first
    `carried` operands are the state, the scanned ones come next, and `body` takes the others whole.
    It gives the new state, and then any outputs of that step. The results are the last state, and
    the outputs, stacked. With `reverse` the rows are taken from the last, and each output keeps its
    row's place."""
    specs = _specs(body.outputs)
    assert length is not None
    return [*specs[:carried], *(Spec((length, *x.shape), x.dtype) for x in specs[carried:])]


@scan.regions
def scan_regions(
    operands: list[Array],
    *,
    body: Code,
    carried: int,
    scanned: int,
    length: int | None,
    **how: bool,
) -> Any:
    _require_counts(len(operands), carried=carried, scanned=scanned)
    state, xs, shared = _parts(operands, carried, scanned)
    length = _steps(xs, length)
    rows = [Spec(x.shape[1:], x.dtype) for x in xs]
    regions = Regions("The body of a scan", state, rows, shared)
    traced = regions.loop(body)
    assert traced is not None
    inputs, (region,) = traced
    inputs[regions.carried : regions.carried] = xs
    return regions.results(xp.scan(inputs, region, regions.carried, scanned, length, **how))


@scan.samples
def scan_samples(dtype: DType) -> Iterator[Sample]:
    body = _graph("add", "s", "x", inputs="sx", outputs=2)
    yield sample([Spec((4,), dtype), Spec((3, 4), dtype)], body, carried=1, scanned=1)


def _require_counts(operands: int, **counts: int) -> None:
    if min(counts.values()) < 0 or sum(counts.values()) > operands:
        given = " and ".join(f"{name}={count}" for name, count in counts.items())
        raise InvalidValue(f"It has {operands} operands, which is at odds with {given}.")


def _steps(xs: Sequence[Array], length: int | None) -> int:
    if any(not x.ndim for x in xs):
        raise InvalidValue("A scan goes along axis 0, which a 0-d array lacks.")
    lengths = [x.shape[0] for x in xs] + ([] if length is None else [length])
    if not lengths:
        raise InvalidValue("A scan over no array needs a length.")
    if any(each != lengths[0] for each in lengths) or lengths[0] < 0:
        raise InvalidValue(f"A scan needs one length that is not negative, unlike {lengths}.")
    return lengths[0]


def _parts(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    """So many at a time, and then the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(count)] for count in counts), list(rest)]


@BUILTINS.expander(scan)
def scan_by_counting(
    operands: list[Array], *, body: Program, carried: int, scanned: int, length: int, reverse: bool
) -> Any:
    """The stacked outputs are part of the state, and each step replaces one row of them."""
    state, xs, shared = _parts(operands, carried, scanned)
    rows = _specs(body.outputs[carried:])
    blanks = [blank_array((length, *x.shape), x.dtype) for x in rows]
    if length == 0:
        return [*state, *blanks]

    def step(at: Array, *given: Array) -> Any:
        old, stacked = _parts(given, carried)
        taken = [xp.take(x, at, axis=0) for x in xs]
        new, outputs = _parts(copied(body, [*old, *taken, *shared]), carried)
        pairs = zip(stacked, outputs, strict=True)
        updated = [internal_call(update_row, x, at, row)[0] for x, row in pairs]
        # The count changes last, so that it changes in place.
        return [at - 1 if reverse else at + 1, *new, *updated]

    first = xp.astype(length - 1 if reverse else 0, INT64)
    goes_on = (lambda at, *_: [at >= 0]) if reverse else (lambda at, *_: [at < length])
    return xp.while_loop([first, *state, *blanks], goes_on, step)[1:]


@scan.gradient
def scan_gradient(
    g: list[Array],
    out: Any,
    operands: list[Array],
    *,
    wanted: list[int],
    body: Program,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Any:
    """The loop runs again, and keeps the state before each step. A scan in the other direction
    then takes each step again from its state, and the gradient back through it."""
    _, xs, shared = _parts(operands, carried, scanned)

    def keeping(*given: Array) -> Any:
        return [*copied(body, given)[:carried], *given[:carried]]

    states = (
        xp.scan(operands, keeping, carried, scanned, length, reverse)[carried:] if carried else ()
    )
    flowing = [at for at in range(carried) if kind_of(operands[at].dtype) == "f"]
    of_xs = [at for at in wanted if carried <= at < carried + scanned]
    of_shared = [at for at in wanted if at >= carried + scanned]

    def backward(*given: Array) -> Any:
        of_state, totals, before, rest = _parts(
            given, len(flowing), len(of_shared), carried + scanned
        )
        seeds = [*map(dict(zip(flowing, of_state, strict=True)).get, range(carried)), *rest]
        found = _pulled(body, [*before, *shared], seeds, [*flowing, *of_shared, *of_xs])
        of_state, parts, rows = _parts(found, len(flowing), len(of_shared))
        return [*of_state, *map(xp.add, totals, parts), *rows]

    zeros = [xp.zeros(operands[at].shape, _total_dtype(operands[at])) for at in of_shared]
    state, rows = [*(g[at] for at in flowing), *zeros], [*states, *xs, *g[carried:]]
    found = xp.scan([*state, *rows], backward, len(state), len(rows), length, not reverse)
    gradients = dict(zip([*flowing, *of_shared, *of_xs], found, strict=True))
    return list(map(gradients.get, range(len(operands))))


def _total_dtype(x: Array) -> Any:
    return x.dtype if x.itemsize > 2 else "float32"


def _pulled(
    region: Program, inputs: Sequence[Array], seeds: Sequence[Any], wanted: list[int]
) -> Any:
    watched = [xp.watch(x) if at in wanted else x for at, x in enumerate(inputs)]
    return pulled_back(copied(region, watched), seeds, [watched[at] for at in wanted])


@BUILTINS.op(internal=True, updates=True, non_contiguous=True)
def update_row(x: Spec, index: Spec, row: Spec) -> Spec:
    """`x` with `row` at `index`, which the compiler keeps within axis 0."""
    return Spec.of(x)


@update_row.loop
def update_row_loop(call: Call) -> Update:
    return Update(Strided.dense(call[0]).sliced((0,)), (0,), OUT_OF_BOUNDS)


@update_row.axes
def update_row_axes(call: Call) -> AxisRule:
    of_x = all_but(call[0], 0)
    return AxisRule((of_x, (), of_x[1:]), linear=((0, 2),))


@update_row.reference
def update_row_reference(xp: Any, x: Any, index: Any, row: Any, *, out: Any) -> None:
    out[...] = x  # which NumPy skips if they are the same memory
    out[int(index)] = row
