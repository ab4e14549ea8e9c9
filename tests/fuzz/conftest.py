import pytest

from fuzz.target import target_in


@pytest.fixture(scope="session")
def target(tmp_path_factory, clean_environment):
    with target_in(tmp_path_factory.mktemp("fuzzed")) as opened:
        yield opened
