"""What the HTTP server needs of this package."""

from opyard_service.api.kserve import inference, models
from opyard_service.api.kserve.messages import NO_SHARED_MEMORY
from opyard_service.api.routing import Routes

ROUTES = Routes([*models.routes, *inference.routes])

_LOADING = "Loading and unloading are not offered. Use `opyard push` and DELETE /v1/ops/{op}."
NOT_OFFERED = {
    "/v2/systemsharedmemory/{rest:path}": NO_SHARED_MEMORY,
    "/v2/cudasharedmemory/{rest:path}": NO_SHARED_MEMORY,
    "/v2/repository/models/{rest:path}": _LOADING,
    **dict.fromkeys(
        ("/v2/models/stats", "/v2/models/{model:path}/stats"), "Statistics are not offered."
    ),
    **dict.fromkeys(
        ("/v2/trace/setting", "/v2/models/{model}/trace/setting"), "Tracing is not offered."
    ),
    "/v2/logging": "Log settings are not offered.",
    **dict.fromkeys(
        ("/v2/models/{model:path}/generate", "/v2/models/{model:path}/generate_stream"),
        "The generate extension is not offered. Use /infer.",
    ),
}
"""The paths of Triton's other extensions, with what their callers are told."""


def serves(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")
