"""The engine's counts as Prometheus metrics. They are gathered only when they are asked for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from opyard_service.devices.meters import CALL_SECONDS, FAILURES, RUNS, SECONDS
from opyard_service.runtime.engine import Engine
from opyard_service.runtime.plan_cache import OUTCOMES

Samples: TypeAlias = Iterable[tuple[Sequence[str], float]]

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(engine: Engine) -> bytes:
    """In Prometheus's text format, whose content type is `MEDIA_TYPE`."""
    registry = CollectorRegistry()
    registry.register(_Counts(engine))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Counts(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        for part in (_calls, _kernels, _devices, _caches):
            yield from part(self._engine)


def _calls(engine: Engine) -> Iterator[Metric]:
    meters, labels = engine.planner.meters.items(), "op device"
    lengths = HistogramMetricFamily(
        "opyard_call_seconds", "From a call's arguments to its results.", labels=labels.split()
    )
    for at, meter in meters:
        bounds = [*map(str, CALL_SECONDS), "+Inf"]
        buckets = zip(bounds, itertools.accumulate(meter.lengths), strict=True)
        lengths.add_metric(at, list(buckets), meter.seconds)
    yield lengths
    yield _counter("calls", "That succeeded.", labels, ((at, sum(m.lengths)) for at, m in meters))
    failures = ((at, codes.copy()) for at, codes in engine.failures.items())
    yield _counter(
        "call_errors",
        "Calls that failed, were refused or were stopped.",
        f"{labels} code",
        (((*at, code), count) for at, codes in failures for code, count in codes.items()),
    )
    for name, field, help in (
        ("queue_seconds", "queue_seconds", "That calls waited for their turn on the device."),
        ("compute_seconds", "compute_seconds", "That calls had the device's turn."),
        ("argument_bytes", "bytes_in", "Of the tensors that calls brought."),
        ("result_bytes", "bytes_out", "Of the tensors that calls sent back."),
    ):
        yield _counter(name, help, labels, ((at, getattr(meter, field)) for at, meter in meters))
    transfers = engine.transfers.copy().items()
    yield _counter("transfer_bytes", "Of arrays put and downloaded.", "device direction", transfers)
    repeats = [((), engine.idempotency.repeats)]
    yield _counter("repeated_requests", "That got a remembered answer.", "", repeats)


def _kernels(engine: Engine) -> Iterator[Metric]:
    hardware = engine.hardware
    owners = {hardware.cpu.name: hardware.cpu.meters} | {
        gpu.name: gpu.meters for gpu in hardware.cuda.gpus
    }
    meters = [((*at, name), meter) for name, own in owners.items() for at, meter in own.items()]
    for name, index, help in (
        ("kernel_runs", RUNS, "Steps that a kernel ran."),
        ("kernel_seconds", SECONDS, "That those steps took."),
        ("kernel_errors", FAILURES, "Those of them that failed."),
    ):
        yield _counter(name, help, "op kernel device", ((at, m[index]) for at, m in meters))
    compiles = hardware.compiles().items()
    running = (([name], len(each.running)) for name, each in compiles)
    yield _gauge("running_compiles", "Now.", "device", running)
    loaded = (([name], len(each.loaded)) for name, each in compiles)
    yield _gauge("loaded_kernels", "Generated kernels in memory.", "device", loaded)
    reports = (hardware.cpu.compiler(), hardware.cuda.compiler())
    built = (([each.language], each.compiles) for each in reports)
    yield _counter("compiles", "Kernels that were compiled.", "language", built)
    waiting = [((), len(engine.planner.admission.taken))]
    yield _gauge("compiling_calls", "That wait for a new plan or its kernels.", "", waiting)


def _devices(engine: Engine) -> Iterator[Metric]:
    own = list(engine.hardware)
    every = [*own, *filter(None, [engine.hardware.cluster])]
    for name, help, samples in (
        ("queued_calls", "That wait now.", [([d.name], d.queue.waiting) for d in every]),
        ("running_calls", "That run now.", [([d.name], d.queue.running) for d in own]),
        ("memory_bytes", "In use.", [([d.name], d.pool.used) for d in own]),
        ("memory_limit_bytes", "That may be used.", [([d.name], d.pool.limit) for d in own]),
        ("resident_bytes", "Counted against the quota.", [([d.name], d.quota.used) for d in every]),
        ("resident_quota_bytes", "That may be resident.", [([d.name], d.quota.limit) for d in own]),
    ):
        yield _gauge(name, help, "device", samples)
    yield _gauge("resident_arrays", "That have an id.", "", [((), len(engine.residents))])
    most = [((), engine.residents.most_held())]
    yield _gauge("token_resident_bytes", "Of the token that holds the most.", "", most)


def _caches(engine: Engine) -> Iterator[Metric]:
    planner = engine.planner
    in_memory: dict[str, Any] = {"plans": planner.plans.kept, "graphs": planner.graphs}
    caches: dict[str, Any] = {**in_memory, "disk": engine.hardware.cpu.cache}
    for name, help in (("hits", "Found in a cache."), ("misses", "Not found in a cache.")):
        counts = (([label], getattr(cache, name)) for label, cache in caches.items())
        yield _counter(f"cache_{name}", help, "cache", counts)
    entries = [([label], len(cache)) for label, cache in in_memory.items()]
    yield _gauge("cache_entries", "Now.", "cache", entries)
    ended = (([each], planner.plans.outcomes[each]) for each in OUTCOMES)
    yield _counter("plannings", "That have ended. Calls that miss share one.", "outcome", ended)


def _counter(name: str, help: str, labels: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"opyard_{name}", help, labels=labels.split()), samples)


def _gauge(name: str, help: str, labels: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"opyard_{name}", help, labels=labels.split()), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(labels, value)
    return family
