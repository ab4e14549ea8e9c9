"""Resident arrays: when they travel, and how long they live."""

import contextlib
import gc

import numpy as np
import pytest

import opyard
from support.servers import server_thread
from support.waiting import eventually

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def ids_on(engine):
    return {id for id, *_ in engine.residents.listing(None)}


def test_an_array_describes_itself_without_a_round_trip(any_yard, rest):
    w, before = any_yard.put(X), any_yard.traffic
    assert (w.shape, w.dtype, w.device, len(w)) == ((2, 3), np.float32, "cpu", 2)
    assert repr(w) == f"Array(float32[2,3], device='cpu', id={w.id!r})"
    assert any_yard.traffic == before
    assert rest.get(f"/v1/tensors/{w.id}").json()["data"] == X.ravel().tolist()


def test_an_array_among_the_arguments_keeps_the_result_on_the_server(any_yard):
    w = any_yard.put(np.ones((3, 2000), np.float32))
    before = any_yard.traffic.bytes_received
    results = [np.tanh(X @ w + 1), any_yard.ops.concat([X, w.T]), *any_yard.ops.topk(x=w, k=9)]
    assert all(type(each) is opyard.Array for each in results)
    assert any_yard.traffic.bytes_received - before < 4000
    np.testing.assert_allclose(results[0], np.tanh(X @ w.numpy() + 1), rtol=1e-6)


def test_an_array_is_a_copy_of_what_was_put(any_yard):
    x = X.copy()
    w = any_yard.put(x)
    x += 1
    w.numpy()[:] = 0
    assert w.tolist() == X.tolist()


def test_conversions_download(yard):
    w = yard.put(X)
    five = w[1, 2]
    assert (float(five), int(five), complex(five), five.item()) == (5, 5, 5, 5)
    assert (bool(five), bool(w[0, 0]), f"{five:.2f}") == (True, False, "5.00")
    assert (4 in w, 7 in w, w.item(4), round(five / 3, 1)) == (True, False, 4, 1.7)
    np.testing.assert_array_equal(np.asarray(w), X, strict=True)
    assert np.array(w, np.int8).dtype == np.int8
    with pytest.raises(ValueError, match="ambiguous"):
        bool(w)


def test_resident_ids_index_a_numpy_table(yard):
    assert X[yard.put([1, 0])].tolist() == X[::-1].tolist()
    assert "abc"[yard.put(1)] == "b"


def test_to_device_moves_only_to_a_device_that_exists(yard):
    w = yard.put(X)
    assert w.to_device("cpu").tolist() == yard.put(w).tolist() == X.tolist()
    with pytest.raises(opyard.NoKernel, match="cuda"):
        w.to_device("cuda:0")


def test_a_freed_array_is_lost_but_its_views_are_not(any_yard):
    w = any_yard.put(X)
    view = w.T
    w.free()
    w.free()
    for use in (w.numpy, w.sum, lambda: any_yard.jit(np.exp)(w), any_yard.jit(lambda: w + 1)):
        with pytest.raises(opyard.ArrayLost, match="freed"):
            use()
    assert view.tolist() == X.T.tolist()


def test_a_collected_array_is_freed_with_no_further_call(any_yard, rest):
    w = any_yard.put(X)
    path = f"/v1/tensors/{w.id}"
    assert rest.get(path).is_success
    del w
    eventually(lambda: rest.get(path).status_code == 404)


def test_a_failed_call_does_not_keep_its_arrays(any_yard, rest):
    """After a lack of memory, a caller lets arrays go and tries again, before any collection."""
    w = any_yard.put(X)
    path = f"/v1/tensors/{w.id}"
    gc.disable()
    try:
        with contextlib.suppress(IndexError):
            any_yard.ops.take(w, np.array([7]), axis=0)
            pytest.fail("The index is out of range.")
        del w
        eventually(lambda: rest.get(path).status_code == 404)
    finally:
        gc.enable()


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_closing_a_client_frees_its_arrays_alone(server, yard, rest, transport):
    others = yard.put(X)
    with opyard.connect(server.url, transport=transport) as client:
        own = client.put(X) + others
    assert rest.get(f"/v1/tensors/{own.id}").status_code == 404
    assert others.tolist() == X.tolist()


def test_a_lease_lasts_ten_minutes(yard, rest):
    w = yard.put(X)
    assert rest.get(f"/v1/tensors/{w.id}").json()["ttl"] == pytest.approx(600, abs=30)


@pytest.mark.slow
def test_a_live_client_renews_its_lease_and_a_silent_one_loses_it(data_dir):
    with (
        server_thread(data_dir, lease_seconds=2) as (url, engine),
        opyard.connect(url) as live,
        opyard.connect(url) as silent,
    ):
        kept, lost = live.put(X), silent.put(X)
        silent._connection.lease.ended.set()
        eventually(lambda: lost.id not in ids_on(engine))
        assert kept.tolist() == X.tolist()
        with pytest.raises(opyard.ArrayLost, match="lease"):
            lost.numpy()


def test_a_lease_outlives_the_connection_that_made_it(server):
    with opyard.connect(server.url) as yard:
        w = yard.put(X)
        yard._connection._transport.close()
        assert (w + 1).tolist() == (X + 1).tolist()


def test_putting_an_array_again_makes_a_copy(yard):
    w = yard.put(np.arange(3))
    yard.put(w).free()
    assert w.tolist() == [0, 1, 2]
