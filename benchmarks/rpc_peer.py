"""A remote add by torch.distributed.rpc, over TCP as between two machines, but on loopback."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.distributed import rpc

from benchmarks.method import child

_NAMES = ("caller", "worker")


def _join(name: str, rendezvous: Path) -> None:
    """They meet in a file, since the store that listens does so on every interface."""
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=rendezvous.as_uri(), _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=_NAMES.index(name), world_size=len(_NAMES), rpc_backend_options=options)


def _add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return rpc.rpc_sync("worker", torch.add, (torch.from_numpy(a), torch.from_numpy(b))).numpy()


@contextlib.contextmanager
def serving(rendezvous: Path) -> Iterator[Callable[[np.ndarray, np.ndarray], np.ndarray]]:
    with child("-m", "benchmarks.rpc_peer", str(rendezvous)):
        _join("caller", rendezvous)
        try:
            yield _add
        finally:
            rpc.shutdown()


if __name__ == "__main__":
    print("joining", flush=True)
    _join("worker", Path(sys.argv[1]))
    rpc.shutdown()  # serves until the caller shuts down too
