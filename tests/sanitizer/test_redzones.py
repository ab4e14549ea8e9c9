"""The check that `make sanitize` makes can fail, wherever a tensor lies."""

import numpy as np
import pytest

import opyard
from sanitizer.servers import Sanitizer
from support.servers import ServerProcess

pytestmark = [pytest.mark.heavy, pytest.mark.cpu]


@pytest.fixture(scope="module")
def watched(data_dir, tmp_path_factory):
    sanitizer = Sanitizer(tmp_path_factory.mktemp("sanitizer"))
    with (
        ServerProcess(data_dir, "--threads", 2, env=sanitizer.environment) as server,
        opyard.connect(server.url) as yard,
    ):
        yield yard, sanitizer


# The pool takes over at 64 KiB, and 16 floats fill a place in the arena with none to spare.
@pytest.mark.parametrize("size", [3, 16, 2**14, 2**14 + 1])
@pytest.mark.parametrize("where", ["request", "resident", "arena"])
def test_one_element_beyond_either_end_of_a_tensor_is_caught(watched, size, where):
    yard, sanitizer = watched
    stray, x = yard.ops["sanitizer.stray"], np.ones(size, np.float32)

    def reports(**at):
        if where == "arena":
            yard.jit(lambda x: stray(stray(stray(x), **at)))(x)
        else:
            np.asarray(stray(yard.put(x) if where == "resident" else x, **at))
        return sanitizer.new_reports()

    assert reports(source=size - 1, target=size - 1) == ""
    assert "READ of size 4" in reports(source=size)
    assert "READ of size 4" in reports(source=-1)
    assert "WRITE of size 4" in reports(target=size)


@pytest.mark.parametrize("where", ["loop", "measured"])
def test_it_is_caught_in_a_loop_and_at_any_symbolic_length(watched, where):
    yard, sanitizer = watched
    stray = yard.ops["sanitizer.stray"]

    def function(x):
        def strays(x):
            return stray(stray(stray(x), source=7))

        if where == "measured":
            return strays(x[x > 0])
        return opyard.scan(lambda x, _: (strays(x), None), x, None, length=2)[0]

    run = yard.jit(function)
    for size in (9, 20, 8, 7):
        run(np.ones(size, np.float32))
        assert ("READ of size 4" in sanitizer.new_reports()) == (size == 7)
