"""Who a caller is, and what they may do."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from opyard._core.errors import Unauthorized
from opyard_service.runtime.read_limit import ReadLimit
from opyard_service.runtime.residents import Owner
from opyard_service.store.session import Token

SCOPES = ("read", "run", "write", "kernel", "admin")
ADMIN, ANONYMOUS = "admin", "anonymous"
"""The names of the admin token, and of the callers of a server that needs none."""


@dataclass(eq=False)
class Grant:
    """A right to call, which lasts until it is revoked."""

    revocation: str | None = None
    """Once it is revoked, what its holders are told."""
    streams: set[Callable[[], None]] = field(default_factory=set)
    """What ends each of its open streams."""

    def revoke(self, why: str) -> None:
        self.revocation = why
        self.end_streams()

    def end_streams(self) -> None:
        for end in list(self.streams):
            end()


@dataclass(eq=False)
class Principal:
    owner: Owner
    """Of its arrays. A token's name may be used again, so the id is the token's digest."""
    scopes: frozenset[str]
    namespaces: tuple[str, ...] | None = None
    """Where it may write. None is everywhere, built-in ops included."""
    grant: Grant = field(default_factory=Grant)

    @property
    def name(self) -> str:
        return self.owner.name

    @property
    def oversees(self) -> Owner | None:
        """Whose arrays it may list and free. None is everyone's."""
        return None if "admin" in self.scopes else self.owner

    def require(self, scopes: frozenset[str]) -> None:
        """Any one of `scopes` will do."""
        self.require_live()
        if scopes.isdisjoint(self.scopes):
            self._lacks(scopes)

    def require_live(self) -> None:
        if self.grant.revocation:
            raise Unauthorized(self.grant.revocation)

    def require_name(self, name: str) -> None:
        allowed = self.namespaces
        if allowed is not None and not any(name.startswith(f"{each}.") for each in allowed):
            raise Unauthorized(
                f"The token {self.name} may write only in {', '.join(allowed)}, "
                f"and not to {name[:300]!r}.",
                status=403,
            )

    def _lacks(self, scopes: frozenset[str]) -> None:
        """Refuse a request that needs one of `scopes`, unless the caller can still be given it."""
        wanted = " or ".join(each for each in SCOPES if each in scopes)
        raise Unauthorized(f"The token {self.name} lacks the scope {wanted}.", status=403)


class StoredTokens:
    """The store's tokens, as they were when it was last read."""

    def __init__(self) -> None:
        self.principals: dict[bytes, Principal] = {}
        """By the digest of the token, revoked ones too."""
        self.tokenless = Grant()
        """That of callers with no token. The store's first token revokes it, for good."""
        self.read_at = -math.inf
        """When the last successful reading began, by `time.monotonic`."""

    def take(self, tokens: list[Token]) -> None:
        """Come into step with all the tokens of the store."""
        if tokens:
            self.tokenless.revoke("This server needs a token, now that one has been made.")
        for token in tokens:
            namespaces = None if token.namespaces is None else tuple(token.namespaces.split())
            reads = token.read_namespaces
            limit = None if reads is None else ReadLimit([*reads.split(), *(namespaces or ())])
            owner, scopes = Owner(token.digest, token.name, limit), implied(token.scopes.split())
            grant = Grant(_revoked(token.name) if token.revoked else None)
            principal = Principal(owner, scopes, namespaces, grant)
            self.principals.setdefault(bytes.fromhex(token.digest), principal)
        live = {token.digest for token in tokens if not token.revoked}
        for principal in self.principals.values():
            if principal.owner.id not in live:
                principal.grant.revoke(_revoked(principal.name))

    def end_streams(self) -> None:
        """Those whose right to call rests on the store."""
        self.tokenless.end_streams()
        for principal in list(self.principals.values()):
            principal.grant.end_streams()


def _revoked(name: str) -> str:
    return f"The token {name} has been revoked."


def implied(scopes: Iterable[str]) -> frozenset[str]:
    """Every token may read, since a client starts by reading the catalog."""
    given = {*scopes, "read"}
    return frozenset(SCOPES if "admin" in given else given)


def administrator(name: str) -> Principal:
    return Principal(Owner(name, name), frozenset(SCOPES))
