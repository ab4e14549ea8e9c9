"""Which op a name without its namespace means, as KServe's callers may give it."""

from collections.abc import Iterable

from opyard._core.schema import short_forms


class ShortNames:
    """`ranker` belongs to the op that took it first, even once that op has been removed.

    So no push or removal gives a short name's callers another model's results. The store's
    history has the order, which makes it the same after a restart and on every replica.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._owners: dict[str, str] = {}
        self._names: dict[str, None] = {}
        self.add(names)

    def add(self, names: Iterable[str]) -> None:
        """In the order in which they were registered."""
        for name in names:
            self._names[name] = None
            self._owners[name] = name  # a full name is never short for another
            for short in short_forms(name):
                self._owners.setdefault(short, name)

    def owner(self, short: str) -> str | None:
        return self._owners.get(short)

    def order_beyond(self, names: list[str]) -> list[str]:
        """What to `add` before `names` for the same owners. Nothing, if they would do alone."""
        alone = ShortNames(names)._owners
        if all(self._owners.get(short) == owner for short, owner in alone.items()):
            return []
        return list(self._names)
