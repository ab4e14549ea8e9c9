"""`import opyard`, and the private server of `opyard.local()`."""

import socket
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest

import opyard
from support.processes import has_ended
from support.waiting import eventually


def test_importing_the_client_loads_nothing_heavy():
    script = "import opyard, sys; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"opyard_service", "fastapi", "uvicorn", "pydantic", "scipy", "ml_dtypes", "typer"}
    heavy |= {"asyncio", "anyio", "greenlet", "torch", "jax"}
    assert "numpy" in loaded
    assert not heavy & set(loaded)


def test_a_local_server_is_private_ignores_proxies_and_is_gone_on_exit(monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "all_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("OPYARD_TOKEN", "for-another-server")
        monkeypatch.setenv("OPYARD_NO_AUTH", "1")
        before = set(psutil.Process().children())
        with opyard.local() as yard:
            (child,) = set(psutil.Process().children()) - before
            assert (yard.ops.add(1, 2), yard.transport) == (3, "stream")
            assert httpx.get(f"{yard.url}/v1/ops", trust_env=False).status_code == 401
        assert not child.is_running()


@pytest.mark.slow
def test_a_local_server_ends_when_its_parent_is_killed():
    script = "import opyard; yard = opyard.local(); print('ready', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as parent:
        assert parent.stdout.readline() == "ready\n"
        (server,) = psutil.Process(parent.pid).children()
        parent.kill()
    eventually(lambda: has_ended(server))


@pytest.mark.heavy
def test_a_local_server_may_have_a_cluster():
    x = np.arange(12.0).reshape(4, 3)
    with opyard.local(cluster="local:2") as yard:
        split = yard.put(x, sbp="S(0)")
        assert (split.placement, split.shard_shapes) == ((0, 1), [(2, 3), (2, 3)])
        assert (split + 1).tolist() == (x + 1).tolist()
        assert opyard.per_shard(np.sum)(split).tolist() == [15, 51]


def test_a_local_server_that_cannot_start_is_unavailable(monkeypatch):
    monkeypatch.setenv("OPYARD_THREADS", "many")
    with pytest.raises(opyard.Unavailable, match="exited"):
        opyard.local()
