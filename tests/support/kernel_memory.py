"""The memory that reference kernels really take, as the system counts it."""

import ctypes
import re
from pathlib import Path

import numpy as np

from opyard import Spec
from opyard._core.wire.literals import as_literal
from opyard_service.devices.cpu.kernels import blas
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.strides import strides_of
from opyard_service.ir.value import Value
from opyard_service.registry.launch import Site
from support.ops_ways import OPS, SNAPSHOT


def resident_bytes(pid, field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def peak_during(pid, action):
    """The most that the process had in memory while `action` ran."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    action()
    return resident_bytes(pid, "VmHWM")


def growth_during(action):
    """Of this process, whose heap has no spare pages to begin with."""
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes("self")
    return peak_during("self", action) - before


def numbers(spec):
    """Quick to make, and in no order."""
    period = np.random.default_rng(0).integers(0, 100, 65_537).astype(spec.dtype)
    return np.resize(period, spec.shape)


def strided(x):
    spread = np.empty((*x.shape, 2), x.dtype)
    spread[..., 0] = x
    return spread[..., 0]


class ReferenceCall:
    """A call of an op's reference kernel, as a plan for the CPU would make it."""

    def __init__(self, name, args, kwargs, *, is_strided=False):
        data, builder = {}, Builder(SNAPSHOT)

        def tensor(given, _):
            if not isinstance(given, np.ndarray | Spec):
                return given
            array = numbers(given) if isinstance(given, Spec) else given
            data[value := Value(f"in{len(data)}/out", Spec.of(array))] = array
            return value

        given = OPS[name].schema.convert(args, kwargs, tensor, as_literal)
        *casts, node = builder.fragment(Scope(), builder.call, name, *given).nodes
        for cast in casts:
            data[cast.outputs[0]] = cast.call.computed([data[cast.inputs[0]]])[0]
        self.call = node.call
        self.inputs = [data.get(value, value.constant) for value in node.inputs]
        if is_strided:
            self.inputs = list(map(strided, self.inputs))
        self.outputs = [np.ones(spec.shape, spec.dtype) for spec in node.call.outputs]
        site = Site(node, list(map(strides_of, self.inputs)), [])
        self.launch = blas.reference(site, Cores(threads=1))

    def run(self):
        with np.errstate(all="ignore"):
            self.launch.run(*self.inputs, *self.outputs)
