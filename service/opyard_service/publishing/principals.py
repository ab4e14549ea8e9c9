"""Who a caller is, and what they may do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from opyard._errors import Unauthorized
from opyard_service.runtime.residents import Owner
from opyard_service.store.session import Token

SCOPES = ("read", "run", "write", "kernel", "admin")


@dataclass(eq=False)
class Principal:
    owner: Owner
    """Of its arrays. A token's name may be used again, so the id is the token's digest."""
    scopes: frozenset[str]
    namespaces: tuple[str, ...] | None = None
    """Where it may write. None is everywhere, built-in ops included."""
    is_revoked: bool = False
    streams: set[Callable[[], None]] = field(default_factory=set)
    """What ends each of its open streams."""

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
            wanted = " or ".join(each for each in SCOPES if each in scopes)
            raise Unauthorized(f"The token {self.name} lacks the scope {wanted}.", status=403)

    def require_live(self) -> None:
        if self.is_revoked:
            raise Unauthorized(f"The token {self.name} has been revoked.")

    def require_name(self, name: str) -> None:
        allowed = self.namespaces
        if allowed is not None and not any(name.startswith(f"{each}.") for each in allowed):
            raise Unauthorized(
                f"The token {self.name} may write only in {', '.join(allowed)}, "
                f"and not to {name[:300]!r}.",
                status=403,
            )

    def revoke(self) -> None:
        self.is_revoked = True
        for end in list(self.streams):
            end()


def implied(scopes: Iterable[str]) -> frozenset[str]:
    """Every token may read, since a client starts by reading the catalog."""
    given = {*scopes, "read"}
    return frozenset(SCOPES if "admin" in given else given)


def take_tokens(principals: dict[bytes, Principal], tokens: list[Token]) -> None:
    """Bring `principals`, by digest, in step with all the tokens of a store."""
    for token in tokens:
        namespaces = None if token.namespaces is None else tuple(token.namespaces.split())
        owner, scopes = Owner(token.digest, token.name), implied(token.scopes.split())
        principals.setdefault(bytes.fromhex(token.digest), Principal(owner, scopes, namespaces))
    live = {token.digest for token in tokens if not token.revoked}
    for principal in principals.values():
        if principal.owner.id not in live:
            principal.revoke()


def administrator(name: str) -> Principal:
    return Principal(Owner(name, name), frozenset(SCOPES))
