"""The engine's counts as Prometheus metrics. They are gathered only when they are asked for."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from opyard_service.runtime.engine import Engine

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
        waiting = GaugeMetricFamily("opyard_queued_calls", "That wait now.", labels=["device"])
        memory = GaugeMetricFamily("opyard_memory_bytes", "In use.", labels=["device"])
        for device in self._engine.hardware:
            waiting.add_metric([device.name], device.queue.waiting)
            memory.add_metric([device.name], device.pool.used)
        yield from (waiting, memory)
