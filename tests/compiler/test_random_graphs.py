"""Random graphs agree fused, unfused and in NumPy, through a real server."""

import numpy as np
import pytest

from compiler.random_graphs import assert_same, random_graph
from support.sweeps import slow


def check(yard, seed):
    graph = random_graph(seed)
    before = [np.copy(each) for each in graph.arguments]
    arguments = graph.placed(yard)
    for fuse in (True, False):
        function = yard.using(fuse=fuse).jit(graph.function, out="numpy" if seed % 3 else None)
        assert_same(function(*arguments), graph.expected, f"fuse={fuse}\n{graph}")
    assert_same(arguments, before, f"the arguments of\n{graph}")


@pytest.mark.parametrize("seed", [*range(8), *slow(range(8, 30))])
def test_a_random_graph_agrees_with_numpy_and_leaves_its_inputs_alone(yard, seed):
    check(yard, seed)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(100, 180))
def test_many_more_random_graphs_agree_with_numpy(yard, seed):
    check(yard, seed)
