import pytest

from server.doors import open_door


@pytest.fixture(scope="session", params=["json", "msgpack", "frames", "stream"])
def door(server, request):
    """The shared server, in each format and through each door."""
    with open_door(request.param, server.url) as opened:
        yield opened


@pytest.fixture(scope="session")
def by_json(server):
    with open_door("json", server.url) as opened:
        yield opened


@pytest.fixture(params=["json", "stream"])
def way(request):
    """The name of each door, for a test with a server of its own."""
    return request.param
