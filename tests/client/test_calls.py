"""Calling ops on NumPy arrays: what travels, what comes back, and what is refused."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import opyard
from opyard._core.dtypes import NAMES

X = np.arange(6, dtype=np.float32).reshape(2, 3)

LAYOUTS = {
    "transposed": X.T,
    "strided": np.arange(10)[::-2],
    "broadcast": np.broadcast_to(X, (2, 2, 3)),
    "read-only": np.frombuffer(X.tobytes(), np.float32),
    "unaligned": np.frombuffer(b"." + X.tobytes(), np.float32, offset=1),
    "big-endian": X.astype(">f8").T,
    "scalar": np.float32(3),
    "0-d": np.array(3, ">i2"),
    "empty": np.empty((0, 3)),
    "bool": X > 2,
    "subclass": X.view(np.recarray),
    "list": [[1, 2], [3, 4]],
    "large": np.arange(600_000.0).reshape(600, -1).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_comes_back_as_a_fresh_writable_array(any_yard, layout):
    x, yard = LAYOUTS[layout], any_yard.using(fuse=False)
    expected = np.array(x, np.asarray(x).dtype.newbyteorder("="))
    results = [yard.ops.copy(x), yard.put(x).numpy(), yard.jit(lambda a: a)(np.asanyarray(x))]
    for result in results:
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, expected, strict=True)
        result[...] = 0
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("name", NAMES)
def test_every_dtype_travels(any_yard, name):
    x = X.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for result in (any_yard.ops.matrix_transpose(x), any_yard.put(x.T).numpy()):
        assert (result.dtype, result.tolist()) == (x.dtype, x.T.tolist())


def test_results_share_no_memory_and_outlive_later_calls(any_yard):
    first, second = any_yard.jit(lambda x: (x, x))(X)
    later = [any_yard.ops.add(X, n) for n in range(5)]
    first += 1
    assert second.tolist() == X.tolist()
    assert [each.tolist() for each in later] == [(X + n).tolist() for n in range(5)]


def test_several_outputs_come_as_a_tuple_in_one_round_trip(any_yard):
    before = any_yard.traffic
    result = any_yard.ops.topk(x=X, k=2, largest=False)
    assert any_yard.traffic.round_trips == before.round_trips + 1
    assert type(result) is tuple
    assert [each.tolist() for each in result] == [[[0, 1], [3, 4]], [[0, 1], [0, 1]]]
    assert type(any_yard.ops.split(X, 1)) is tuple


def test_traffic_counts_the_bytes_each_way(any_yard):
    x, before = np.ones(10_000), any_yard.traffic
    any_yard.ops.concat([x, x[:1], x])
    any_yard.ops.argmax(x)
    after = any_yard.traffic
    assert 0 < after.bytes_sent - before.bytes_sent - 3 * x.nbytes < 2000
    assert 0 < after.bytes_received - before.bytes_received - 2 * x.nbytes < 2000


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (np.array([None]), "object"),
        (np.array(["a"]), "string"),
        (np.array(["a"], np.dtypes.StringDType()), "string"),
        (np.array(["2020"], "M8[D]"), "datetime"),
        (np.zeros(1, "i4,f4"), "structured"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_dtypes_and_masked_arrays_are_refused_by_name(any_yard, value, name):
    for send in (any_yard.ops.copy, any_yard.put, any_yard.jit(np.copy), any_yard.put(X).__add__):
        with pytest.raises(opyard.InvalidCall, match=name) as raised:
            send(value)
        assert isinstance(raised.value, TypeError)
    assert any_yard.ops.add(1, 2) == 3


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda ops: ops.add(X, X.T), ValueError),
        (lambda ops: ops.add(X, [[1], [2, 3]]), ValueError),
        (lambda ops: ops.max(X[:0], axis=0), ValueError),
        (lambda ops: ops.take(X, [6]), IndexError),
        (lambda ops: ops.sum(X, axis=2), IndexError),
        (lambda ops: ops.bitwise_and(X, X), TypeError),
        (lambda ops: ops.add(X), TypeError),
        (lambda ops: ops.add(X, X, X), TypeError),
        (lambda ops: ops.add(X, None), TypeError),
        (lambda ops: ops.add(X, "1"), TypeError),
        (lambda ops: ops.sum(X, axes=0), TypeError),
        (lambda ops: ops.sum(X, axis={0}), TypeError),
        (lambda ops: ops.exp(opyard.Spec((2,), "float32")), TypeError),
    ],
)
def test_an_invalid_call_is_also_the_error_that_numpy_raises(any_yard, call, error):
    with pytest.raises(error) as raised:
        call(any_yard.ops)
    assert isinstance(raised.value, opyard.InvalidCall)


def test_every_public_error_derives_from_error():
    names = """NotFound InvalidCall NoKernel AlreadyExists Unauthorized LimitExceeded Rejected
        KernelFailed ArrayLost Timeout Unavailable"""
    assert all(issubclass(getattr(opyard, name), opyard.Error) for name in names.split())


def test_a_missing_device_never_gives_a_cpu_result(any_yard):
    gpu = any_yard.using(device="cuda:0").using(fuse=False)
    for call in (gpu.ops.exp, gpu.put, gpu.jit(np.exp)):
        with pytest.raises((opyard.NoKernel, opyard.Unavailable), match="cuda"):
            call(X)
    assert any_yard.ops.exp(0.0) == 1


def test_using_pins_a_kernel_for_that_view_alone(yard):
    x = np.ones((256, 256), np.float32)
    pinned = yard.using(kernel="numpy", batch=False, experimental=True, device="cpu")
    assert yard.explain("add", x, x).steps[0].kernel != "numpy"
    with yard.profile() as steps:
        pinned.ops.add(x, x)
    assert [step.kernel for step in steps] == ["numpy"]
    with pytest.raises(opyard.Error, match="no_such_kernel"):
        yard.using(kernel="no_such_kernel").ops.add(x, x)


def test_a_profile_lists_what_ran_inside_it(any_yard):
    with any_yard.profile() as outer:
        any_yard.ops.add(X, X)
        with any_yard.profile() as inner:
            np.exp(any_yard.put(X))
    any_yard.ops.negative(X)
    assert ([step.op for step in outer], [step.op for step in inner]) == (["add", "exp"], ["exp"])
    assert outer[0].kernel == any_yard.explain("add", X, X).steps[0].kernel
    assert outer[0].device == "cpu"
    assert outer[0].seconds > 0


def test_a_profile_ignores_other_threads(yard):
    with yard.profile() as steps, ThreadPoolExecutor(1) as pool:
        pool.submit(yard.ops.negative, X).result()
        yard.ops.add(X, X)
    assert [step.op for step in steps] == ["add"]


def test_threads_share_a_client(any_yard):
    shifted = any_yard.using(fuse=False).jit(lambda x: x + X)

    def work(n):
        x = X * n
        assert any_yard.ops.add(x, x).tolist() == (2 * x).tolist()
        assert shifted(x).tolist() == (x + X).tolist()
        assert (-any_yard.put(x)).tolist() == (-x).tolist()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))
