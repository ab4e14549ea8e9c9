"""What the engine counts, as Prometheus's own parser reads it."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

import opyard
from opyard_service.devices import meters
from server.doors import run
from server.slow import slow_server
from support.metrics import Scrape, growth

pytestmark = pytest.mark.heavy

X = np.arange(2**16, dtype=np.float32)


@pytest.fixture(scope="module")
def slow(data_dir):
    with slow_server(data_dir) as slow:
        yield slow


@pytest.fixture
def client(slow):
    with slow.client() as client:
        yield client


def test_calls_are_counted_with_their_bytes_and_their_plans(slow, client):
    grown, at = growth(slow.url), {"op": "subtract", "device": "cpu"}
    for _ in range(3):
        client.ops.subtract(X[:10], X[:10].astype(np.float64))
    assert grown("calls_total", **at) == grown("call_seconds_bucket", le="+Inf", **at) == 3
    assert grown("call_seconds_sum", **at) > grown("compute_seconds_total", **at) > 0
    assert (grown("argument_bytes_total", **at), grown("result_bytes_total", **at)) == (360, 240)
    assert [grown(f"cache_{each}_total", cache="plans") for each in ("misses", "hits")] == [1, 2]
    assert grown("cache_entries", cache="plans") == 1


def test_resident_arrays_count_as_memory_and_as_transfers(slow, client):
    grown = growth(slow.url)
    x = client.put(X)
    y = client.ops.negative(x)
    y.numpy()
    assert [grown("transfer_bytes_total", direction=each) for each in ("in", "out")] == [
        X.nbytes
    ] * 2
    assert grown("argument_bytes_total") == grown("result_bytes_total") == 0
    assert grown("resident_bytes", device="cpu") == grown("token_resident_bytes") == 2 * X.nbytes
    assert grown("resident_arrays") == 2
    assert Scrape(slow.url)("memory_bytes", device="cpu") >= 2 * X.nbytes


@pytest.mark.parametrize("kind", ["python", "native"])
def test_a_kernel_counts_each_step_of_a_graph(slow, kind):
    route, at = slow.chain(kind, 4), {"op": f"test.{kind}", "device": "cpu"}
    grown = growth(slow.url)
    slow.pace(0.02)
    with slow.door() as door:
        door(route, args=[[0]], options={"profile": True})
        kernel = door(route, args=[[0]], options={"profile": True})["steps"][0]["kernel"]
    assert grown("kernel_runs_total", kernel=kernel, **at) == 8
    assert grown("compute_seconds_total", op="graph") >= grown("kernel_seconds_total", **at) >= 0.16
    assert (grown("calls_total", op="graph"), grown("cache_hits_total", cache="graphs")) == (2, 2)


def test_a_wait_counts_as_queue_time_and_not_as_compute(slow):
    grown, at = growth(slow.url), {"op": "test.gate"}
    with slow.busy("json") as later:
        later(1)
        slow.wait_for(1)
        assert Scrape(slow.url)("queued_calls", device="cpu") == 1
        time.sleep(0.1)
    assert grown("queue_seconds_total", **at) >= 0.1
    assert grown("compute_seconds_total", **at) >= 0.1
    both = grown("queue_seconds_total", **at) + grown("compute_seconds_total", **at)
    assert both <= grown("call_seconds_sum", **at)


def test_errors_are_counted_by_their_code(slow, client):
    grown = growth(slow.url)
    with pytest.raises(ValueError):
        client.ops.add(X[:2], X[:3])
    with pytest.raises(IndexError):
        client.ops.take(X[:2], np.array([2]))
    assert grown("call_errors_total", op="add", device="", code="invalid_call") == 1
    assert grown("call_errors_total", op="take", device="cpu", code="invalid_call") == 1
    assert (grown("kernel_errors_total", op="take"), grown("calls_total")) == (1, 0)


def test_names_from_clients_make_only_so_many_series(slow, client, monkeypatch):
    monkeypatch.setattr(meters, "MAX_NAMED_SERIES", 6)
    grown = growth(slow.url)
    with slow.door() as door:
        for number in range(10):
            client.register_op(f"team.op{number}", lambda x: -x)(1)
            with pytest.raises(opyard.NotFound):
                run(door, f"missing{number}")
    client.ops.square(2)
    scrape = Scrape(slow.url)
    named = {
        each.labels["op"] for each in scrape.samples("calls_total") if "." in each.labels["op"]
    }
    assert ("team.op0" in named, len(named), "missing" in scrape.text) == (True, 6, False)
    assert (grown("calls_total"), grown("calls_total", op="square")) == (11, 1)
    assert grown("call_errors_total", op="other", code="not_found") == 10


def test_the_docs_list_every_metric_with_its_labels(slow, client):
    client.ops.add(client.put(1), 2)
    with pytest.raises(ValueError):
        client.ops.add(X[:2], X[:3])
    served = {
        family.name + "_total" * (family.type == "counter"): {*family.samples[0].labels} - {"le"}
        for family in Scrape(slow.url).families
        if not family.name.startswith(("process_", "opyard_door_", "opyard_connections"))
    }
    page = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    engines = page.partition("## Connections")[0]
    rows = re.findall(r"^\| `(opyard_\w+)` \|(.*?)\|", engines, re.MULTILINE)
    assert {name: set(re.findall(r"\w+", labels)) for name, labels in rows} == served
