"""The signatures that axis rules give are those of the textbook. tests/cluster runs them."""

import pytest

from opyard import Spec
from opyard_service.compiler.transforms.shard.signatures import signatures
from opyard_service.ir.examples import program_of
from opyard_service.registry.op import sample
from support.ops_ways import OPS, SNAPSHOT


def of(*shape, dtype="float32"):
    return Spec(shape, dtype)


def found(op, given, workers=2):
    """Besides all-B, which comes first."""
    call = program_of(SNAPSHOT, OPS[op], given).nodes[-1].call
    whole, *others = (
        f"{' '.join(str(sbp) for sbp, spec in zip(inputs, call.inputs, strict=True) if spec)}"
        f" > {output}".replace("(", "").replace(")", "")
        for inputs, (output,), *_ in signatures(call, workers)
    )
    assert set(whole) == set("B >")
    return set(others)


X, BOOLS = of(4, 6), of(4, 6, dtype="bool")
INTEGERS = of(4, 6, dtype="int32")
BY_ROW_OR_COLUMN = "S0 S0 > S0, S1 S1 > S1"
TABLE = [
    ("exp", sample(X), "S0 > S0, S1 > S1"),
    ("maximum", sample(X, of(6)), "S0 B > S0, S1 S0 > S1"),
    ("maximum", sample(of(4, 1), of(1, 6)), "S0 B > S0, B S1 > S1"),
    ("add", sample(X, X), f"{BY_ROW_OR_COLUMN}, P P > P"),
    ("subtract", sample(X, X), f"{BY_ROW_OR_COLUMN}, P P > P"),
    ("multiply", sample(X, X), BY_ROW_OR_COLUMN),
    ("multiply", sample(INTEGERS, INTEGERS), f"{BY_ROW_OR_COLUMN}, P B > P, B P > P"),
    ("multiply", sample(X, 0.5), "S0 B > S0, S1 B > S1, P B > P"),
    ("divide", sample(X, 24), "S0 B > S0, S1 B > S1, P B > P"),
    *(("multiply", sample(X, by), "S0 B > S0, S1 B > S1") for by in (1.5, 0, -0.5, 1e-60)),
    *(("divide", sample(X, by), "S0 B > S0, S1 B > S1") for by in (0.5, 0, -2, float("inf"))),
    ("matmul", sample(X, of(6, 8)), "S0 B > S0, B S1 > S1, S1 S0 > P"),
    ("matmul", sample(of(4, 1, 1), of(4, 1, 1)), "S0 S0 > S0"),
    ("sum", sample(of(4, 6, 8), axis=1), "S0 > S0, S2 > S1, S1 > P, P > P"),
    ("max", sample(X, axis=0), "S1 > S0, S0 > Pmaximum"),
    ("min", sample(X, axis=1), "S0 > S0, S1 > Pminimum"),
    ("softmax", sample(X), "S0 > S0"),
    ("layer_norm", sample(X, of(6)), "S0 B > S0"),
    ("permute_dims", sample(of(4, 6, 8), (2, 0, 1)), "S2 > S0, S0 > S1, S1 > S2, P > P"),
    ("reshape", sample(X, (8, 3)), "S0 > S0, P > P"),
    ("reshape", sample(of(3, 4), (12,)), "P > P"),  # 2 rows and 1 are not 6 elements and 6
    ("concat", sample([X, X], axis=0), "S1 S1 > S1, P P > P"),
    ("take", sample(X, of(8, dtype="int64"), axis=0), "B S0 > S0, S1 B > S1, P B > P"),
    # Partial sums pass through no cast, and are never bools.
    ("astype", sample(X, "int32"), "S0 > S0, S1 > S1"),
    ("add", sample(BOOLS, BOOLS), BY_ROW_OR_COLUMN),
]


@pytest.mark.parametrize(("op", "given", "expected"), TABLE, ids=[row[0] for row in TABLE])
def test_an_op_has_just_these_signatures(op, given, expected):
    assert found(op, given) == set(expected.split(", "))


def test_a_convolution_splits_its_batch():
    assert "S0 B > S0" in found("conv", sample(of(4, 2, 8, 8), of(6, 2, 3, 3)))


def test_an_axis_that_is_shorter_than_the_workers_is_not_split():
    assert found("exp", sample(X), workers=5) == {"S1 > S1"}
