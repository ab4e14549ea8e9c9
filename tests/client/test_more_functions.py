"""The tables of `expressions`, with NumPy as the oracle, and the page of what is left out."""

import numpy as np
import pytest

import opyard
from client import test_functions
from client.expressions import ARGUMENTS, ERRORS, EXPRESSIONS, as_function
from client.test_layouts import leaves
from opyard._array.functions.table import FUNCTIONS
from opyard._array.layouts import layout_of, of_copy
from opyard._array.symbol import ghost_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELSEWHERE = "save savez savez_compressed savetxt array2string array_repr array_str"
"""Those that `test_other_libraries` compares."""


def each_of(expressions):
    return pytest.mark.parametrize("expression", expressions, ids=lambda text: text[:50])


@each_of(EXPRESSIONS)
def test_a_traced_expression_matches_numpy(unfused, assert_same, expression):
    function = as_function(expression)
    assert_same(unfused.jit(function)(*ARGUMENTS), function(*ARGUMENTS))


@pytest.mark.heavy
@pytest.mark.parametrize("order", "CF")
@each_of(EXPRESSIONS)
def test_a_resident_result_has_numpys_values_and_memory(unfused, assert_same, expression, order):
    function, given = as_function(expression), [np.array(x, order=order) for x in ARGUMENTS]
    resident = list(map(unfused.put, given))
    for ours, theirs in zip(leaves(function(*resident)), leaves(function(*given)), strict=True):
        if isinstance(theirs, np.ndarray | np.generic):
            assert of_copy(layout_of(ghost_of(ours))) == of_copy(layout_of(np.asarray(theirs)))
            is_view = [np.may_share_memory(ours, each) for each in resident]
            assert is_view == [np.may_share_memory(theirs, each) for each in given]
            ours = ours.numpy()
        assert_same(ours, theirs)


def test_every_function_is_compared_with_numpy():
    text = "\n".join([*test_functions.EXPRESSIONS, *EXPRESSIONS])
    missing = {each.__name__ for each in FUNCTIONS if f"{each.__name__}(" not in text}
    assert missing == set(ELSEWHERE.split())


@each_of(ERRORS)
def test_a_mistake_raises_what_numpy_raises(run, expression):
    function = as_function(expression)
    kinds = (TypeError, ValueError, IndexError, ZeroDivisionError, AttributeError)
    with pytest.raises(kinds) as theirs:
        function(*ARGUMENTS)
    with pytest.raises(opyard.InvalidCall) as ours:
        run(function, *ARGUMENTS)
    for kind in kinds:
        assert isinstance(ours.value, kind) or not isinstance(theirs.value, kind)
