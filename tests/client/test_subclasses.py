"""A subclass of NumPy's array is refused if its arithmetic differs, wherever it may enter."""

import numpy as np
import pytest

import opyard

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")

SQUARE = np.array([[1.0, 2.0], [3.0, 4.0]])


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


class Labelled(np.ndarray):
    label = "scores"


def assigned(x, a):
    x[...] = a
    return x


ENTRIES = {
    "argument": lambda yard, x, a: yard.jit(lambda a: a * a)(a),
    "nested argument": lambda yard, x, a: yard.jit(lambda p: -p["a"])({"a": a}),
    "captured": lambda yard, x, a: yard.jit(lambda x: x * a)(x),
    "returned": lambda yard, x, a: yard.jit(lambda: a)(),
    "differentiated": lambda yard, x, a: opyard.grad(lambda a, x: (a * x).sum())(a, x),
    "op": lambda yard, x, a: yard.ops.multiply(a, a),
    "variadic op": lambda yard, x, a: yard.ops.concat([SQUARE, a]),
    "put": lambda yard, x, a: yard.put(a),
    "operator": lambda yard, x, a: x * a,
    "ufunc": lambda yard, x, a: np.add(x, a, dtype=np.float32),
    "function": lambda yard, x, a: np.dot(x, a),
    "join": lambda yard, x, a: np.stack([x, a]),
    "assignment": lambda yard, x, a: assigned(x, a),
    "asarray": lambda yard, x, a: yard.xp.asarray(a, dtype="float32"),
    "from_dlpack": lambda yard, x, a: yard.xp.from_dlpack(a),
    "namespace": lambda yard, x, a: yard.xp.tensordot(x, a),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_subclass_with_its_own_arithmetic_is_refused(unfused, entry):
    masked = np.ma.array(SQUARE, mask=SQUARE > 2)
    for a, name in (
        (np.matrix(SQUARE), "matrix"),
        (masked, "masked"),
        (SQUARE.view(WithUnits), "WithUnits"),
    ):
        with pytest.raises(opyard.InvalidCall, match=name):
            ENTRIES[entry](unfused, unfused.put(SQUARE), a)


def test_a_matrix_is_refused_on_the_left_and_in_an_op(unfused):
    matrix = np.matrix(SQUARE)
    with pytest.raises(opyard.InvalidCall, match="matrix"):
        matrix * unfused.put(SQUARE)
    with pytest.raises(opyard.InvalidCall, match="matrix"):
        unfused.register_op("subclasses.scaled", lambda x, w=matrix: x * w)


@pytest.mark.parametrize("entry", ENTRIES)
def test_any_other_subclass_is_its_elements(unfused, tmp_path, entry):
    np.save(tmp_path / "square.npy", SQUARE)
    expected = ENTRIES[entry](unfused, unfused.put(SQUARE), SQUARE)
    for a in np.load(tmp_path / "square.npy", mmap_mode="r"), SQUARE.view(Labelled):
        np.testing.assert_array_equal(ENTRIES[entry](unfused, unfused.put(SQUARE), a), expected)
