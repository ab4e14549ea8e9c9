"""Making and revoking tokens. Only a token's hash is stored, so it is shown once."""

import hashlib
import re
import reprlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.errors import AlreadyExists, InvalidValue, NotFound
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import ADMIN, ANONYMOUS, SCOPES, Principal
from opyard_service.store.session import Token, Writer

_NAME = re.compile(r"\w[\w.@+-]{0,63}", re.ASCII)
_NAMESPACE = re.compile(r"[A-Za-z][\w-]{0,63}(\.\w[\w-]{0,63}){0,2}", re.ASCII)


class Secrets(NamedTuple):
    token: str
    admin_token: str | None
    """A store's first token shuts out a maker who had none, so the maker gets this."""


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def create_token(
    catalog: Catalog,
    author: Principal,
    name: str,
    scopes: Sequence[str],
    namespaces: Sequence[str] | None,
    read_namespaces: Sequence[str] | None,
) -> Secrets:
    if not _NAME.fullmatch(name) or name in (ADMIN, ANONYMOUS):
        raise InvalidValue(
            f"{reprlib.repr(name)} cannot name a token. Use up to 64 letters, digits and _.@+-, "
            f"other than {ADMIN} and {ANONYMOUS}."
        )
    if not scopes or not set(scopes) <= set(SCOPES):
        raise InvalidValue(f"Scopes are some of {', '.join(SCOPES)}, not {reprlib.repr(scopes)}.")
    for given in (namespaces, read_namespaces):
        if given is not None and not (given and all(map(_NAMESPACE.fullmatch, given))):
            raise InvalidValue(f"Namespaces are names such as team, not {reprlib.repr(given)}.")
    if (namespaces or read_namespaces) and "admin" in scopes:
        raise InvalidValue("An admin can make any token, so it cannot be limited to namespaces.")
    with catalog.writing(author) as writer:
        earlier = writer.tokens()
        if any(each.name == name and not each.revoked for each in earlier):
            raise AlreadyExists(f"There is already a token {name}. Revoke it, or use another name.")
        needs_admin = author.name == ANONYMOUS and not earlier
        admin_token = replace_admin_token(writer) if needs_admin else None
        return Secrets(
            _add(writer, name, scopes, namespaces or read_namespaces, read_namespaces), admin_token
        )


def revoke_token(catalog: Catalog, author: Principal, name: str) -> None:
    with catalog.writing(author) as writer:
        if any(each.name == name for each in writer.tokens()):
            _revoke(writer, name)
        elif name == ADMIN:
            raise InvalidValue(
                "The admin token is not in the store. Change OPYARD_ADMIN_TOKEN, or delete "
                "admin-token.sha256 from the data folder, and restart the server."
            )
        else:
            raise NotFound(f"There is no token {name[:100]!r}.")


def replace_admin_token(writer: Writer) -> str:
    """Make the stored token `admin`, and revoke any earlier one."""
    _revoke(writer, ADMIN)
    return _add(writer, ADMIN, ["admin"], None, None)


def _add(
    writer: Writer,
    name: str,
    scopes: Sequence[str],
    writes: Sequence[str] | None,
    reads: Sequence[str] | None,
) -> str:
    # The prefix keeps it from starting with a dash, which a command line would take for an option.
    secret = f"opy_{secrets.token_urlsafe()}"
    words = " ".join(each for each in SCOPES if each in scopes)
    written, read = (" ".join(each) if each else None for each in (writes, reads))
    writer.add_token(Token(digest_of(secret).hex(), name, words, written, read_namespaces=read))
    return secret


def _revoke(writer: Writer, name: str) -> None:
    for token in writer.tokens():
        if token.name == name and not token.revoked:
            writer.revoke(token)
