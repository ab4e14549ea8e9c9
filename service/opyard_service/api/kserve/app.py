"""What the transports need of this package."""

from opyard_service.api.kserve import inference, models, repository, statistics
from opyard_service.api.kserve.messages import NO_SHARED_MEMORY
from opyard_service.api.routing import Found, Routes

# Statistics come first, since /v2/models/stats would also be the metadata of a model.
ROUTES = Routes([*statistics.routes, *models.routes, *repository.routes, *inference.routes])
BY_PATH = {f"{route.method} {route.path}": route for route in ROUTES}

_NO_TRACING, _NO_LOG_SETTINGS = "Tracing is not offered.", "Log settings are not offered."
NOT_OFFERED = {
    "/v2/systemsharedmemory/{rest:path}": NO_SHARED_MEMORY,
    "/v2/cudasharedmemory/{rest:path}": NO_SHARED_MEMORY,
    **dict.fromkeys(("/v2/trace/setting", "/v2/models/{model}/trace/setting"), _NO_TRACING),
    "/v2/logging": _NO_LOG_SETTINGS,
    **dict.fromkeys(
        ("/v2/models/{model:path}/generate", "/v2/models/{model:path}/generate_stream"),
        "The generate extension is not offered. Use /infer.",
    ),
}
"""The paths of Triton's other extensions, with what their callers are told."""
NOT_OFFERED_METHODS = {
    "SharedMemory": NO_SHARED_MEMORY,
    "TraceSetting": _NO_TRACING,
    "LogSettings": _NO_LOG_SETTINGS,
}
"""The same over gRPC, by a part of the method's name."""


def serves(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")


def model_route_of(route: str, model: str, version: str) -> Found:
    """`route` has a method, and what follows the model in the path. No version is the current."""
    method, _, tail = route.partition(" ")
    if not version:
        return BY_PATH[f"{method} /v2/models/{{model}}{tail}"], {"model": model}
    path = f"/v2/models/{{model}}/versions/{{version}}{tail}"
    return BY_PATH[f"{method} {path}"], {"model": model, "version": version}
