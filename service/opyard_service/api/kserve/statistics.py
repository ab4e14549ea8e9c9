"""Triton's statistics extension, which perf_analyzer reads."""

import contextlib
from collections.abc import Iterable

from opyard._core.errors import NotFound, Unavailable
from opyard_service.api.kserve import lookup, messages
from opyard_service.api.kserve.lookup import Model
from opyard_service.api.kserve.messages import Query
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.publishing.served import Statistics

routes = Routes()


@routes.add("GET /v2/models/stats", Query, messages.AllStatistics)
def all_statistics(context: Context, _: Query) -> Reply:
    """Of every model that is loaded, and of the built-in ops that have been called."""
    served, models = context.catalog.served, list[Model]()
    for name in served.entries:
        with contextlib.suppress(NotFound, Unavailable):
            models += lookup.versions_named(context, name)[1].values()
    for op in context.visible.public_ops.values():
        is_left_out = (
            op.name in served.unloaded
            or op.name in served.entries
            or lookup.is_the_repositorys(context, op)
        )
        if (op.version or op in served.statistics) and not is_left_out:
            models += lookup.versions_of(context, op).values()
    return _reply(context, models)


@routes.add("GET /v2/models/{model}/stats", Query, messages.AllStatistics)
def model_statistics(context: Context, _: Query, model: str) -> Reply:
    """Of each of its versions."""
    return _reply(context, lookup.versions_named(context, model)[1].values())


@routes.add("GET /v2/models/{model}/versions/{version}/stats", Query, messages.AllStatistics)
def version_statistics(context: Context, _: Query, model: str, version: str) -> Reply:
    """Of the calls that it has had over KServe, since the server started."""
    return _reply(context, [lookup.model_named(context, model, version)])


def _reply(context: Context, models: Iterable[Model]) -> Reply:
    counted = context.catalog.served.statistics
    return {"model_stats": [_described(x, counted.get(x.op) or Statistics()) for x in models]}


def _described(model: Model, counts: Statistics) -> Reply:
    """Tensors need no preparing, so those stages take no time."""

    def duration(count: int, seconds: float) -> Reply:
        return {"count": count, "ns": round(seconds * 1e9)}

    successes = counts.successes
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": round(counts.last_call * 1e3),
        "inference_count": counts.rows,
        "execution_count": round(counts.runs),
        "inference_stats": {
            "success": duration(successes, counts.seconds),
            "fail": duration(counts.failures, counts.failed_seconds),
            "queue": duration(successes, counts.queue_seconds),
            "compute_input": duration(successes, 0),
            "compute_infer": duration(successes, counts.compute_seconds),
            "compute_output": duration(successes, 0),
            "cache_hit": duration(0, 0),
            "cache_miss": duration(0, 0),
        },
        "batch_stats": [],
    }
