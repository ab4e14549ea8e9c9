"""The language of conditions, and what it sees of a call."""

import pytest

from opyard import Rejected, Spec
from opyard._core.dtypes import DType, as_dtype
from opyard_service.registry.conditions import MAX_LENGTH, Condition, Expression
from opyard_service.registry.declarations import Library
from opyard_service.registry.facts import facts_of, facts_of_dtype, names_for
from opyard_service.registry.op import Call
from opyard_service.registry.signatures import Axis


@Library().op(dimensions={"rows": lambda call: call[0].shape[0]})
def probe(
    x: Spec, bias: Spec | None, factor: Spec, more: list[Spec], axis: Axis, mode: str, to: DType
) -> Spec:
    return Spec((*x.shape, 2), to)


CALL = Call(
    probe,
    [Spec((4, 6), "float16"), None, Spec((), "int64")],
    {"axis": 1, "mode": "fast", "to": as_dtype("int8")},
    [None, None, 3],
)


def unmet(text):
    condition = Condition(text)
    assert condition.names <= names_for(probe)
    return condition.first_unmet(facts_of(CALL))


@pytest.mark.parametrize(
    "text",
    [
        "dtype in floats and size >= 48 and axis == -1",
        "dtype in halves and dtype not in integers and factor.dtype in signed",
        "ndim == 2 and out.ndim == 3 and x.size == 24",
        "x.shape == (4, 6) and x.shape[-1] % 3 == 0",
        "rows * 2 - 1 == 7 and rows // 3 + 1 == 2",
        "inputs == 2 and outputs == 1",
        "mode in ['fast', 'exact'] and to == 'int8'",
        "bias.dtype is None and factor.value == 3 and x.value is None",
        "1 < rows <= 4 < size",
        "min(x.shape) == 4 and max(rows, 9) == 9",
        "ndim == 5 or not mode == 'slow'",
    ],
)
def test_a_condition_sees_specs_dimensions_counts_and_attributes(text):
    assert unmet(text) is None
    assert unmet(f"not ({text})")


def test_the_first_clause_that_fails_is_quoted_with_the_values_that_it_saw():
    assert unmet("ndim == 2 and size >= 4096 and axis == 0") == "size >= 4096 (size is 48)"
    assert unmet("rows > 9 or mode == 'x'") == "rows > 9 or mode == 'x' (rows is 4, mode is 'fast')"


@pytest.mark.parametrize(
    "text",
    [
        "x.shape[2] > 0",
        "bias.size > 0",
        "more.size > 0",
        "size % 0 == 0",
        "mode > 1",
        "min(()) == 0",
        "mode * 999999999999 == 1",
        "x.shape * 999999999999 == 1",
        f"{'9' * 400} * 1.0 > 0",
    ],
)
def test_a_clause_that_makes_no_sense_for_a_call_is_unmet(text):
    assert unmet(text)


@pytest.mark.parametrize(
    "text",
    [
        "len(x.shape) == 2",
        "x.shape.count == 1",
        "mode.upper() == 'FAST'",
        "min(x.shape, key=abs)",
        "2 ** size > 1",
        "1 << size",
        "size / 2 > 1",
        "[n for n in x.shape]",
        "(lambda: 1)()",
        "(n := 1)",
        "f'{size}'",
        "1 if size else 0",
        "x.shape[1:]",
        "{1: 2}",
        "size > 1; size < 9",
        "import math",
        "",
        "size > \0",
        "(" * 240 + "1" + ")" * 240,
        "[(" * 100 + "1" + ")]:" * 99,
        "1 + " * MAX_LENGTH + "1",
    ],
    ids=lambda text: repr(text[:24]),
)
def test_what_is_not_on_the_whitelist_is_rejected(text):
    with pytest.raises(Rejected):
        Condition(text)


@pytest.mark.parametrize(
    ("text", "may_hold"),
    [
        ("dtype in floats and size > 9", True),
        ("size > 9 and dtype in integers", False),
        ("dtype in integers or size > 9", True),
        ("not size > 9", True),
        ("0 < size < 9", True),
        ("size < 9 < 3", False),
        ("0 < (" * 40 + "size" + ") < 2" * 40, True),
        ("not (size > 9 or dtype in floats)", False),
    ],
)
def test_a_question_with_no_shapes_leaves_their_clauses_open(text, may_hold):
    assert (Condition(text).first_unmet(facts_of_dtype("float32")) is None) is may_hold


def test_the_middle_of_a_chain_is_read_once_however_deep_it_lies():
    asked = []
    condition = Condition("0<(" * 80 + "size" + ")<2" * 80)
    assert condition.first_unmet(lambda name: asked.append(name) or 1) is None
    assert asked == ["size"]


def test_a_count_fits_in_64_bits():
    assert Expression("size").counts(lambda _: 2**63 - 1) == (2**63 - 1,)
    for text in ("size + 1", "*".join("n" * 240)):
        with pytest.raises(Rejected, match="does not fit in 64 bits"):
            Expression(text).counts(lambda _: 2**63 - 1)
