"""An op that is declared by a gufunc signature has the shapes that NumPy's gufuncs have."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.linalg import _umath_linalg

from opyard import InvalidCall, Spec
from opyard_service.registry.definitions import OpDefinition, define
from opyard_service.registry.facts import facts_of
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot

GUFUNCS = [np.vecdot, _umath_linalg.solve, _umath_linalg.solve1, _umath_linalg.eigh_lo]
SHAPES = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=2)


def call_of(signature, *specs):
    op, _ = define("t.op", 1, OpDefinition(signature), Snapshot(), ())
    return Call(op, specs, {})


def shapes_of(signature, *shapes):
    call = call_of(signature, *(Spec(shape, "float64") for shape in shapes))
    return [spec.shape for spec in call.outputs]


@pytest.mark.parametrize("gufunc", GUFUNCS, ids=lambda gufunc: gufunc.signature)
@given(data=st.data())
def test_shapes_are_accepted_and_refused_as_numpy_does(gufunc, data):
    inputs = f"{gufunc.signature.partition('->')[0]}->()"
    fitting = npst.mutually_broadcastable_shapes(signature=inputs, min_side=0, max_side=3)
    shapes = data.draw(fitting.map(lambda s: s.input_shapes) | st.tuples(*[SHAPES] * gufunc.nin))
    try:
        with np.errstate(all="ignore"):
            results = gufunc(*map(np.ones, shapes))
    except ValueError:
        with pytest.raises(InvalidCall):
            shapes_of(gufunc.signature, *shapes)
    else:
        results = results if gufunc.nout > 1 else [results]
        assert shapes_of(gufunc.signature, *shapes) == [each.shape for each in results]


def test_a_number_is_a_fixed_length():
    assert shapes_of(" (3) , (3) -> (3, 2) ", (5, 3), (3,)) == [(5, 3, 2)]
    with pytest.raises(InvalidCall, match="is 3, but 4"):
        shapes_of("(3),(3)->(3)", (4,), (4,))


@pytest.mark.parametrize(
    "signature", ["", "(n)", "(n)->", "->(n)", "n->n", "(n,)->()", "(n m)->()", "(n)->(m)"]
)
def test_a_malformed_signature_is_refused(signature):
    with pytest.raises(InvalidCall):
        call_of(signature)


def test_a_signature_has_a_limit_even_when_it_comes_in_an_export():
    assert shapes_of("()->()".ljust(1024), (3,)) == [(3,)]
    with pytest.raises(InvalidCall, match="at most 1024 characters"):
        call_of("()->()".ljust(1025))


def test_conditions_see_the_signatures_dimensions():
    call = call_of("(m,d),(n,d)->(m,n)", Spec((9, 2, 3), "int8"), Spec((4, 3), "float32"))
    assert list(map(facts_of(call), "mnd")) == [2, 4, 3]
    assert call.out == Spec((9, 2, 4), "float32")


def test_loop_axes_are_kept_and_core_axes_are_mixed():
    call = call_of("(d),(d)->()", Spec((5, 1, 3), "int8"), Spec((4, 3), "int8"))
    assert call.axes.inputs == ((0, None, None), (1, None))
