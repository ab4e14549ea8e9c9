"""How the page's files are served."""

import re

import httpx
import pytest

from opyard_service.api.web.files import PATHS
from support.servers import server_thread


@pytest.fixture(scope="module")
def guarded(data_dir):
    with (
        server_thread(data_dir, token="a-token-for-this-test") as (url, _),
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        yield client


@pytest.mark.heavy
def test_the_files_need_no_token_and_the_data_does(guarded):
    assert {guarded.get(path).status_code for path in PATHS} == {200}
    for path in (
        "/v1/support",
        "/v1/ops/add/example",
        "/web/",
        "/web/files.py",
        "/web/%2e%2e/docs",
    ):
        assert guarded.get(path).status_code == 401


def test_a_foreign_host_gets_the_page_and_no_data(rest):
    headers = {"Host": "page.test"}
    assert rest.get("/", headers=headers).status_code == 200
    assert rest.get("/v1/support", headers=headers).status_code == 403


@pytest.mark.parametrize("path", ["/web/files.py", "/web/..%2Ffiles.py", "/web/index.html", "/web"])
def test_nothing_else_on_disk_is_served(rest, path):
    assert rest.get(path).status_code == 404


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_the_policy_allows_only_the_servers_own_files(rest, path):
    headers = rest.get(path).headers
    directives = dict(each.split(" ", 1) for each in headers["Content-Security-Policy"].split("; "))
    if path == "/":
        assert directives.pop("require-trusted-types-for") == "'script'"
    else:
        assert directives.pop("img-src") == "'self' data:"
    assert directives["default-src"] == directives["frame-ancestors"] == "'none'"
    assert set(directives.values()) == {"'self'", "'none'"}
    assert headers["X-Content-Type-Options"] == "nosniff"


def test_an_unchanged_file_is_not_sent_again(rest):
    first = rest.get("/web/app.js")
    assert first.headers["Content-Type"] == "text/javascript; charset=utf-8"
    asked = {"If-None-Match": first.headers["ETag"]}
    assert rest.get("/web/app.js", headers=asked).status_code == 304
    assert rest.get("/web/api.js", headers=asked).status_code == 200


def test_every_file_is_used_and_none_names_another_site():
    texts = [file.read_text() for path, file in PATHS.items() if "swagger-ui" not in path]
    named = {name for text in texts for name in re.findall(r'"(?:\./|web/)([\w.-]+)"', text)}
    assert {f"/web/{name}" for name in named} == PATHS.keys() - {"/", "/docs"}
    addresses = {each for text in texts for each in re.findall(r"https?://[^\s\"]+", text)}
    assert addresses == {"http://www.w3.org/2000/svg"}  # a namespace, which is never fetched
