"""A remote add, NumPy in and out, beside the floor and beside other servers."""

import contextlib
from functools import partial

import numpy as np

import opyard
from benchmarks import triton_peer
from benchmarks.floor import Floor
from benchmarks.method import Bench, Peer, child, speed_at_least, time_at_most

SIZES = {"16 floats": (16, 2), "1 MiB a side": (2**18, 1.15), "64 MiB a side": (2**24, 1.15)}
"""Elements, and the most that our time may be as a multiple of the floor's."""


def run(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        url, _ = enter(bench.server())
        yard = enter(opyard.connect(url, transport="stream"))
        port, _ = enter(child("-m", "benchmarks.floor"))
        floor, rivals = Floor(int(port)), []
        if bench.has("nvidia-pytriton", "Triton Inference Server", triton_peer.PACKAGES):
            triton = enter(triton_peer.serving(bench))
            rivals.append(("Triton", triton.by_http.add, speed_at_least(3)))
        if bench.has("torch", "torch.distributed.rpc"):
            from benchmarks import rpc_peer

            add = enter(rpc_peer.serving(bench.data_dir / "rendezvous"))
            rivals.append(("torch.distributed.rpc", add, speed_at_least(1.5)))

        for label, (size, most) in SIZES.items():
            a, b = np.random.default_rng(0).standard_normal((2, size), dtype=np.float32)
            bench.compare(
                f"add, {label}",
                partial(yard.ops.add, a, b),
                Peer("a bare socket", partial(floor.add, a, b), time_at_most(most)),
                *(Peer(name, partial(add, a, b), target) for name, add, target in rivals),
                check=np.testing.assert_array_equal,
            )
