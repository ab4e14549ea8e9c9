"""Random graphs of nested loops and branches agree with NumPy, through a real server.

Each runs at several lengths, so it is planned with plain ints, and then with symbolic lengths.
"""

import numpy as np
import pytest

from control.graphs import Uploaded, in_numpy, written
from control.programs import random_arguments, random_program
from server.doors import array_of, open_door
from support.servers import ServerProcess

LENGTHS = [(2, 4), (4, 5), (5, 5), (0, 3), (3, 1), (3, 18)]
STEP = 1e-6


def heavy(seeds):
    return [pytest.param(seed, marks=pytest.mark.heavy) for seed in seeds]


def assert_agrees(door, seed, lengths=LENGTHS, **options):
    program = random_program(seed)
    run = Uploaded(door, program)
    for n, m in lengths:
        arguments = random_arguments(seed, n, m)
        pairs = zip(run(*arguments, **options), in_numpy(program, *arguments), strict=True)
        for at, (found, expected) in enumerate(pairs):
            np.testing.assert_array_equal(found, expected, f"{at} for {n=}, {m=}", strict=True)


@pytest.mark.parametrize("seed", [*range(12), *heavy(range(12, 150))])
def test_unfused(door, seed):
    assert_agrees(door, seed, fuse=False)


@pytest.mark.parametrize("seed", [*range(3), *heavy(range(3, 100))])
def test_fused(door, seed):
    assert_agrees(door, seed)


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
@pytest.mark.parametrize("seeds", [range(4), *heavy([range(4, 40)])], ids=["few", "many"])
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
        *((seed, False) for seed in range(4)),
        *(pytest.param(seed, seed % 2 == 0, marks=pytest.mark.heavy) for seed in range(4, 50)),
    ],
)
def test_gradients_agree_with_central_differences(door, seed, fuse):
    forward, with_gradients = random_program(seed, smooth=True, depth=2, size=2)
    run, rng = Uploaded(door, with_gradients), np.random.default_rng(seed)
    for n, m in [(2, 4), (4, 5), (0, 1)]:
        arguments = random_arguments(seed, n, m, smooth=True)
        total, *gradients = run(*arguments, fuse=fuse)
        np.testing.assert_allclose(total, in_numpy(forward, *arguments)[0], rtol=1e-10)
        for at, gradient in enumerate(gradients):
            direction = rng.normal(size=gradient.shape)
            slope = slope_of(forward, arguments, at, direction)
            np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=1e-5, atol=1e-6)


def slope_of(program, arguments, at, direction):
    before, x, after = arguments[:at], arguments[at], arguments[at + 1 :]
    ahead, behind = (in_numpy(program, *before, x + h * direction, *after) for h in (STEP, -STEP))
    return (ahead[0] - behind[0]) / (2 * STEP)
