"""A node like an earlier one is copied from it, unless more than its arguments' specs matter."""

import numpy as np
import pytest

from support.models import assert_matches, load, model, normal

ALIKE = {
    "several nodes each, on the same input twice or on two": """
        a = Sum(x, x, y)  b = Sum(x, y, x)  c = Sum(a, b, y)  d = Sum(b, a, x)  z = Sub(c, d)""",
    "constants that differ": """
        two = Constant<value_float = 2.0>()  three = Constant<value_float = 3.0>()
        a = Pow(x, two)  b = Pow(y, three)  z = Add(a, b)""",
    "attributes that differ": """
        a = LeakyRelu<alpha = 0.5>(x)  b = LeakyRelu<alpha = 0.25>(y)  z = Add(a, b)""",
    "no node at all": "a = Identity(x)  b = Identity(y)  z = Sub(a, b)",
    "makers that differ": """
        e = Exp(x)  s = ReduceSum(e, last)  a = Log(s)
        m = Abs(y)  t = ReduceSum(m, last)  b = Log(t)
        both = Add(a, b)  z = Add(both, x)""",
}


@pytest.mark.parametrize("nodes", ALIKE.values(), ids=ALIKE)
def test_alike_nodes_each_compute_their_own(yard, nodes):
    head = "(float[3, n] x, float[3, n] y) => (float[3, n] z) <int64[1] last = {1}>"
    op = load(yard, proto := model(f"{head} {{ {nodes} }}"))
    for length in (4, 5):
        assert_matches(op, proto, normal(3, length), normal(3, length, seed=1), atol=1e-4)


def test_shapes_that_are_evaluated_may_differ_under_one_spec(yard):
    text = """(float[6] x) => (float[2, 3] y, float[3, 2] z) {
        wide = ConstantOfShape<value = int64[1] {1}>(large)
        ones = ReduceMax<keepdims = 0>(wide)
        first = Mul(ones, by_rows)  second = Mul(ones, by_columns)
        y = Reshape(x, first)  z = Reshape(x, second)
    }"""
    shapes = {"large": [100], "by_rows": [2, 3], "by_columns": [3, 2]}
    proto = model(text, **{name: np.array(each, np.int64) for name, each in shapes.items()})
    assert_matches(load(yard, proto), proto, normal(6))
