"""From settings to who may call: the admin token, or else the hosts that need none."""

import functools
import secrets
import socket
from collections.abc import Mapping

from opyard._errors import InvalidValue
from opyard._wire.addresses import is_loopback
from opyard_service.api.access import Access
from opyard_service.cli.settings import Settings
from opyard_service.publishing.principals import Principal
from opyard_service.publishing.tokens import digest_of

TOKEN_FILE = "admin-token.sha256"


def build_access(settings: Settings, principals: Mapping[bytes, Principal]) -> Access:
    access = functools.partial(Access, principals=principals)
    if settings.token and settings.no_auth:
        raise InvalidValue("--no-auth and an admin token contradict each other. Remove one.")
    if settings.token:
        return access(digest_of(settings.token))
    names = {name.strip().lower() for name in settings.allowed_hosts}
    if is_loopback(settings.host):
        return access(hosts=frozenset(names))
    if settings.no_auth:
        names |= {settings.host.lower(), socket.gethostname().lower()}
        return access(hosts=frozenset(names), any_address=True)
    return access(_stored_token_digest(settings))


def _stored_token_digest(settings: Settings) -> bytes:
    """Only the hash is kept, so the token can be shown just once."""
    path = settings.data_dir / TOKEN_FILE
    if not path.exists():
        token = secrets.token_urlsafe()
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(f"{digest_of(token).hex()}\n")
        draft.replace(path)
        print(f"admin token (shown only now; delete {path} for a new one): {token}", flush=True)
    try:
        digest = bytes.fromhex(path.read_text())
    except ValueError:
        digest = b""
    if len(digest) != len(digest_of("")):
        raise InvalidValue(f"{path} is damaged. Delete it, and a new token will be made.")
    return digest
