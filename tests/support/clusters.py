"""Servers with real Dask workers, and what the tests ask of them."""

import contextlib
import json
import os
import subprocess
import sys

import httpx
import numpy as np

from support.plugins import with_plugins
from support.servers import ServerProcess
from support.waiting import eventually


def plugin_environment(folder):
    return with_plugins(folder, os.environ, cluster="support.cluster_plugin:library")


def local_cluster(data_dir, folder, count, *flags):
    flags = ("--cluster", f"local:{count}", "--threads", count, *flags)
    return ServerProcess(data_dir, *flags, env=plugin_environment(folder))


@contextlib.contextmanager
def _dask(environment, *arguments):
    command = [sys.executable, "-m", "dask", *map(str, arguments), "--no-dashboard"]
    addresses = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen([*command, *addresses], env=environment) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def own_cluster(folder, *environments, protocol="tcp", flags=()):
    """A scheduler as a user starts it, and a worker in each environment. Gives its address."""
    file = folder / "scheduler.json"
    options = ("--protocol", protocol, "--scheduler-file", file)
    worker = ("worker", *options, "--nthreads", 1, "--no-nanny", "--local-directory", folder)
    with contextlib.ExitStack() as running:
        running.enter_context(_dask(environments[0], "scheduler", *options, "--port", 0))
        for environment in environments:
            running.enter_context(_dask(environment, *worker, *flags))
        eventually(lambda: file.exists() and file.read_text().endswith("}"))
        yield json.loads(file.read_text())["address"]


def described(server):
    return httpx.get(f"{server.url}/v1/server", trust_env=False, timeout=60).json()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def boxings(plan):
    return [(step.kernel, step.bytes_moved) for step in plan.steps if step.op == "boxing"]
