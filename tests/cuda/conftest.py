import pytest

import opyard
from support.devices import gpu_environment
from support.servers import ServerProcess


@pytest.fixture(scope="module")
def gpu(data_dir):
    with (
        ServerProcess(data_dir, "--threads", 2, env=gpu_environment(data_dir)) as server,
        opyard.connect(server.url) as client,
    ):
        yield client
