"""`xp.fft` beside array-api-strict, and `np.fft` on an Array beside NumPy."""

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import opyard
from array_api.calls import parameters
from support.ops_values import ordinary

ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
SEVERAL_AXES = ["fftn", "ifftn", "rfftn", "irfftn"]
SHIFTS, FREQUENCIES = ["fftshift", "ifftshift"], ["fftfreq", "rfftfreq"]
OF_REALS = ["rfft", "ihfft", "rfftn"]
NORMS = st.sampled_from(["backward", "ortho", "forward"])
LENGTHS = st.integers(1, 9)


def signal(data, name):
    dtypes = ["float32", "float64"] if name in OF_REALS else ["complex64", "complex128"]
    shape = data.draw(arrays.array_shapes(max_dims=3, min_side=2, max_side=7))
    return ordinary(np.random.default_rng(0), shape, np.dtype(data.draw(st.sampled_from(dtypes))))


def assert_agree(found, wanted):
    assert isinstance(found, opyard.Array)
    wanted = np.asarray(wanted)
    allowed = 16 * np.finfo(wanted.dtype).eps * np.abs(wanted).max(initial=1)
    np.testing.assert_allclose(found.numpy(), wanted, rtol=0, atol=allowed, strict=True)


def check(yard, name, x, **options):
    found, wanted = (getattr(xp.fft, name)(xp.asarray(x), **options) for xp in (yard.xp, strict))
    assert_agree(found, wanted)


def test_the_extension_has_the_standards_functions_and_signatures(yard):
    assert yard.xp.fft.__all__ == sorted([*ONE_AXIS, *SEVERAL_AXES, *SHIFTS, *FREQUENCIES])
    for name in yard.xp.fft.__all__:
        assert parameters(getattr(yard.xp.fft, name)) == parameters(getattr(strict.fft, name))


@pytest.mark.parametrize("name", ONE_AXIS)
@settings(max_examples=10)
@given(data=st.data(), n=st.none() | LENGTHS, norm=NORMS)
def test_a_transform_along_one_axis(yard, name, data, n, norm):
    x = signal(data, name)
    check(yard, name, x, n=n, axis=data.draw(st.integers(-x.ndim, x.ndim - 1)), norm=norm)


@pytest.mark.parametrize("name", SEVERAL_AXES)
@settings(max_examples=10)
@given(data=st.data(), norm=NORMS)
def test_a_transform_along_several_axes(yard, name, data, norm):
    x = signal(data, name)
    axes = data.draw(st.none() | arrays.valid_tuple_axes(x.ndim, min_size=1))
    s = axes and data.draw(st.none() | st.tuples(*[LENGTHS | st.just(-1)] * len(axes)))
    check(yard, name, x, s=s, axes=axes, norm=norm)


@pytest.mark.parametrize("name", SHIFTS)
@settings(max_examples=10)
@given(data=st.data())
def test_a_shift(yard, name, data):
    x = signal(data, name)
    axes = st.none() | st.just(-1) | arrays.valid_tuple_axes(x.ndim, min_size=1)
    check(yard, name, x, axes=data.draw(axes))


@pytest.mark.parametrize("name", FREQUENCIES)
@settings(max_examples=10)
@given(n=LENGTHS, d=st.floats(0.1, 5), dtype=st.sampled_from([None, "float32", "float64"]))
def test_frequencies(yard, name, n, d, dtype):
    found, wanted = (
        getattr(xp.fft, name)(n, d=d, dtype=dtype and getattr(xp, dtype))
        for xp in (yard.xp, strict)
    )
    assert_agree(found, wanted)


NUMPY_SPELLINGS = {
    "positions": lambda x: np.fft.fft(x, 4, 0, "ortho"),
    "two axes": lambda x: np.fft.irfft2(np.fft.rfft2(x) ** 2),
    "every axis": lambda x: np.fft.fftshift(np.fft.ifftn(x), 1),
    "a Hermitian signal": lambda x: np.fft.hfft(np.fft.ihfft(x), 6),
    "integers": lambda x: np.fft.rfft((9 * x).astype(np.int16)),
    "a view from an odd element": lambda x: np.fft.rfft(x.astype(np.float32).ravel()[1:9]),
    "one point": lambda x: np.fft.irfft(x + 1j, 1),
}


@pytest.mark.parametrize("function", NUMPY_SPELLINGS.values(), ids=NUMPY_SPELLINGS)
def test_numpys_spelling_matches_numpy(yard, function):
    x = np.random.default_rng(0).standard_normal((2, 5, 6))
    assert_agree(function(yard.put(x)), function(x))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.fft.fft(x, 0), ValueError, "at least one point"),
        (lambda x: np.fft.irfft(x[:1]), ValueError, "at least one point"),
        (lambda x: np.fft.fft(x, norm="unit"), ValueError, "'ortho'"),
        (lambda x: np.fft.fft(x, axis=1), IndexError, "out of bounds"),
        (lambda x: np.fft.fftn(x, (2, 2), (0,)), ValueError, "2 lengths, for 1 axes"),
        (lambda x: np.fft.rfft(x + 1j), TypeError, "rfft does not take complex128"),
    ],
)
def test_a_bad_argument_raises_as_in_numpy(yard, function, error, message):
    with pytest.raises(error):
        function(np.ones(4))
    with pytest.raises(error, match=message):
        function(yard.put(np.ones(4)))


def test_a_length_beyond_memory_is_refused(yard):
    with pytest.raises(opyard.LimitExceeded):
        np.fft.fft(yard.put(np.ones(4)), 2**40)
