"""The transports' counts as Prometheus metrics. They are gathered only when they are asked for."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from opyard_service.api.transports.access_log import AccessLog
from opyard_service.api.transports.connections import Connections, TransportName


class TransportCounts(Collector):
    def __init__(self, connections: Connections, access_log: AccessLog) -> None:
        self._connections, self._access_log = connections, access_log

    def collect(self) -> Iterator[Metric]:
        connections = self._connections
        by_transport = collections.Counter(
            connection.transport_name for connection in connections.all()
        )
        open_now = GaugeMetricFamily("opyard_connections", "That are open now.", labels=["door"])
        for name in get_args(TransportName):
            open_now.add_metric([name], by_transport[name])
        yield open_now
        yield _counter(
            "opyard_door_bytes",
            "Moved by connections, less the headers of HTTP replies.",
            ["door", "direction"],
            connections.traffic(),
        )
        yield _counter(
            "opyard_door_refusals",
            "Requests that were turned away since the server was full or stopping.",
            ["reason"],
            {(reason,): connections.refusals[reason] for reason in ("full", "stopping")},
        )
        yield _counter(
            "opyard_door_timeouts",
            "Connections that were closed for making no progress.",
            ["door", "state"],
            connections.timeouts.copy(),
        )
        yield _counter(
            "opyard_door_errors",
            "Requests that were answered with an error.",
            ["door", "status"],
            self._access_log.errors(),
        )


def _counter(name: str, help: str, labels: list[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(name, help, labels=labels)
    for values, count in sorted(counts.items()):
        family.add_metric(list(map(str, values)), count)
    return family
