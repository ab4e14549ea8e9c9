"""An author's own examples, and the further ones that follow from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import FLOATS, INTEGERS, NDArray, as_dtype, kind_of, name_of
from opyard._core.errors import CALLER_ERRORS, InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.examples import program_of
from opyard_service.registry.forms import Form, form_of
from opyard_service.registry.op import Call, Op, Sample
from opyard_service.registry.snapshot import Snapshot


class Case(NamedTuple):
    call: Call
    inputs: Sequence[NDArray | None]
    expected: Sequence[NDArray]

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.call.given)


def bound_case(
    snapshot: Snapshot,
    op: Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Sequence[NDArray],
) -> Case:
    node = program_of(snapshot, op, Sample(tuple(args), dict(kwargs))).nodes[-1]
    call = node.call
    if [each.shape for each in expected] != [spec.shape for spec in call.outputs]:
        found, wanted = (", ".join(str(Spec.of(x)) for x in xs) for xs in (expected, call.outputs))
        raise InvalidValue(f"A case expects {found}, but {call} gives {wanted}.")
    return Case(call, node.constants, expected)


def variations(cases: Sequence[Case], admits: Callable[[Call], bool]) -> dict[Form, list[Case]]:
    """The cases in other dtypes that hold them exactly, and repeated along a loop dimension."""
    found: dict[Form, list[Case]] = {}
    for case in cases:
        for inputs, expected in _varied(case):
            specs = [None if each is None else Spec.of(each) for each in inputs]
            call = Call(case.call.op, specs, case.call.attrs)
            try:
                if [x.shape for x in call.outputs] == [x.shape for x in expected] and admits(call):
                    found.setdefault(form_of(call).short, []).append(Case(call, inputs, expected))
            except CALLER_ERRORS:
                continue
    return found


def _varied(case: Case) -> Iterator[tuple[list[Any], list[NDArray]]]:
    given = [each for each in case.inputs if each is not None]
    if len(given) < len(case.inputs) or not given:
        return
    leading = given[0].dtype
    names = {"f": FLOATS, "i": INTEGERS, "u": INTEGERS}.get(kind_of(leading), [name_of(leading)])
    for dtype in map(as_dtype, names):
        inputs = [x.astype(dtype) if x.dtype == leading else x for x in given]
        if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(inputs, given, strict=True)):
            # What is expected is known only as exactly as the case's own dtype gives it.
            pairs = zip(case.expected, case.call.outputs, strict=True)
            expected = [x.astype(spec.dtype) for x, spec in pairs]
            yield inputs, expected
            if case.call.op.core_ranks is not None and not form_of(case.call).broadcasts:
                yield [np.stack([x] * 3) for x in inputs], [np.stack([x] * 3) for x in expected]
