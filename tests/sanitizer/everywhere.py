"""With `pytest -p sanitizer.everywhere`, a test fails if one of its kernels strays."""

import numpy as np
import pytest

from sanitizer.servers import Sanitizer


@pytest.fixture(scope="session", autouse=True)
def sanitizer(request, tmp_path_factory):
    """It starts the shared server before any test can, and proves that faults there are seen."""
    sanitizer = Sanitizer(tmp_path_factory.mktemp("sanitizer"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in sanitizer.environment.items():
            patch.setenv(name, value)
        yard = request.getfixturevalue("yard")
    yard.ops["sanitizer.stray"](np.ones(3, np.float32), source=3)
    assert "READ of size 4" in sanitizer.new_reports()
    return sanitizer


@pytest.fixture(autouse=True)
def no_reports(sanitizer):
    yield
    if reports := sanitizer.new_reports():
        pytest.fail(reports[:10_000], pytrace=False)
