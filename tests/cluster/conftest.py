import httpx
import pytest

import opyard
from support.clusters import local_cluster


@pytest.fixture(scope="session")
def server(data_dir, clean_environment, tmp_path_factory):
    """It has three workers, of which a placement may pick some."""
    folder = tmp_path_factory.mktemp("plugins")
    with local_cluster(data_dir, folder, 3, "--allow-native-kernels") as process:
        yield process


@pytest.fixture(scope="session")
def yard(server):
    with opyard.connect(server.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def rest(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        yield client
