import numpy as np
import pytest

import opyard
from client.proxies import proxy_to
from server.gate import Gated
from support.servers import server_thread


@pytest.fixture
def proxy(server):
    with proxy_to(server.port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def gated(data_dir):
    gated = Gated()
    with server_thread(data_dir, gated.library) as (gated.url, gated.engine):
        yield gated


@pytest.fixture(params=["stream", "http"])
def transport(request):
    return request.param


@pytest.fixture(params=["resident", "traced"])
def run(request, unfused):
    """Call a NumPy function with Arrays in place of its arguments, and give NumPy results."""

    def downloaded(result):
        if isinstance(result, tuple | list):
            return type(result)(map(downloaded, result))
        assert not isinstance(result, np.ndarray | np.generic), "the result left the server"
        return result.numpy() if isinstance(result, opyard.Array) else result

    def resident(function, *args):
        return downloaded(function(*map(unfused.put, args)))

    def traced(function, *args):
        return unfused.jit(function)(*args)

    return resident if request.param == "resident" else traced


@pytest.fixture(scope="session")
def assert_same():
    """Results agree with NumPy's in structure, shape, dtype and value."""

    def check(actual, expected):
        if isinstance(expected, tuple | list):
            assert type(actual) is type(expected)
            for ours, theirs in zip(actual, expected, strict=True):
                check(ours, theirs)
        elif not isinstance(expected, np.ndarray | np.generic):
            assert actual == expected
        elif expected.dtype.kind in "fc":
            tolerance = 32 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)

    return check
