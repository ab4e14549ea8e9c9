"""When a call needs a new plan or a new compile, and when it does not."""

import numpy as np
import pytest

import opyard
from opyard_service.registry.declarations import OPTIMIZED, Library, planner
from opyard_service.registry.launch import Launch
from support.servers import server_thread


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir) as (url, engine), opyard.connect(url) as yard:
        yield yard, engine


@pytest.fixture
def own(served):
    return served[0]


@pytest.fixture
def planned(served, monkeypatch):
    """The plans that the server loads during the test."""
    device, plans = served[1].hardware.cpu, []
    load = device.load
    monkeypatch.setattr(device, "load", lambda plan, call: plans.append(plan) or load(plan, call))
    return plans


def test_a_new_shape_or_number_needs_no_new_kernel(own):
    def source(shape, number):
        function = own.jit(lambda x: (x - x.max(axis=-1, keepdims=True)) * number)
        (step,) = function.explain(opyard.Spec(shape, "float32")).steps
        return step.source

    assert source((4, 8), 2.5)
    assert source((4, 8), 2.5) == source((3, 7, 5000), -1) == source((1, 9), 0.1)


@pytest.mark.parametrize("op", ["exp", "sum", "softmax", "layer_norm", "var"])
def test_a_small_single_op_compiles_nothing(own, op):
    small, large = (opyard.Spec((rows, 256), "float32") for rows in (4, 4096))
    assert not any(step.source for step in own.explain(op, small).steps)
    assert any(step.source for step in own.explain(op, large).steps)


def test_a_warm_call_is_not_planned_again_whatever_its_data(own, planned):
    function = own.using(fuse=False).jit(lambda x, scale: x * scale + 1)
    assert function(np.ones(2), 2.0).tolist() == [3, 3]
    assert function(np.arange(2.0), 5.0).tolist() == [1, 6]
    assert len(planned) == 1


def test_equal_functions_share_a_plan(own, planned):
    for function in (lambda x: -abs(x), lambda other: np.negative(np.abs(other))):
        assert own.using(fuse=False).jit(function)(np.ones(2)).tolist() == [-1, -1]
    assert len(planned) == 1


def test_specs_strides_numbers_and_options_each_have_their_own_plan(own, planned):
    x = np.arange(4).reshape(2, 2)
    resident = own.put(x)
    transposed = resident.T.wait()
    planned.clear()
    calls = [(x, 1), (x, 1.0), (x, 2), (x[0], 1), (x.astype("i1"), 1)]
    for _ in range(2):
        for array, number in calls:
            np.testing.assert_array_equal(own.ops.add(array, number), array + number, strict=True)
        np.testing.assert_array_equal(np.asarray(resident + 1), x + 1)
        np.testing.assert_array_equal(np.asarray(transposed + 1), x.T + 1)
        own.using(kernel="numpy").ops.add(x, 1)
    assert len(planned) == len(calls) + 3


def test_a_change_to_the_registry_reaches_a_warm_call(served):
    (own, engine), library = served, Library()

    @planner(library, "sign", device="cpu", priority=OPTIMIZED)
    def sevens(site):
        return Launch(lambda x, out: out.fill(7))

    assert own.ops.sign(np.ones(2)).tolist() == [1, 1]
    engine.registry.register(library)
    assert own.ops.sign(np.ones(2)).tolist() == [7, 7]
