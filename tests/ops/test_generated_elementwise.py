"""The scalar code of every elementwise op, on every pair of edge values of each real dtype.

Many ops share each kernel here, which makes it cheap enough to cover most dtypes in every run.
"""

import functools
import itertools

import numpy as np
import pytest

from support.devices import LOOPS
from support.ops_values import REALS, edges, extreme, kind
from support.ops_ways import OPS
from support.oracles import ORACLES

OPS_PER_KERNEL = 20
MARKS = dict.fromkeys(("bool", "int8", "int64", "uint64", "float32", "float64"), ())
MARKS |= dict.fromkeys(("uint16", "float16"), pytest.mark.slow)
CASES = [pytest.param(x, marks=MARKS.get(x.name, pytest.mark.heavy)) for x in REALS]


def names_for(dtype):
    """The elementwise ops that compute in `dtype` itself, with how many inputs each has."""
    for name, op in OPS.items():
        inputs = [each.name for each in op.schema.inputs]
        if op.loop_rule and inputs in (["x"], ["x1", "x2"]) and not op.schema.attributes:
            args = (edges(dtype)[-1:],) * len(inputs)
            oracle = ORACLES[name]
            if oracle.takes(dtype, args, {}) and oracle.dtypes(args, {})[0] in (dtype, np.bool_):
                yield name, len(inputs)


@pytest.mark.parametrize("dtype", CASES, ids=str)
def test_fused_ops_match_their_oracles_on_all_pairs_of_edge_values(yard, dtype):
    pairs = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T
    x1, x2 = np.concat([pairs, extreme(np.random.default_rng(0), (2, 500), dtype)], axis=1)
    exponents = x2 & np.iinfo(dtype).max if kind(dtype) == "i" else x2
    calls = list(names_for(dtype))

    def arguments(name, count, x1, x2, exponents):
        return (x1, exponents if name == "pow" else x2)[:count]

    @yard.jit
    def everything(*inputs):
        results, ties = {}, []
        for start in range(0, len(calls), OPS_PER_KERNEL):
            group = calls[start : start + OPS_PER_KERNEL]
            made = {name: yard.ops[name](*arguments(name, n, *inputs)) for name, n in group}
            # One value that reads them all draws them into one kernel.
            ties.append(functools.reduce(np.logical_xor, made.values()))
            results |= made
        return results, ties

    with yard.profile() as steps:
        results, _ = everything(x1, x2, exponents)
    assert {step.kernel for step in steps} == {LOOPS}
    assert len(steps) <= 8
    for name, count in calls:
        ORACLES[name].check(results[name], arguments(name, count, x1, x2, exponents), {}, name)
