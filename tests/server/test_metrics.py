"""What the engine counts, as Prometheus's own parser reads it."""

from prometheus_client.parser import text_string_to_metric_families

from opyard_service.api.metrics import exposition
from support.servers import server_thread


def test_an_idle_server_has_an_empty_queue(data_dir):
    with server_thread(data_dir) as (_, engine):
        families = {f.name: f for f in text_string_to_metric_families(exposition(engine).decode())}
    assert [(s.labels, s.value) for s in families["opyard_queued_calls"].samples] == [
        ({"device": "cpu"}, 0)
    ]
