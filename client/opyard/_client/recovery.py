"""Handles that outlive a restart: those of stored arrays, and views of them."""

import weakref
from typing import Any, Protocol


class Recoverable(Protocol):
    id: str

    def recover(self) -> None:
        """Get the array again under a new id, if the server has lost it."""


class Recovery:
    """Only a request that has failed looks here, so a call that succeeds pays nothing."""

    def __init__(self) -> None:
        self.handles = weakref.WeakValueDictionary[str, Recoverable]()
        """By every id that each has had, since a request or a graph may hold an earlier one."""

    def renewed(self, route: str, body: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
        """The request once its lost handles are recovered, or None if it has none."""
        replaced = False

        def renew(part: Any) -> Any:
            nonlocal replaced
            if isinstance(part, dict):
                return {key: each if key == "free" else renew(each) for key, each in part.items()}
            if isinstance(part, list | tuple):
                return list(map(renew, part))
            if not isinstance(part, str) or (handle := self.handles.get(part)) is None:
                return part
            handle.recover()
            replaced |= handle.id != part
            return handle.id

        request = "/".join(renew(route.split("/"))), renew(body)
        return request if replaced else None
