"""Planning and compiling a model before its first call, on inputs that are made up for it."""

import contextlib
import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidCall, InvalidValue, LimitExceeded, NoKernel
from opyard._core.schema import Operand
from opyard._core.spec import Spec
from opyard_service.compiler.pipeline import Target
from opyard_service.compiler.transforms.axes.passages import Cut
from opyard_service.compiler.transforms.merging import batching_of
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.ir.polling import Poll
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.served import Layout
from opyard_service.registry.op import Op
from opyard_service.registry.selection import KernelPending
from opyard_service.runtime.engine import Engine
from opyard_service.runtime.residents import Owner
from opyard_service.runtime.work import Work, op_work

Declared: TypeAlias = Sequence[int | str | None]

_BATCHES = (1, 2, 8)
_LENGTHS = (32, 8, 128)
"""A plan serves a range of lengths, so most of these calls find one that is already made."""
_LARGE_BATCHES = (16, 32, 64, 128, 256, 512, 1024)
"""As far as a config's `max_batch_size` allows. To run these would take too long."""
_RUN_SECONDS = 30
"""A model's loop may never end on inputs that are made up."""
_SERVER = Owner("", "the server")


def is_model(op: Op) -> bool:
    return bool(op.described)


def declares_batch(op: Op) -> bool:
    """Whether the first axis of each input and output may have any length."""
    inputs, outputs = op.schema.inputs, op.schema.outputs
    return bool(inputs) and all(
        x.shape and type(x.shape[0]) is not int for x in (*inputs, *outputs)
    )


def warm(engine: Engine, op: Op, layout: Layout | None, has_left: Callable[[], bool]) -> None:
    """Raises the first error, if the model took none of the calls."""
    shapes = [_narrowed(each, layout) for each in op.schema.inputs]
    most = layout.max_batch_size if layout and layout.is_limited else 0
    batches = [each for each in _BATCHES if each <= (most or each)]
    failures: dict[tuple[Spec, ...], InvalidCall | None] = {}
    for length, batch in itertools.product(_LENGTHS, batches):
        for specs in _guesses(op, shapes, batch, length):
            if specs not in failures:
                failures[specs] = _failure_on(engine, op, specs, has_left)
            if failures[specs] is None:
                break
    if all(errors := list(failures.values())):
        raise next(filter(None, errors))
    for batch in sorted({min(each, most) for each in _LARGE_BATCHES} - {0, *batches}):
        for specs in _guesses(op, shapes, batch, _LENGTHS[0]):
            with contextlib.suppress(InvalidCall, KernelPending, LimitExceeded):
                work = _work(engine, op, _arrays(engine, specs))
                engine.planner.load(work, Target(), CallContext(has_left=has_left))
                break


def takes_batches(catalog: Catalog, op: Op, poll: Poll) -> bool:
    """Whether each row of each output comes from the same row of the inputs alone."""
    known = catalog.served.takes_batches
    if op not in known and declares_batch(op):
        with contextlib.suppress(NoKernel):  # there may be one later
            known[op] = _keeps_rows_apart(catalog.engine, op, poll)
    return known.get(op, False)


def _keeps_rows_apart(engine: Engine, op: Op, poll: Poll) -> bool:
    shapes = [each.shape or () for each in op.schema.inputs]
    for specs in _guesses(op, shapes, _BATCHES[1], _LENGTHS[0]):
        with contextlib.suppress(InvalidCall):
            work = _work(engine, op, [{"dtype": x.dtype, "shape": list(x.shape)} for x in specs])
            plan = engine.planner.explain(work, Target(), poll=poll).plan
            batching = batching_of(plan, plan.guards.with_hints(plan.guards.hints))
            return set(batching.cuts) == {Cut(0)} and not batching.shared
    return False


def _failure_on(
    engine: Engine, op: Op, specs: Sequence[Spec], has_left: Callable[[], bool]
) -> InvalidCall | None:
    """The run packs the weights, and plans what depends on data."""
    for array in (arrays := _arrays(engine, specs)):
        array.fill(1)
    work = _work(engine, op, arrays)
    try:
        with contextlib.suppress(KernelPending):  # the run waits for its verdict
            engine.planner.load(work, Target(), CallContext(has_left=has_left))
        context = CallContext(time.monotonic() + _RUN_SECONDS, has_left)
        engine.run(work, Target(), context, batch=False)
    except InvalidCall as error:
        return error
    return None


def _arrays(engine: Engine, specs: Sequence[Spec]) -> list[NDArray]:
    return [engine.host_pool.empty(spec.shape, spec.dtype) for spec in specs]


def _work(engine: Engine, op: Op, written: Sequence[Any]) -> Work:
    return op_work(op.schema, written, {}, engine.inputs(_SERVER))


def _narrowed(operand: Operand, layout: Layout | None) -> Declared:
    """Its shape, with the lengths that only the config fixes."""
    if layout is None:
        if operand.shape is None:
            raise InvalidValue(f"The input {operand.label!r} declares no shape.")
        return operand.shape
    port = layout.inputs[operand.label]
    given = layout.shape_of(port._replace(dims=port.dims if port.reshape is None else port.reshape))
    own = [None] * len(given) if operand.shape is None else operand.shape
    return [mine if n < 0 else n for mine, n in zip(own, given, strict=True)]


def _guesses(
    op: Op, shapes: Sequence[Declared], batch: int, length: int
) -> Iterator[tuple[Spec, ...]]:
    """Open lengths differ where they can, since a plan for equal ones serves only equal ones. They
    are equal by name, or else by axis, or else all but the batch's."""
    names = {n for shape in shapes for n in shape if type(n) is str and "batch" in n.lower()}
    groupings: list[Callable[[int, Any], Hashable]]
    groupings = [lambda axis, name: name or axis, lambda axis, _: axis, lambda *_: None]
    for group_of in groupings:
        groups: dict[Hashable, int] = {}
        specs = []
        for operand, shape in zip(op.schema.inputs, shapes, strict=True):
            lengths = []
            for axis, n in enumerate(shape):
                if isinstance(n, int):
                    lengths.append(n)
                elif n in names if names else axis == 0:
                    lengths.append(batch)
                else:
                    lengths.append(groups.setdefault(group_of(axis, n), length * (len(groups) + 1)))
            specs.append(Spec(lengths, operand.dtype))
        yield tuple(specs)
