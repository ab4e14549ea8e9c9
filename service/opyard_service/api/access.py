"""Who may call.

A request needs a valid token, unless the server has `--no-auth` or is open. A server is open if it
listens on loopback, was given no admin token, and its store has never held a token. It then takes
requests that carry no token and came through no proxy, and only its own user is an admin.
"""

import functools
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from opyard._core.errors import Unauthorized, Unavailable
from opyard._core.wire.addresses import ip_address, is_loopback
from opyard_service.api.socket_owners import is_from_own_user
from opyard_service.publishing.principals import (
    ADMIN,
    ANONYMOUS,
    Grant,
    Principal,
    StoredTokens,
    administrator,
)
from opyard_service.publishing.tokens import digest_of
from opyard_service.runtime.residents import Owner

OPEN_PATHS: dict[str, dict[str, str | bool]] = {
    "/healthz": {"status": "ok"},
    "/readyz": {"status": "ok"},
    "/v2/health/live": {"live": True},
    "/v2/health/ready": {"ready": True},
}
"""The health routes, which anyone may call, and their answers."""
NOBODY = Principal(Owner("", ""), frozenset())
"""The caller of what needs no token, whoever that is."""

_ADMIN, _ANONYMOUS = administrator(ADMIN), administrator(ANONYMOUS)
_READ = frozenset({"read"})
_ANY_LOCAL_USER = frozenset({"read", "run", "write"})
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_PROXY_HEADER = re.compile(r"forwarded|^via$|^x-envoy-|(real|client|connecting)[-_]?ip")
_HOW_TO_SEND = (
    "Send it as `Authorization: Bearer`, or give it to the client as token= or OPYARD_TOKEN."
)


@functools.lru_cache(maxsize=8)
def _any_is_a_proxys(*header_names: str) -> bool:
    return any(map(_PROXY_HEADER.search, header_names))


class _LocalUser(Principal):
    """A caller of an open server. Its user is looked up only when a route needs an admin."""

    def __init__(self, grant: Grant, socket_inode: int) -> None:
        super().__init__(_ANONYMOUS.owner, _ANY_LOCAL_USER, grant=grant)
        self._socket_inode = socket_inode

    def _lacks(self, scopes: frozenset[str]) -> None:
        if not is_from_own_user(self._socket_inode):
            raise Unauthorized(
                "Without a token, only the user who runs this server may manage its kernels and "
                "tokens, or import and export. Ask that user for a token.",
                status=403,
            )
        self.scopes = _ANONYMOUS.scopes


@dataclass(frozen=True, kw_only=True)
class Access:
    stored: StoredTokens
    stale_seconds: float
    """For how long `stored` is trusted, when the store cannot be read."""
    admin_digest: bytes | None = None
    """Of an admin token that is not in the store."""
    without_token: Literal["nobody", "local users", "anybody"] = "nobody"
    """Who may call with no token. Local users may only until the store has one."""
    hosts: frozenset[str] = frozenset()
    """Names, besides loopback, by which a caller with no token may address the server."""
    any_address: bool = False
    """Whether any IP address will do as the Host. A web page can rebind only a name."""

    @property
    def needs_token(self) -> bool:
        return not (self._is_open or self.without_token == "anybody")

    @property
    def _is_open(self) -> bool:
        return self.without_token == "local users" and not self.stored.tokenless.revocation

    def check(self, headers: Mapping[str, str], socket_inode: int) -> Principal:
        """The caller of a request. The names of `headers` are in lower case."""
        authorization = headers.get("authorization")
        scheme, _, token = (authorization or "").partition(" ")
        digest = digest_of(token.strip()) if scheme.lower() == "bearer" else b""
        # A digest tells nothing of its token, so the time that a lookup takes does not either.
        if principal := self.stored.principals.get(digest):
            principal.require(_READ)
            self.require_fresh()
            return principal
        if digest == self.admin_digest:
            return _ADMIN
        if self.without_token == "anybody":
            self._check_not_a_web_page(headers)
            return _ANONYMOUS
        if self._is_open:
            return self._local_user(headers, socket_inode)
        raise Unauthorized(
            "The token is wrong." if digest else f"This server needs a token. {_HOW_TO_SEND}"
        )

    def require_fresh(self) -> None:
        """A server that cannot read its store would not learn that a token was made or revoked."""
        if self._fresh_seconds() <= 0:
            raise Unavailable(
                f"The server has not been able to read its store for {self.stale_seconds:g} s, "
                "its --stale-seconds, so it cannot tell who may call."
            )

    def end_stale_streams(self) -> None:
        """A stream is checked only as it opens, so end those that `check` would now refuse."""
        if self._fresh_seconds() <= 0:
            self.stored.end_streams()

    def _fresh_seconds(self) -> float:
        return self.stored.read_at + self.stale_seconds - time.monotonic()

    def _local_user(self, headers: Mapping[str, str], socket_inode: int) -> Principal:
        if "authorization" in headers:
            raise Unauthorized(
                "The token is wrong. This server has no tokens yet, so send none: "
                "leave out `Authorization` and token=, and unset OPYARD_TOKEN."
            )
        if _any_is_a_proxys(*headers):
            raise Unauthorized(
                "A request that comes through a proxy needs a token. "
                f"Make one on the server's machine with `opyard token create`. {_HOW_TO_SEND}"
            )
        self._check_not_a_web_page(headers)
        self.require_fresh()
        return _LocalUser(self.stored.tokenless, socket_inode)

    def _check_not_a_web_page(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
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
