"""Who may call. The stream bypasses HTTP middleware, so both doors ask this one function."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass

from opyard._errors import Unauthorized
from opyard._wire.addresses import ip_address, is_loopback

OPEN_PATHS = ("/healthz", "/readyz")

_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


@dataclass(frozen=True)
class Access:
    token_digest: bytes | None = None
    hosts: frozenset[str] = frozenset()
    """Names, besides loopback, by which a server with no token may be called."""
    any_address: bool = False
    """Whether any IP address will do as the Host. A web page can rebind only a name."""

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        if path in OPEN_PATHS:
            return
        if self.token_digest is None:
            self._check_not_a_web_page(headers.get("host", "").lower(), headers.get("origin"))
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized(
                "This server needs a token. Send it as `Authorization: Bearer`, "
                "or give it to the client as token= or OPYARD_TOKEN."
            )
        if not hmac.compare_digest(digest_of(token.strip()), self.token_digest):
            raise Unauthorized("The token is wrong.")

    def _check_not_a_web_page(self, host: str, origin: str | None) -> None:
        match = _HOST.fullmatch(host)
        name = (match["v6"] or match["name"]) if match else ""
        if not (is_loopback(name) or name in self.hosts or (self.any_address and ip_address(name))):
            raise Unauthorized(
                f"The Host {host[:100]!r} is not this server's. "
                "Start the server with --allow-host, or with a token.",
                status=403,
            )
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Unauthorized(
                f"A page from the Origin {origin[:100]!r} may not call a server that has no token.",
                status=403,
            )
