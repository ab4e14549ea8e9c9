"""Unmodified scikit-learn and SciPy give NumPy's results, and the data stays on the server."""

import functools
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from support import estimators

ROOT = Path(__file__).parents[2]
QUICK = (
    *("PCA", "Ridge", "LinearDiscriminantAnalysis", "StandardScaler"),
    *("rbf_kernel", "logsumexp", "zscore", "rfft"),
)
MARKS = dict.fromkeys(QUICK, ())
MARKS |= dict.fromkeys(("LogisticRegression", "GaussianMixture"), pytest.mark.slow)


@pytest.fixture(scope="module")
def with_scipy_array_api(server):
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        patch.setenv("SCIPY_ARRAY_API", "1")
        yield lambda use, *args, **options: pool.submit(use, server.url, *args, **options).result()


@pytest.fixture
def compare(with_scipy_array_api):
    return functools.partial(with_scipy_array_api, estimators.compare)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=MARKS.get(n, pytest.mark.heavy)) for n in estimators.USES],
)
def test_it_matches_numpy_without_downloading_the_data(compare, name):
    outcome = compare(name)
    assert outcome.remote.keys() == outcome.local.keys()
    for key, expected in outcome.local.items():
        np.testing.assert_allclose(
            outcome.remote[key], expected, 1e-9, 1e-9, err_msg=key, strict=True
        )
    assert outcome.on_host == []
    assert outcome.share_received < 0.5


@pytest.mark.parametrize("name", estimators.UFUNCS)
def test_scipys_ufuncs_are_still_traced(with_scipy_array_api, name):
    x = np.linspace(-4, 4, 33)
    found = with_scipy_array_api(estimators.traced, name, x)
    np.testing.assert_allclose(found, getattr(special, name)(x), 1e-12, strict=True)


def test_without_dispatch_the_traffic_shows_a_download(compare):
    outcome = compare("StandardScaler", dispatch=False)
    assert outcome.on_host == ["transform"]
    assert outcome.share_received > 1


def test_the_docs_list_what_is_tested():
    page = (ROOT / "docs/reference/array-api.md").read_text()
    assert [name for name in estimators.USES if f"`{name.partition('-')[0]}" not in page] == []


@pytest.mark.heavy
def test_the_example_classifies_digits_that_stay_on_the_server(server):
    command = [sys.executable, ROOT / "examples/sklearn_remote.py", "--url", server.url]
    printed = subprocess.check_output(command, text=True)
    there, here = map(float, re.findall(r"accuracy.*?([\d.]+)%", printed))
    assert there > 93
    assert there == pytest.approx(here, abs=0.5)
    received, held = (int(each.replace(",", "")) for each in re.findall(r"([\d,]+) kB", printed))
    assert received < held / 2
