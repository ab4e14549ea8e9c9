"""The built-in registry, and each way of running a function of its ops on a server."""

from opyard_service.devices.cpu.kernels.declarations import cpu_kernels
from opyard_service.devices.cpu.machine import Cores
from opyard_service.devices.cuda.kernels import cuda_kernels
from opyard_service.ops import BUILTINS
from opyard_service.registry.registry import Registry
from support.ops_values import leaves, mapped

SNAPSHOT = Registry(
    cpu_kernels(BUILTINS, Cores(threads=1), no_compiler=None),
    cuda_kernels(BUILTINS, unavailable=None),
    BUILTINS,
).snapshot
OF_GRAPHS = {"assign", "gradient", "while_loop", "cond", "scan", "length"}
"""They are no functions of their inputs' values. tests/training and tests/control test them."""
OPS = {name: op for name, op in SNAPSHOT.public_ops.items() if name not in OF_GRAPHS}


def traced(yard, function, *args, **kwargs):
    """`function` under jit. Its arrays are the graph's inputs, and all else is constant."""

    def program(*arrays):
        given = iter(arrays)
        traced_args, traced_kwargs = mapped(lambda _: next(given), (args, kwargs))
        # A graph of one small call would be left to NumPy.
        return function(*traced_args, **traced_kwargs), yard.ops.zeros(0)

    return yard.jit(program, out="numpy")(*leaves((args, kwargs)))[0]


def run(yard, way, op, *args, **kwargs):
    """Call an op "fused", "unfused", or by the kernel that `way` names."""
    if way == "fused":
        return traced(yard, yard.ops[op], *args, **kwargs)
    view = yard.using(fuse=False) if way == "unfused" else yard.using(kernel=way)
    return view.ops[op](*args, **kwargs)


def run_function(yard, way, function, *args):
    """Like `run`, for NumPy code."""
    options = {"fused": {}, "unfused": {"fuse": False}}.get(way, {"kernel": way})
    return traced(yard.using(**options), function, *args)
