"""Serving the page's files. They hold no data, so they need no token and accept any Host."""

import functools
import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # The browser then refuses to parse any string as HTML, whatever a script asks of it.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, a browser may send `Origin: null`, which a server with no token refuses.
    "Referrer-Policy": "same-origin",
    # Asked for again on each load, so that no page mixes the modules of two releases.
    "Cache-Control": "no-cache",
}

PATHS: dict[str, Path] = {
    "/" if file.name == "index.html" else f"/web/{file.name}": file
    for file in sorted(_FOLDER.iterdir())
    if file.suffix in _MEDIA_TYPES
}
"""Every file by its whole path, so no request's text ever names something on disk."""


async def serve(request: Request) -> Response:
    file = PATHS[request.scope["path"]]
    content, tag = _read(file)
    headers = {**_HEADERS, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[file.suffix])


@functools.cache
def _read(file: Path) -> tuple[bytes, str]:
    content = file.read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'
