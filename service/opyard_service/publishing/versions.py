"""Choosing among the versions of one op, kernel or array."""

from collections.abc import Sequence

from opyard._core.errors import NotFound, Rejected
from opyard_service.store.session import Record


def chosen(records: Sequence[Record], spelled: str, what: str) -> Record:
    """The version that `name@3` pins, or the current one for a bare name."""
    name, is_pinned, number = spelled.partition("@")
    for record in records:
        if str(record.version) == number if is_pinned else record.is_current:
            return record
    known = ", ".join(str(record.version) for record in records)
    if known:
        raise NotFound(f"{name} has no version {number[:20]}, only {known}.")
    raise NotFound(f"No client has registered {what} {name[:300]!r}.")


def earlier(versions: list[Record], name: str, to: int | None, what: str) -> Record:
    """The version `to`, or else the one before the current."""
    current = chosen(versions, name, what)
    if to is not None:
        return chosen(versions, f"{name}@{to}", what)
    if older := [each for each in versions if each.version < current.version]:
        return max(older, key=lambda each: each.version)
    raise NotFound(f"{name} has no version before {current.version}.")


def removable(versions: list[Record], spelled: str, what: str) -> list[Record]:
    record = chosen(versions, spelled, what)
    if "@" not in spelled or len(versions) == 1:
        return versions
    if record.is_current:
        raise Rejected(f"{spelled} is the current version. Roll back first.", status=409)
    return [record]
