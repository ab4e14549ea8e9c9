"""Questions about many registered ops do little work, and their answers follow each write."""

import dataclasses

import httpx
import numpy as np
import pytest

import opyard
from opyard._client.catalog import Mirror
from opyard_service.compiler import support
from opyard_service.registry.body import Body
from support.servers import server_thread


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir) as (url, engine), opyard.connect(url) as yard:
        yield yard, engine.registry


@pytest.fixture
def yard(served):
    return served[0]


def listed(yard, text, dtype="float32"):
    query = {"q": text, "dtype": dtype}
    reply = httpx.get(f"{yard.url}/v1/ops", params=query, trust_env=False)
    return [op["name"] for op in reply.json()["ops"]]


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def test_a_listing_tries_few_shapes_whether_or_not_the_op_takes_the_dtype(yard, monkeypatch):
    inferred = calls_of(monkeypatch, Body, "infer")
    yard.register_op("few.bits", lambda a, b: a & b)
    assert listed(yard, "few.", "int32") == ["few.bits"]
    assert listed(yard, "few.", "float32") == []
    assert 0 < len(inferred) < 20


def test_an_unrelated_write_keeps_what_a_listing_found(yard, monkeypatch):
    yard.register_op("kept.gate", lambda a, b: a / (1 + np.exp(-a)) * b)
    assert listed(yard, "kept.") == ["kept.gate"]
    lowered = calls_of(monkeypatch, support, "lower")
    yard.register_op("unrelated.step", lambda x: x + 1)
    assert (listed(yard, "kept."), lowered) == (["kept.gate"], [])


def test_a_listing_follows_versions_and_forgets_a_removed_op(served):
    yard, registry = served
    yard.register_op("moved.f", lambda x: x + 1)
    assert listed(yard, "moved.") == ["moved.f"]
    yard.register_op("moved.f", lambda x: x & 1, replace=True)
    assert listed(yard, "moved.") == []
    yard.rollback("moved.f")
    assert listed(yard, "moved.") == ["moved.f"]
    yard.remove_op("moved.f")
    assert not [key for key, _, _ in registry.snapshot.findings if key.startswith("moved.")]


def test_a_listing_follows_the_kernels_of_the_ops_that_a_body_calls(served):
    yard, registry = served
    inner = yard.register_op("deep.inner", signature="()->()")
    middle = yard.register_op("deep.middle", lambda x: inner(x) + 1)
    yard.register_op("deep.outer", lambda x: middle(x) * 2)
    copy = next(each for each in registry.snapshot.kernels["copy"] if each.device == "cpu")
    kernel = dataclasses.replace(copy, op="deep.inner@1", when="dtype == 'float32'")
    assert listed(yard, "deep.") == []
    registry.exchange([], [kernel])
    assert listed(yard, "deep.") == ["deep.inner", "deep.middle", "deep.outer"]
    assert listed(yard, "deep.", "float64") == []
    registry.exchange([kernel], [])
    assert listed(yard, "deep.") == []


def test_asking_for_one_name_does_not_fetch_the_catalog(yard, monkeypatch):
    yard.register_op("one.f", lambda x: x + 1)
    monkeypatch.delattr(Mirror, "refreshed")
    assert all(name in yard.ops for name in ("add", "one.f", "one.f@1"))
    absent = ("one.g", "one.f@2", "add/kernels", "add?", "", "..", "\ud800", "x" * 10**5, None, [])
    assert not any(name in yard.ops for name in absent)
    yard.remove_op("one.f")
    assert "one.f" not in yard.ops
