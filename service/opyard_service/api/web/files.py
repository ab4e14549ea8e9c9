"""Serving the page's files. They hold no data, so they need no token and accept any Host."""

import functools
import hashlib
from pathlib import Path

import fastapi_offline
from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
_SWAGGER = Path(fastapi_offline.__file__).with_name("static")
_DOCUMENTS = {"index.html": "/", "docs.html": "/docs"}
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = {
    "default-src": "'none'",
    **dict.fromkeys(("script-src", "style-src", "connect-src"), "'self'"),
    **dict.fromkeys(("base-uri", "form-action", "frame-ancestors"), "'none'"),
}
_PAGE_POLICY = _POLICY | {
    "img-src": "'self'",
    # The browser then refuses to parse any string as HTML, whatever a script asks of it.
    "require-trusted-types-for": "'script'",
    "trusted-types": "'none'",
}
_DOCS_POLICY = _POLICY | {"img-src": "'self' data:"}
"""Swagger UI makes HTML of the OpenAPI document, which holds no text of a user's."""
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, a browser may send `Origin: null`, which a server with no token refuses.
    "Referrer-Policy": "same-origin",
    # Asked for again on each load, so that no page mixes the modules of two releases.
    "Cache-Control": "no-cache",
}

PATHS: dict[str, Path] = {
    _DOCUMENTS.get(file.name, f"/web/{file.name}"): file
    for file in sorted([*_FOLDER.iterdir(), *_SWAGGER.glob("swagger-ui*")])
    if file.suffix in _MEDIA_TYPES
}
"""Every file by its whole path, so no request's text ever names something on disk."""


async def serve(request: Request) -> Response:
    path = request.scope["path"]
    file, policy = PATHS[path], _DOCS_POLICY if path == "/docs" else _PAGE_POLICY
    content, tag = _read(file)
    directives = "; ".join(map(" ".join, policy.items()))
    headers = {**_HEADERS, "Content-Security-Policy": directives, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[file.suffix])


@functools.cache
def _read(file: Path) -> tuple[bytes, str]:
    content = file.read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'
