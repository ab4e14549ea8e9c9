import pytest

import opyard
from batching.queueing import Queue
from support.devices import KIND, gpu_environment
from support.gpu_servers import serving


@pytest.fixture(
    scope="package",
    params=[
        pytest.param(kind, marks=[pytest.mark.cuda] * (kind != KIND))
        for kind in dict.fromkeys([KIND, "cuda"])
    ],
)
def queue(request, data_dir, tmp_path_factory):
    """A server on each kind of device, whose turn a test can hold."""
    folder = tmp_path_factory.mktemp("batching")
    environment = gpu_environment(data_dir) if request.param == "cuda" else {}
    flags = ["--resident-quota", "64MiB", "--allow-native-kernels", "--max-running-calls", 1]
    with (
        serving(data_dir, folder, environment, *flags) as server,
        opyard.connect(server.url, retry_seconds=0) as yard,
    ):
        yield Queue(yard, folder)
