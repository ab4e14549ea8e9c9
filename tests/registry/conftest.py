import pytest

from registry.declaring import serving


@pytest.fixture(scope="module")
def own(data_dir, request):
    """A client of a server that also holds the test module's `library`."""
    with serving(data_dir, request.module.library) as yard:
        yield yard
