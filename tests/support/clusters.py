"""Servers with real Dask workers, and what the tests ask of them."""

import os

import httpx
import numpy as np

from support.plugins import with_plugins
from support.servers import ServerProcess


def plugin_environment(folder):
    return with_plugins(folder, os.environ, cluster="support.cluster_plugin:library")


def local_cluster(data_dir, folder, count, *flags):
    flags = ("--cluster", f"local:{count}", "--threads", count, *flags)
    return ServerProcess(data_dir, *flags, env=plugin_environment(folder))


def described(server):
    return httpx.get(f"{server.url}/v1/server", trust_env=False, timeout=60).json()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def boxings(plan):
    return [(step.kernel, step.bytes_moved) for step in plan.steps if step.op == "boxing"]
