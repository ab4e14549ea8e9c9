import pytest

from support.postgres import running_cluster


@pytest.fixture(scope="session")
def postgres():
    """A test that uses it is marked `heavy`, and has "postgres" in its name."""
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def sqlite(tmp_path):
    """The URL of a store that does not exist yet."""
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def database(request):
    """The same, on each database."""
    found = request.getfixturevalue(request.param)
    return found if request.param == "sqlite" else found.new_database()
