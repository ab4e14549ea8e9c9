"""The OpenAPI document, made from the table of routes."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from opyard._core.version import __version__
from opyard._core.wire import frames
from opyard_service.api import replies
from opyard_service.api.access import OPEN_PATHS
from opyard_service.api.formats.documents import JSON, MSGPACK
from opyard_service.api.kserve import app as kserve
from opyard_service.api.kserve.bodies import BINARY
from opyard_service.api.kserve.messages import HEADER_LENGTH, Failure, InferenceRequest
from opyard_service.api.routing import Route, Routes
from opyard_service.api.transports.bodies import PROBLEM

_FRAMES = {"schema": {"type": "string", "contentMediaType": frames.MEDIA_TYPE}}
_BINARY = {"schema": {"type": "string", "contentMediaType": BINARY}}
_JSON_LENGTH = {
    "description": "The length of the JSON, if binary tensors follow it.",
    "schema": {"type": "integer", "minimum": 1},
}


def document(routes: Routes, *, needs_token: bool) -> dict[str, Any]:
    models: set[type[BaseModel]] = {
        replies.Problem,
        Failure,
        *(m for r in routes for m in (r.takes, r.gives)),
    }
    found, definitions = models_json_schema(
        [(model, "validation") for model in sorted(models, key=str)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {model: schema for (model, _), schema in found.items()}

    def errors(path: str) -> dict[str, Any]:
        media_type, model = (JSON, Failure) if kserve.serves(path) else (PROBLEM, replies.Problem)
        error = {"description": "An error.", "content": {media_type: {"schema": schemas[model]}}}
        return {"4XX": error, "5XX": error}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, schemas)
        operation["responses"] |= errors(route.path)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    upgraded = {"101": {"description": "From here on, each message is a frame."}}
    upgraded |= errors("/v1/stream")
    summary = f"Upgrade a fresh connection to {frames.UPGRADE}."
    paths["/v1/stream"] = {
        "get": {"operationId": "stream", "summary": summary, "responses": upgraded}
    }
    for path, answer in OPEN_PATHS.items():
        alive = {"description": "It is up.", "content": {JSON: {"schema": {"const": answer}}}}
        name = path.rpartition("/")[2]
        paths[path] = {"get": {"operationId": name, "security": [], "responses": {"200": alive}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "opyard", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if needs_token else [],
    }


def _operation(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    is_kserve, has_binary = kserve.serves(route.path), route.takes is InferenceRequest

    def content(model: type[BaseModel]) -> dict[str, Any]:
        described = {"schema": schemas[model]}
        if is_kserve:
            return {JSON: described, BINARY: _BINARY} if has_binary else {JSON: described}
        return {JSON: described, MSGPACK: described, frames.MEDIA_TYPE: _FRAMES}

    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in compile_path(route.path)[2]
    ]
    operation: dict[str, Any] = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "tags": ["kserve" if is_kserve else route.path.split("/")[2]],
        "parameters": parameters,
        "responses": {"200": {"description": "Done.", "content": content(route.gives)}},
    }
    if route.has_body:
        operation["requestBody"] = {"content": content(route.takes)}
    else:
        for name, schema in route.takes.model_json_schema()["properties"].items():
            given = schema["anyOf"][0]
            given.pop("minLength", None)  # a blank one is taken to be absent
            parameters.append({"name": name, "in": "query", "schema": given})
    if has_binary:
        parameters.append({"name": HEADER_LENGTH, "in": "header", **_JSON_LENGTH})
        operation["responses"]["200"]["headers"] = {HEADER_LENGTH: _JSON_LENGTH}
    if route.follows_registry:
        parameters.append({"name": "If-None-Match", "in": "header", "schema": {"type": "string"}})
        operation["responses"]["304"] = {"description": "The ETag still holds."}
    return operation
