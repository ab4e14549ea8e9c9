"""Every op, on every dtype and sample, by every kernel and its expander, against an oracle."""

import zlib

import numpy as np
import pytest

import opyard
from opyard_service.ops.common import unary_samples
from opyard_service.ops.elementwise import binary_samples
from support.devices import KIND, LOOPS, PRODUCT
from support.ops_values import DTYPES, filled, kind, ordinary, several
from support.ops_ways import OF_GRAPHS, OPS, SNAPSHOT, run
from support.oracles import ORACLES

FOR_MAIN_DTYPES = ("blocks", "branchless", "heap", "in_order")
MAIN_DTYPES = ("float32", "float64", "int32", "int64")
GENERATED = (LOOPS, PRODUCT, "tiled", *FOR_MAIN_DTYPES)
COMPILED = (*GENERATED, "fused")
MIDDLE_WIDTHS = ("int16", "int32", "uint16", "uint32")
LIKE_OTHERS = ("int8", "uint64", "float16", "complex128")
"""The quick run has another dtype of each one's kind."""
IN_EVERY_LAYOUT = ("add", "less", "atan2", "abs", "exp")
WITH_COMPLEX_LOOPS = (
    *("add", "subtract", "multiply", "divide", "negative", "positive", "square", "conj", "round"),
    *("real", "imag", "abs", "exp", "equal", "not_equal", "isnan", "isinf", "isfinite", "where"),
    *("copy", "as_weak", "astype", "take", "take_along_axis", "update_slice"),
    *("sum", "cumulative_sum"),
)
ALIKE_FOR_EVERY_DTYPE = ("max_pool", "avg_pool", "resize", "group_norm", "einsum", "quantize")
"""Their samples differ in geometry, and the unfused way runs them all on every dtype."""


def samples(name, dtype):
    return [tuple(each) for each in OPS[name].sample_rule(dtype)]


def is_taken(name, dtype):
    return ORACLES[name].takes(dtype, *filled(samples(name, dtype)[0], ordinary))


def kernels_of(name):
    """Without those that give up precision, which have tests of their own."""
    kernels, device = SNAPSHOT.kernels.get(name, ()), "cpu" if OPS[name].cpu_only else KIND
    exact = (k for k in kernels if k.precision == "exact")
    return [k.name for k in exact if k.device == device and k.name != "winograd"]


def where_it_runs(yard, name):
    """A pin holds for the casts around an op too, so those must be on its device."""
    return yard.using(device="cpu") if OPS[name].cpu_only else yard


def kinds_of(name, way):
    if way == LOOPS and name not in WITH_COMPLEX_LOOPS:
        return "biuf"
    if name.startswith("quantized_"):
        return "iu"
    return {"packed": "f", "cublas": "fc"}.get(way, "biufc")


def cases():
    """Each op is compiled for one dtype, and takes the 8- and 64-bit integers. The rest are heavy.
    The quick run has fewer dtypes, and compiles a third of the ops, which their names choose."""
    for name in sorted(OPS.keys() & ORACLES.keys()):
        taken = [dtype for dtype in DTYPES if is_taken(name, dtype)]
        quick = np.dtype("float32" if np.float32 in taken else "int32")
        is_chosen = zlib.crc32(name.encode()) % 3 == 0
        for way in kernels_of(name) + ["fused", "unfused"] * (name in SNAPSHOT.expanders):
            for dtype in (x for x in taken if way not in FOR_MAIN_DTYPES or x.name in MAIN_DTYPES):
                if kind(dtype) in kinds_of(name, way):
                    is_heavy = dtype != quick if way in COMPILED else dtype.name in MIDDLE_WIDTHS
                    is_slow = way in (LOOPS, "fused") and not is_chosen
                    is_slow |= dtype != quick if way == "view" else dtype.name in LIKE_OTHERS
                    marks = [pytest.mark.heavy] if is_heavy else [pytest.mark.slow] * is_slow
                    yield pytest.param(name, way, dtype, id=f"{name}-{way}-{dtype}", marks=marks)


def samples_by(way, name, dtype):
    """Every sample, but for those that would cost a compile and run no code of their own.

    The shared elementwise samples differ only in layout, which an op's scalar code never sees.
    Where an expander works on integers as floats, they add only a cast to what floats run.
    """
    is_shared = OPS[name].sample_rule in (unary_samples, binary_samples)
    if way in (LOOPS, "cupy") and is_shared and name not in IN_EVERY_LAYOUT:
        return samples(name, dtype)[:1]
    if way == "fused" and name in ALIKE_FOR_EVERY_DTYPE and dtype != np.float32:
        return samples(name, dtype)[:1]
    if way == "fused" and kind(dtype) in "biu":
        first = filled(samples(name, dtype)[0], ordinary)
        if kind(ORACLES[name].dtypes(*first)[0]) == "f":
            return samples(name, dtype)[:1]
    return samples(name, dtype)


def spec_of(array):
    return (array.shape, array.dtype)


@pytest.mark.parametrize(("name", "way", "dtype"), list(cases()))
def test_op_matches_its_oracle(yard, name, way, dtype):
    oracle, checked, yard = ORACLES[name], 0, where_it_runs(yard, name)
    for number, sample in enumerate(samples_by(way, name, dtype)):
        for fill in oracle.fills(dtype):
            args, kwargs = filled(sample, fill, seed=number)
            try:
                actual = run(yard, way, name, *args, **kwargs)
            except opyard.NoKernel:
                assert way in GENERATED, "only generated kernels may decline a call"
                break
            oracle.check(actual, args, kwargs, note=f"sample {number}, {fill.__name__} values:")
            checked += 1
        else:
            inferred = yard.infer(name, *sample[0], **sample[1])
            assert list(map(spec_of, several(inferred))) == list(map(spec_of, several(actual)))
    assert checked


def test_every_op_has_an_oracle_and_samples(yard):
    assert set(ORACLES) == set(OPS)
    assert set(OPS) | OF_GRAPHS == {name for name in yard.ops if "." not in name}
    assert [name for name, op in OPS.items() if op.sample_rule is None] == []


@pytest.mark.parametrize("name", OPS)
def test_samples_reach_every_kernel_and_expander(yard, name):
    def plans(client):
        for dtype in (np.dtype("float32"), np.dtype("int32"), np.dtype("int8")):
            for args, kwargs in samples(name, dtype):
                if client.has_kernel(name, *args, **kwargs):
                    yield client.explain(name, *args, **kwargs)

    assert [k.name for k in SNAPSHOT.kernels.get(name, ())] == [k.name for k in yard.kernels(name)]
    assert kernels_of(name) or name in SNAPSHOT.expanders
    for kernel in kernels_of(name):
        pinned = where_it_runs(yard, name).using(kernel=kernel)
        steps = (step for plan in plans(pinned) for step in plan.steps)
        assert (name, kernel) in ((step.op, step.kernel) for step in steps)
    if expander := SNAPSHOT.expanders.get(name):
        notes = (note for plan in plans(yard) for note in plan.notes)
        assert any(f"was expanded by {expander.body.__name__}" in note for note in notes)


def test_the_fused_way_runs_generated_code_even_for_a_small_call(yard):
    with yard.profile() as steps:
        run(yard, "fused", "softmax", np.ones((5, 67), np.float32))
    assert ("fused", LOOPS) in [(step.op, step.kernel) for step in steps]


@pytest.mark.parametrize("name", OPS)
def test_an_op_refuses_by_name_just_the_dtypes_that_its_oracle_does(yard, name):
    for dtype in DTYPES:
        args, kwargs = filled(samples(name, dtype)[0], ordinary)
        taken = is_taken(name, dtype)
        assert yard.has_kernel(name, dtype=dtype) == taken, dtype
        if not taken:
            assert not yard.has_kernel(name, *args, **kwargs)
            with pytest.raises(opyard.InvalidCall, match=rf"\b{name}\b.*{dtype}.*cpu") as caught:
                yard.ops[name](*args, **kwargs)
            assert isinstance(caught.value, TypeError)
