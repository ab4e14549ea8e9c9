"""Random graphs of nested loops and branches agree with NumPy, through a real server.

Each runs at several lengths, so it is planned with plain ints, and then with symbolic lengths.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from control.checks import LENGTHS, assert_agrees, assert_gradients_agree
from control.graphs import Uploaded, in_numpy, written
from control.programs import random_arguments, random_program
from server.doors import array_of, open_door
from support.servers import ServerProcess
from support.sweeps import slow


def heavy(seeds):
    return [pytest.param(seed, marks=pytest.mark.heavy) for seed in seeds]


@pytest.mark.parametrize("seed", [*range(4), *slow(range(4, 8)), *heavy(range(8, 150))])
def test_unfused(door, seed):
    assert_agrees(door, seed, fuse=False)


@pytest.mark.parametrize("seed", [0, *slow([1, 2]), *heavy(range(3, 100))])
def test_fused(door, seed):
    assert_agrees(door, seed)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(30))
def test_at_lengths_that_threads_share(door, seed):
    assert_agrees(door, seed, [(3, 64), (4, 61)])


@pytest.mark.parametrize("seed", [1, *heavy(range(200, 220))])
def test_callers_with_other_lengths_at_once(server, seed):
    def call(first):
        with open_door("stream", server.url) as own:
            assert_agrees(own, seed, [*LENGTHS[first:], *LENGTHS[:first]], fuse=False)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(call, [0, 0, 1, 1, 2, 3]))


@pytest.mark.parametrize("way", ["json", "msgpack"])
def test_over_http(server, way):
    with open_door(way, server.url) as http:
        assert_agrees(http, 5, LENGTHS[:2], fuse=False)


@pytest.mark.parametrize("seed", [0, 2, *heavy(range(3, 30))])
def test_resident_arguments_are_left_alone_and_kept_results_outlast_the_next_call(door, seed):
    program, arguments = random_program(seed), random_arguments(seed, 2, 4)
    run = Uploaded(door, program)
    ids = [door("POST /v1/tensors", **written(each))["id"] for each in arguments]
    kept = run.ask("run", *({"id": each} for each in ids), keep=True)["outputs"]
    run(*random_arguments(seed + 1, 2, 4))
    ids += [each["id"] for each in kept]
    for id, expected in zip(ids, [*arguments, *in_numpy(program, *arguments)], strict=True):
        np.testing.assert_array_equal(array_of(door(f"GET /v1/tensors/{id}")), expected)


@pytest.mark.cpu
@pytest.mark.parametrize("seeds", [range(2), *heavy([range(2, 40)])], ids=["few", "many"])
@pytest.mark.slow
def test_with_no_compiler(tmp_path, seeds):
    with (
        ServerProcess(tmp_path, env={"CC": "no-such-compiler"}) as server,
        open_door("stream", server.url) as door,
    ):
        for seed in seeds:
            assert_agrees(door, seed, LENGTHS[:4])


@pytest.mark.parametrize(
    ("seed", "fuse"),
    [
        *((seed, False) for seed in range(3)),
        *(pytest.param(seed, seed % 2 == 0, marks=pytest.mark.heavy) for seed in range(3, 50)),
    ],
)
def test_gradients_agree_with_central_differences(door, seed, fuse):
    assert_gradients_agree(door, seed, fuse=fuse)
