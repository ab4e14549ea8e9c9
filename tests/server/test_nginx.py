"""docker/nginx.conf, in a real nginx. Only its two addresses are changed, to free ports."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

import opyard
from server.doors import open_door, refused
from support.servers import server_thread
from support.waiting import eventually

pytestmark = pytest.mark.heavy

SITE = (Path(__file__).parents[2] / "docker/nginx.conf").read_text()
TOKEN = "open-sesame"
MAIN = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    include site.conf;
}
"""


@contextlib.contextmanager
def nginx(folder, site, behind):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "There is no nginx. .ci/install-nginx installs Debian's."
    # A port that is bound so, and not listened on, is kept from everyone but nginx.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        site = site.replace("127.0.0.1:8470", behind.removeprefix("http://"))
        site = site.replace("127.0.0.1:8080", address)
        assert re.findall(r"^ *listen (.*);", site, re.MULTILINE) == [address]
        (folder / "site.conf").write_text(site)
        (folder / "nginx.conf").write_text(MAIN)
        command = [program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as process:
            try:
                # It writes this once it listens.
                eventually(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
                yield f"http://{address}"
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def behind(data_dir):
    with server_thread(data_dir, token=TOKEN) as (url, _):
        yield url


def assert_works(yard):
    x = np.arange(2**23, dtype=np.float32)  # far past nginx's default limit of 1 MB
    np.testing.assert_array_equal(yard.ops.negative(x), -x)
    np.testing.assert_array_equal(yard.jit(lambda a: a[:5] * 2)(yard.put(x)).numpy(), x[:5] * 2)
    with pytest.raises(IndexError, match="out of bounds"):
        yard.ops.take(x[:2], np.array([5]))


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_each_transport_passes_through(tmp_path, behind, transport):
    with nginx(tmp_path, SITE, behind) as url:
        # The second upgrade comes when nginx already keeps used connections to the server.
        for _ in range(2):
            with opyard.connect(url, TOKEN, transport=transport) as yard:
                assert_works(yard)


def test_without_the_upgrade_the_client_falls_back(tmp_path, behind):
    site, count = re.subn(r"location = /v1/stream \{.*?\}", "", SITE, flags=re.DOTALL)
    assert count == 1
    with nginx(tmp_path, site, behind) as url, opyard.connect(url, TOKEN) as yard:
        assert yard.transport == "http"
        assert_works(yard)


def test_a_refusal_comes_through_with_the_id_that_nginx_gave_it(tmp_path, behind):
    with nginx(tmp_path, SITE, behind) as url:
        response = httpx.post(f"{url}/v1/tensors", content=bytes(2**24), trust_env=False)
    assert (response.status_code, response.json()["code"]) == (401, "unauthorized")
    assert re.fullmatch("[0-9a-f]{32}", response.headers["X-Request-Id"])


@pytest.mark.parametrize("way", ["json", "stream"])
def test_an_open_server_is_not_opened_to_those_who_reach_nginx(tmp_path, server, way):
    with (
        nginx(tmp_path, SITE, server.url) as url,
        refused(401, "through a proxy"),
        open_door(way, url) as door,
    ):
        door("GET /v1/server")


def test_no_auth_works_behind_it(tmp_path, data_dir):
    with (
        server_thread(data_dir, no_auth=True) as (behind, _),
        nginx(tmp_path, SITE, behind) as url,
        opyard.connect(url) as yard,
    ):
        assert (yard.transport, yard.ops.add(1, 2)) == ("stream", 3)
