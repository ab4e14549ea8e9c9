"""The compiler, what it leaves on disk, and the caches in memory."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from opyard_service.runtime import fair_cache
from opyard_service.runtime.bounds import Bounds
from server.doors import bearer, graph_of, open_door, ref, refused, run
from support.metrics import growth
from support.servers import ServerProcess, server_thread

X = np.arange(2**16, dtype="float32")


def fuse_once(url):
    """Runs a function that can be fused. Gives its number of steps, and the compiler's state."""
    with opyard.connect(url) as yard, open_door("json", url) as door:
        with yard.profile() as steps:
            assert_array_equal(yard.jit(lambda x: x * 2 + 1)(X), X * 2 + 1)
        return len(steps), door("GET /v1/server")["compilers"][0]


def compiles_for(folder, **settings):
    with server_thread(folder, **settings) as (url, _):
        steps, compiler = fuse_once(url)
    assert steps == 1
    return compiler["compiles"]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    assert compiles_for(folder) == 2  # the launcher, and the kernel
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    """A copy, since a library that this process has loaded must not be written over."""
    return shutil.copytree(filled, tmp_path / "data")


def test_a_second_server_compiles_nothing(folder):
    assert compiles_for(folder) == 0


def test_damaged_files_are_rebuilt(folder):
    cut, changed = (folder / "kernels").iterdir()
    cut.write_bytes(cut.read_bytes()[:1000])
    changed.write_bytes(changed.read_bytes().replace(b"ELF", b"elf"))
    assert compiles_for(folder) == 2
    assert compiles_for(folder) == 0


def test_an_unwritable_data_folder_costs_only_the_cache(tmp_path, caplog):
    # Permissions would not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    assert compiles_for(tmp_path / "file" / "data", database=f"sqlite:///{tmp_path}/db") == 2
    (warning,) = caplog.messages
    assert "--data-dir" in warning


def test_a_cache_that_stops_taking_files_fails_no_call(folder):
    with server_thread(folder) as (url, _):
        shutil.rmtree(folder)
        folder.touch()
        assert fuse_once(url)[0] == 1


@pytest.mark.slow
def test_with_no_compiler_it_says_so_and_numpy_serves(tmp_path, capfd):
    with ServerProcess(tmp_path, env={"CC": "no-such-compiler"}) as server:
        steps, compiler = fuse_once(server.url)
        with opyard.connect(server.url) as yard:
            square = np.ones((256, 256), "float32")
            assert_array_equal(yard.ops.matmul(square, yard.put(square)).numpy(), square * 256)
            assert {each.name for each in yard.kernels("matmul") if not each.available}
    assert (steps, compiler["available"]) == (2, False)
    assert "no-such-compiler" in compiler["detail"]
    assert "no-such-compiler" in capfd.readouterr().err


@pytest.mark.parametrize("command", ["false", "true", "cc '"])
def test_a_compiler_that_does_not_work_is_no_compiler(tmp_path, command):
    with server_thread(tmp_path, compiler=command) as (url, _):
        steps, compiler = fuse_once(url)
    assert (steps, compiler["available"]) == (2, False)


@pytest.fixture
def cramped(data_dir):
    bounds = Bounds(cached_steps=200, cached_nodes=200)
    with (
        server_thread(data_dir, bounds=bounds, no_auth=True) as (url, _),
        open_door("stream", url) as door,
    ):
        yield door


def cached_plans(door):
    return door("GET /v1/server")["cached_plans"]


def test_the_plan_cache_is_used_and_bounded(cramped):
    for _ in range(3):
        run(cramped, "negative", X[:1])
    assert cached_plans(cramped) == 1
    for length in range(100):
        assert_array_equal(run(cramped, "negative", X[:length])["data"], -X[:length])
    assert 10 < cached_plans(cramped) < 30


def test_long_literals_count_against_the_caches(cramped):
    def add(number):
        nodes = graph_of("add", ref("x"), [number] * 50_000)
        route = f"POST /v1/graphs/{cramped('POST /v1/graphs', nodes=nodes)['id']}/run"
        assert cramped(route, args=[1.0])["outputs"][0]["data"][-1] == number + 1
        return route

    first, *_ = map(add, np.arange(0.5, 6).tolist())
    assert cached_plans(cramped) == fair_cache.LEAST_ENTRIES
    with refused(404, "POST it"):
        cramped(first, args=[1.0])


def chain(door, length, number=0):
    """Uploads a graph that adds `number` so many times. Gives a way to run and check it."""
    nodes = [{"name": "n0", "op": "input"}]
    nodes += [
        {"name": f"n{n + 1}", "op": "add", "args": [ref(f"n{n}"), number]} for n in range(length)
    ]
    nodes.append({"name": "result", "op": "output", "args": [ref(f"n{length}")]})
    route = f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run"

    def check():
        reply = door(route, args=[X[:1]], options={"fuse": False})
        assert reply["outputs"][0]["data"] == [length * number]

    return check


def as_token(door, name):
    token = door("POST /v1/tokens", name=name, scopes=["run"])["token"]
    return open_door("stream", door.url, bearer(token))


def test_a_graph_that_outweighs_the_caches_stays_in_them(cramped):
    large = chain(cramped, 1000, 1)
    large()
    grown = growth(cramped.url)
    for number in range(40):
        chain(cramped, 1, number)()
        if number % 5 == 0:
            large()
    assert grown("plannings_total") == 40


@pytest.mark.parametrize("length", [1, 300], ids=["small", "large"])
def test_one_token_cannot_evict_the_plans_and_graphs_of_another(cramped, length):
    with as_token(cramped, "ann") as ann, as_token(cramped, "hog") as hog:
        chain(hog, 2, 1)()
        made_by_the_hog, her_own = chain(ann, 2, 1), chain(ann, 300, 2)
        made_by_the_hog(), her_own()
        chain(hog, 300, 2)()
        for number in range(3, 3 + 40 // min(length, 4)):
            chain(hog, length, number)()
        grown = growth(cramped.url)
        made_by_the_hog(), her_own()
    assert grown("plannings_total") == 0


def test_no_token_sees_the_names_that_another_gave_its_nodes(cramped):
    def upload(door, name):
        nodes = [
            {"name": "table", "op": "input"},
            {"name": "at", "op": "input"},
            {"name": name, "op": "take", "args": [ref("table"), ref("at")]},
            {"name": "result", "op": "output", "args": [ref(name)]},
        ]
        return door("POST /v1/graphs", nodes=nodes)["id"]

    def blamed(door):
        (found,) = door(f"POST /v1/graphs/{id}/run", args=[[4, 5], [1]])["outputs"]
        assert list(found["data"]) == [5]
        with pytest.raises(IndexError) as caught:
            door(f"POST /v1/graphs/{id}/run", args=[[4, 5], [2]])
        return caught.value.context["node"]

    with as_token(cramped, "a") as ann, as_token(cramped, "b") as bob, as_token(cramped, "c") as cy:
        id = upload(ann, "hers")
        assert upload(bob, "his") == id
        assert [blamed(ann), blamed(bob), blamed(cy), blamed(ann)] == ["hers", "his", "n2", "hers"]


def test_tokens_that_have_long_been_idle_give_way_first(cramped, monkeypatch):
    for number in range(20):
        with as_token(cramped, f"past{number}") as past:
            chain(past, 1, number)()
    monkeypatch.setattr(fair_cache, "IDLE_SECONDS", 0)
    checks = [chain(cramped, 2, number) for number in range(10)]
    grown = growth(cramped.url)
    for check in checks * 2:
        check()
    assert grown("plannings_total") == len(checks)
