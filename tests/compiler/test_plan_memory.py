"""The plans of random graphs use memory soundly. Nothing is compiled, so there are many."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opyard
from compiler.random_graphs import assert_same, random_graph
from opyard_service.ir.program import updated_input
from opyard_service.registry.launch import View
from support.servers import server_thread
from support.sweeps import slow

UNWRITTEN, GIVEN, SCRATCH = 0, 1, 2


@pytest.fixture(scope="module")
def plan_of(data_dir):
    """The server's own plan for a graph, and the arrays that it would run on."""
    with server_thread(data_dir) as (url, engine), opyard.connect(url) as yard:
        explain, seen = engine.planner.explain, []

        def recorded(work, target, **options):
            seen.append(explain(work, target, **options))
            return seen[-1]

        def plan_of(graph, *, fuse, out):
            yard.using(fuse=fuse).jit(graph.function, out=out).explain(*graph.placed(yard))
            return seen[-1].plan

        engine.planner.explain = recorded
        yield plan_of


class Memory:
    """A plan's slots, with a record of what last wrote each byte."""

    def __init__(self, plan, arguments):
        self.data, self.writers, self.origins = [], [], []
        for (spec, strides, *_), array in zip(plan.arguments, arguments, strict=True):
            reaches = [(n - 1) * step for n, step in zip(spec.shape, strides, strict=True)]
            size = spec.dtype.itemsize
            self._add(size * (1 + sum(map(abs, reaches))), -size * sum(min(r, 0) for r in reaches))
            self.write((len(self.data) - 1, 0, spec, strides), array, GIVEN)
        for constant in (each.constant for each in plan.constants):
            self._add(constant.nbytes)
            self.data[-1][:], self.writers[-1][:] = constant.reshape(-1).view(np.uint8), GIVEN
        self.first_buffer = len(self.data)
        for spec in plan.buffers:
            self._add(spec.nbytes)

    def _add(self, nbytes, origin=0):
        self.data.append(np.full(nbytes, 0x55, np.uint8))
        self.writers.append(np.full(nbytes, UNWRITTEN, np.int16))
        self.origins.append(origin)

    def _window(self, slots, place):
        slot, offset, spec, strides, *_ = place
        whole, start, size = slots[slot], self.origins[slot] + offset, spec.dtype.itemsize
        low, high = self.extent(place)
        assert low == high or 0 <= low < high <= len(whole), "a place lies outside its slot"
        steps = [whole.itemsize * each for each in (*(size * s for s in strides), 1)]
        return as_strided(whole[start:], (*spec.shape, size), steps)

    def extent(self, place):
        slot, offset, spec, strides, *_ = place
        start, size = self.origins[slot] + offset, spec.dtype.itemsize
        reaches = [(n - 1) * step * size for n, step in zip(spec.shape, strides, strict=True)]
        low, high = (start + sum(pick(r, 0) for r in reaches) for pick in (min, max))
        return (low, high + size) if spec.size else (0, 0)

    def overlap(self, a, b):
        (a_low, a_high), (b_low, b_high) = self.extent(a), self.extent(b)
        return a.slot == b.slot and max(a_low, b_low) < min(a_high, b_high)

    def write(self, place, array, writer):
        as_bytes = np.array(array, place[2].dtype, order="C")[..., None].view(np.uint8)
        self._window(self.data, place)[...] = as_bytes
        self._window(self.writers, place)[...] = writer

    def read(self, place, writer):
        """`writer` is None for a view, whose bytes must still all come from one value."""
        found = self._window(self.writers, place)
        if found.size:
            assert found.min() == found.max(), "another value has overwritten part of this one"
            assert found.min() not in (UNWRITTEN, SCRATCH), "this is read before it is written"
            assert writer in (None, found.min()), "another value has overwritten this one"
        return self.whatever_is_at(place)

    def whatever_is_at(self, place):
        return self._window(self.data, place).copy().view(place.spec.dtype)[..., 0]


def by_reference(node, values):
    call, op, arrays = node.call, node.call.op, [values.get(value) for value in node.inputs]
    if op.name != "fused":
        count, outs = len(call.inputs), [np.empty(x.shape, x.dtype) for x in call.outputs]
        inputs = op.arrange(arrays[:count])
        with np.errstate(all="ignore"):
            op.reference_kernel(np, *inputs, out=op.schema.packed(outs), **call.attrs)
        arrays = [*outs, *arrays[count:]]
    for region in node.regions.values():
        inside = dict(zip(region.inputs, arrays, strict=True))
        for each in region.nodes:
            by_reference(each, inside)
        arrays = [inside[value] for value in region.outputs]
    values.update(zip(node.outputs, arrays, strict=True))


def interpreted(plan, arguments):
    """Run a plan in its own places, with reference kernels, and check each access."""
    memory, writers = Memory(plan, arguments), {}
    for step in (each for each in plan.steps if not isinstance(each.launch.run, View)):
        read = [(at, place) for at, place in enumerate(step.inputs) if place]
        updated = updated_input(step.node)
        temporary = [place for place in (step.scratch, step.constant) if place]
        written = [*step.outputs, *temporary]
        assert all(place.slot >= memory.first_buffer for place in written), "an input is written"
        assert not any(memory.overlap(*pair) for pair in itertools.combinations(written, 2))
        for (out, target), (at, source) in itertools.product(enumerate(written), read):
            if memory.overlap(target, source):
                assert (out, at) in [*step.launch.in_place, (0, updated)]
                assert memory.extent(target) == memory.extent(source)

        inputs = step.node.inputs
        values = {
            inputs[at]: memory.read(place, writers.get(inputs[at]))
            for at, place in read
            if at != updated
        }
        if updated is not None:  # a join begins with memory that nothing has written
            assert step.inputs[updated][:2] == step.outputs[0][:2]
            values[inputs[updated]] = memory.whatever_is_at(step.inputs[updated])
        by_reference(step.node, values)
        for place in temporary:
            memory.write(place, np.zeros(place.spec.shape), SCRATCH)
        for value, place in zip(step.node.outputs, step.outputs, strict=True):
            writers[value] = SCRATCH + 1 + len(writers)
            memory.write(place, values[value], writers[value])

    computed = [place.slot for place in plan.outputs if place.slot >= len(plan.arguments)]
    assert len(set(computed)) == len(computed), "two results share a buffer"
    return [memory.read(place, None) for place in plan.outputs]


def check(plan_of, seed):
    graph = random_graph(seed, steps=30)
    plan = plan_of(graph, fuse=seed % 4 > 0, out="numpy" if seed % 3 else "resident")
    assert_same(interpreted(plan, graph.arguments), graph.expected, f"seed {seed}\n{graph}")


@pytest.mark.parametrize("first", [0, 25, *slow(range(50, 200, 25))])
def test_live_values_never_overlap_and_steps_read_only_what_is_written(plan_of, first):
    for seed in range(first, first + 25):
        check(plan_of, seed)
