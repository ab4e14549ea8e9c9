import gc
import os
import signal
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, settings

import opyard
from opyard_service.devices.cpu.blas_threads import limit_blas
from support.devices import KIND, gpu_environment
from support.native import native_server
from support.servers import ServerProcess

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the tests last to the end, so no search for garbage need walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """One for the whole run, so that workers and servers share their compiled kernels.

    TEST_DATA_DIR keeps them from one run to the next.
    """
    if "TEST_DATA_DIR" in os.environ:
        return Path(os.environ["TEST_DATA_DIR"])
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "data"


@pytest.fixture(scope="session", autouse=True)
def clean_environment(data_dir):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OPYARD_")]:
            patch.delenv(name)
        patch.setenv("OPYARD_DATA_DIR", str(data_dir))
        patch.setenv("OPYARD_DEVICE", "cpu")
        patch.setenv("OPYARD_VERIFY_PASSES", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_blas():
    """Its idle workers spin, on the cores that the servers need."""
    limit_blas(1)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A run that a shell started in the background ignores it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server(data_dir, clean_environment):
    """A server in another process, which all tests share. A test that alters one starts its own."""
    environment = gpu_environment(data_dir, memory=2**33) if KIND == "cuda" else {}
    with ServerProcess(data_dir, "--threads", 2, env=environment) as process:
        yield process


@pytest.fixture(scope="session")
def open_server(data_dir, clean_environment):
    """A shared server that takes kernels from clients. Each test there has an op of its own."""
    with native_server(data_dir, "--kernel-seconds", 3) as process:
        yield process


@pytest.fixture(scope="session")
def yard(server):
    with opyard.connect(server.url) as client:
        yield client


@pytest.fixture(scope="session")
def unfused(yard):
    """Compiles nothing for small arrays."""
    return yard.using(fuse=False)


@pytest.fixture(scope="session", params=["stream", "http"])
def any_yard(server, request):
    """A client on each transport."""
    with opyard.connect(server.url, transport=request.param) as client:
        yield client


@pytest.fixture(scope="session")
def rest(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client
