import pytest

from server.doors import open_door


@pytest.fixture(scope="module")
def door(server):
    with open_door("stream", server.url) as opened:
        yield opened
