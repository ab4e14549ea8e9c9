"""Who may wait, and whose turn is next. Tokens are equals, and so are the clients of one token."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator

from opyard._core.errors import LimitExceeded
from opyard_service.devices.queue.call_context import CallContext, Turn


class Admission:
    """A bounded number of waiting calls. One client may take every place that nobody else wants,
    but a newcomer to a full house pushes out the newest call of whoever has far more."""

    def __init__(self, capacity: int, waiting_for: str, flag: str) -> None:
        self.capacity, self._waiting_for, self._flag = capacity, waiting_for, flag
        self.taken: list[CallContext] = []
        self._lock = threading.Lock()

    def enter(self, context: "CallContext", spare: int = 0) -> None:
        """`spare` is how many places are about to be given up."""
        with self._lock:
            if len(self.taken) >= self.capacity + spare:
                detail = (
                    f"{self.capacity} calls already wait for {self._waiting_for}. "
                    f"Try again, or raise the server's {self._flag}."
                )
                if (yielding := self._yielding_to(context)) is None:
                    raise LimitExceeded(detail, status=429)
                self.taken.remove(yielding)
                yielding.pushed_out = f"The call gave its place to another client's. {detail}"
            self.taken.append(context)

    def leave(self, context: "CallContext") -> None:
        with self._lock:
            if context.pushed_out is None:
                self.taken.remove(context)
            context.pushed_out = None

    @contextlib.contextmanager
    def of(self, context: "CallContext", spare: int = 0) -> Iterator[None]:
        """A call that has its place already keeps that one."""
        with self._lock:
            has_entered = context.pushed_out is not None or context in self.taken
        if has_entered:
            yield
            return
        self.enter(context, spare)
        try:
            yield
        finally:
            self.leave(context)

    def _yielding_to(self, newcomer: "CallContext") -> "CallContext | None":
        owner = _greediest((each.owner for each in self.taken), newcomer.owner)
        theirs = [each for each in self.taken if each.owner == owner]
        clients = [each.client for each in theirs]
        if owner != newcomer.owner:
            client = collections.Counter(reversed(clients)).most_common(1)[0][0]
        elif (client := _greediest(clients, newcomer.client)) == newcomer.client:
            return None
        return next(each for each in reversed(theirs) if each.client == client)


def _greediest(holders: Iterable[Hashable], newcomer: Hashable) -> Hashable:
    """Whoever has the most, if that is still no less than `newcomer` has after giving it one."""
    counts = collections.Counter(holders)
    most = max(counts, key=counts.__getitem__, default=newcomer)
    return most if counts[most] > counts[newcomer] + 1 else newcomer


class _Balances(dict[Hashable, float]):
    """How many seconds of the device each party has had beyond its share."""

    def charge(self, party: Hashable, seconds: float, waiting: Collection[Hashable]) -> None:
        """Those who wait were owed equal shares of a turn. Nobody saves up while away, and a debt
        shrinks meanwhile."""
        self[party] = self.get(party, 0.0) + seconds
        share = seconds / len({party, *waiting})
        # Those who leave take no credit with them, so the others' debts would only ever grow.
        least = min((self.get(each, 0.0) for each in waiting), default=0.0)
        for each in {*self, *waiting}:
            self[each] = self.get(each, 0.0) - max(share, least)
            if self[each] <= 0 and each not in waiting:
                del self[each]


class Shares:
    """Fair queueing by device time. It remembers only what was used while others waited."""

    def __init__(self) -> None:
        self._owners = _Balances()
        self._clients: dict[Hashable, _Balances] = {}

    def charge(self, last: CallContext, seconds: float, line: Iterable[Turn]) -> None:
        by_owner = _by_owner(line)
        self._owners.charge(last.owner, seconds, by_owner)
        rivals = {each.context.client for each in by_owner.get(last.owner, ())}
        self._clients.setdefault(last.owner, _Balances()).charge(last.client, seconds, rivals)
        self._clients = {o: self._clients.get(o, _Balances()) for o in self._owners}

    def choose(self, line: Iterable[Turn]) -> Turn:
        """The one that will leave its token, and then its client, the least ahead. On a tie, the
        first in line goes."""

        def first(owner: Hashable, theirs: list[Turn]) -> Turn:
            clients = self._clients.get(owner, _Balances())
            return min(theirs, key=lambda x: clients.get(x.context.client, 0.0) + x.meter.last_turn)

        firsts = itertools.starmap(first, _by_owner(line).items())
        return min(firsts, key=lambda x: self._owners.get(x.context.owner, 0.0) + x.meter.last_turn)


def _by_owner(line: Iterable[Turn]) -> dict[Hashable, list[Turn]]:
    by_owner: dict[Hashable, list[Turn]] = {}
    for turn in line:
        by_owner.setdefault(turn.context.owner, []).append(turn)
    return by_owner
