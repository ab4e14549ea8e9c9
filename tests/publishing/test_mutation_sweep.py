"""Right kernels of many kinds are served, and no caller gets the result of a mutant of one.

It takes minutes. `-k softmax` selects one kernel with its mutants.
"""

import contextlib

import numpy as np
import pytest

import opyard
from opyard._core.dtypes import kind_of
from opyard_service.native.code import Code
from opyard_service.publishing.verification.cases import bound_case
from opyard_service.publishing.verification.harness import Fault, Harness
from opyard_service.publishing.verification.judge import TOLERANCES
from publishing.kernel_corpus import KERNELS, WRONG, WRONG_AT_ONE_WIDTH
from support.native import new_op, usage_of
from support.servers import server_thread

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir, allow_native_kernels=True, threads=2) as url_and_engine:
        yield url_and_engine


@pytest.fixture(scope="module")
def yard(served):
    with opyard.connect(served[0]) as client:
        yield client


@pytest.fixture
def op(yard, kernel):
    return kernel.built_in or new_op(yard, kernel.oracle)


@pytest.fixture
def is_right_unchecked(served, op, kernel):
    """What a caller would get for the kernel's own shape, if nothing checked it."""
    engine, (inputs, expected) = served[1], example(kernel, kernel.shape)
    snapshot, code = engine.registry.snapshot, Code(kernel.source, "c", scratch=kernel.scratch)
    case = bound_case(snapshot, snapshot.op(op), inputs, kernel.attrs, [expected])
    with contextlib.closing(Harness(code, engine.keeper.sandbox)) as harness:
        try:
            assert_right(*harness.run(case.call, case.inputs), expected)
        except (AssertionError, Fault):
            return False
    return True


def each_of(kernels):
    return pytest.mark.parametrize("kernel", kernels.values(), ids=kernels)


def example(kernel, shape, seed=0):
    """Inputs, and NumPy's result for them in float64."""
    inputs = kernel.inputs(np.random.default_rng(seed), shape)
    wide = [x.astype(np.float64) if kind_of(x.dtype) == "f" else x for x in inputs]
    return inputs, np.asarray(kernel.oracle(*wide, **kernel.attrs))


def assert_right(actual, expected):
    if tolerance := TOLERANCES.get(actual.dtype.name):
        atol = tolerance * np.median(np.abs(expected))
        np.testing.assert_allclose(actual.astype(np.float64), expected, tolerance, atol)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@contextlib.contextmanager
def published(yard, op, kernel):
    options = {"when": kernel.condition, "scratch": kernel.scratch, "priority": 50}
    report = yard.register_kernel(op, "mine", kernel.source, **options)
    try:
        yield report
    finally:
        yard.remove_kernel(op, "mine")


def call_on(yard, op, kernel, shapes):
    for seed, shape in enumerate(shapes):
        inputs, expected = example(kernel, shape, seed)
        assert_right(yard.ops[op](*inputs, **kernel.attrs), expected)


def listed(yard, op):
    return next(each for each in yard.kernels(op) if each.name == "mine")


def test_the_corpus_has_enough_distinct_kernels():
    assert len({each.source for each in KERNELS.values()}) >= 20
    assert len({each.source for each in (*WRONG.values(), *WRONG_AT_ONE_WIDTH.values())}) >= 100


@each_of(KERNELS)
def test_a_right_kernel_gets_every_call(yard, op, kernel, is_right_unchecked):
    assert is_right_unchecked
    shapes = [kernel.shape, (1, 8), (9, 999), (100, 128), (3, 3)]
    with published(yard, op, kernel) as report:
        assert not [note for note in report.notes if "fails" in note and "broadcast" not in note]
        call_on(yard, op, kernel, shapes)
        usage = usage_of(yard, op)
        assert (usage["calls"], usage["mismatches"]) == (len(shapes), 0)
        assert usage["checks"] >= len(shapes)
        assert listed(yard, op).available


@each_of(WRONG)
def test_a_mutant_is_rejected(yard, op, kernel, is_right_unchecked):
    assert not is_right_unchecked
    with pytest.raises(opyard.Rejected, match="The kernel fails on"), published(yard, op, kernel):
        pass


@each_of(WRONG_AT_ONE_WIDTH)
def test_a_mutant_for_one_width_is_caught_in_service(yard, op, kernel, is_right_unchecked):
    assert not is_right_unchecked
    with published(yard, op, kernel):
        call_on(yard, op, kernel, [(9, 37)])
        assert [usage_of(yard, op)[count] for count in ("calls", "mismatches")] == [1, 0]
        call_on(yard, op, kernel, [kernel.shape, kernel.shape, (35, kernel.shape[1])])
        assert usage_of(yard, op)["mismatches"]
        # It is disabled too only if drawn values show the fault, which for an argmax is luck.
        assert any(f"[9,{kernel.shape[1]}]" in note for note in listed(yard, op).notes)
