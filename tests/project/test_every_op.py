"""The benchmark of every op leaves none out."""

import pytest

from benchmarks import every_op
from benchmarks.method import Bench
from benchmarks.namesakes import NOT_TIMED, namesake_of
from benchmarks.op_calls import calls_of, dtypes_of
from support.ops_ways import SNAPSHOT


def test_every_op_is_timed_or_has_a_reason_not_to_be():
    timed = {
        op.name
        for op in every_op.timed_ops()
        if namesake_of(op.name) and dtypes_of(op) and calls_of(op, every_op.SMALL)
    }
    assert timed ^ set(NOT_TIMED) == set(SNAPSHOT.public_ops)


@pytest.mark.heavy
@pytest.mark.cpu
@pytest.mark.parametrize("op", every_op.timed_ops(), ids=lambda op: op.name)
def test_each_op_gives_what_its_namesake_does(yard, op, tmp_path):
    if namesake_of(op.name).library == "PyTorch":
        pytest.importorskip("torch")
    bench = Bench(tmp_path, None, blocks=1)
    assert list(every_op.comparisons(bench, yard, op, every_op.SMALL))
    assert not bench.failures
