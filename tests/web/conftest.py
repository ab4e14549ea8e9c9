"""A real Chromium, and a server with a cluster and a few published ops for it to look at."""

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import opyard
from support.native import DOUBLE, SMALL, c_kernel, each, native_server
from web.pages import MARKUP, chromium, watched


@pytest.fixture(scope="session")
def site(data_dir, clean_environment):
    with (
        native_server(data_dir, "--cluster", "local:2") as server,
        opyard.connect(server.url) as yard,
    ):
        yard.register_op("web.double", lambda x: 2 * x, doc="The first version.")
        yard.register_op("web.double", lambda x: x + x, doc="Twice `x`.", replace=True)
        yard.register_kernel("web.double", "twice", c_kernel(DOUBLE), when=SMALL)
        added = c_kernel(each("y[i] = x[i] + x[i]"), before=f"// {MARKUP}")
        yard.register_kernel("web.double", "twice", added, when=SMALL, replace=True)
        yard.register_op("web.markup", lambda x: np.exp(x), doc=f"{MARKUP}\n\n`{MARKUP}`")
        yard.register_op("web.declared", signature="(n)->()")
        yield server


@pytest.fixture(scope="session")
def api(site):
    """What the page should show is asked for here."""
    with httpx.Client(base_url=f"{site.url}/v1", timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    """One for each module: while Playwright is open, this thread cannot run another event loop."""
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser, site):
    """A new one takes longer than most tests do."""
    with watched(browser, f"{site.url}/") as page:
        yield page


@pytest.fixture
def page(tab, site):
    """The module's tab, which is left blank, with nothing stored and no route."""
    yield tab
    if tab.url.startswith(site.url):
        tab.evaluate("sessionStorage.clear()")
    tab.goto("about:blank")
    tab.unroute_all(behavior="ignoreErrors")
    faults, tab.faults[:] = list(tab.faults), []
    assert faults == []


@pytest.fixture
def clocked(browser, site):
    """A page whose clock a test may advance. It has its own tab, since a clock stays installed."""
    with watched(browser, f"{site.url}/") as page:
        page.clock.install()
        yield page
