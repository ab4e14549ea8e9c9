"""Servers on a GPU, with the ops of `support.placed_ops`, and ways to watch them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from support.plugins import with_plugins
from support.servers import ServerProcess
from support.waiting import PATIENCE, eventually

MIB = 2**20


def serving(data_dir, folder, environment, *flags):
    environment = with_plugins(folder, environment, placed="support.placed_ops:library")
    return ServerProcess(data_dir, "--threads", 2, *flags, env=environment)


def fresh_request(url, path, body=None):
    """On a connection of its own, and never sent twice, as curl does it."""
    method = "GET" if body is None else "POST"
    return httpx.request(method, url + path, json=body, trust_env=False, timeout=PATIENCE)


def described(yard):
    return fresh_request(yard.url, "/v1/server").json()


def device_report(yard, name="cuda:0"):
    return next(each for each in described(yard)["devices"] if each["name"] == name)


@contextlib.contextmanager
def holding(yard, folder):
    """A call has the device's turn throughout the block. Gives threads for calls that must wait."""
    with ThreadPoolExecutor(4) as threads:
        held = threads.submit(yard.ops["t.hold"], np.ones(3, np.float32), str(folder))
        try:
            eventually(lambda: (folder / "held").exists() or held.done())
            yield threads
        finally:
            (folder / "released").touch()
        assert held.result().tolist() == [1, 1, 1]
