"""Who may call. The stream bypasses HTTP middleware, so every door asks this one function."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from opyard._errors import Unauthorized
from opyard._wire.addresses import ip_address, is_loopback
from opyard_service.publishing.principals import Principal, administrator
from opyard_service.publishing.tokens import ADMIN, ANONYMOUS, digest_of

OPEN_PATHS: dict[str, dict[str, str | bool]] = {
    "/healthz": {"status": "ok"},
    "/readyz": {"status": "ok"},
    "/v2/health/live": {"live": True},
    "/v2/health/ready": {"ready": True},
}
"""The health routes, which anyone may call, and their answers."""

_ADMIN, _ANONYMOUS = administrator(ADMIN), administrator(ANONYMOUS)
_READ = frozenset({"read"})
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


@dataclass(frozen=True)
class Access:
    token_digest: bytes | None = None
    """Of the admin token. With none, callers need no token at all."""
    hosts: frozenset[str] = frozenset()
    """Names, besides loopback, by which a server with no token may be called."""
    any_address: bool = False
    """Whether any IP address will do as the Host. A web page can rebind only a name."""
    principals: Mapping[bytes, Principal] = field(default_factory=dict)
    """Those of the stored tokens, by digest."""

    def check(self, headers: Mapping[str, str]) -> Principal:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        digest = digest_of(token.strip()) if scheme.lower() == "bearer" else b""
        # A digest tells nothing of its token, so the time that a lookup takes does not either.
        if principal := self.principals.get(digest):
            principal.require(_READ)
            return principal
        if self.token_digest is None:
            self._check_not_a_web_page(headers.get("host", "").lower(), headers.get("origin"))
            return _ANONYMOUS
        if not digest:
            raise Unauthorized(
                "This server needs a token. Send it as `Authorization: Bearer`, "
                "or give it to the client as token= or OPYARD_TOKEN."
            )
        if digest != self.token_digest:
            raise Unauthorized("The token is wrong.")
        return _ADMIN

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
