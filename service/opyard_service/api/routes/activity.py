"""The route that says what runs now, for whom, and at what rates."""

import collections
from collections.abc import Hashable
from typing import Literal

from pydantic import BaseModel, Field

from opyard_service.api.requests import Message
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.runtime.activity import Tally
from opyard_service.runtime.residents import Owner

RATE_SECONDS = 5
MOST_ROWS = 50

routes = Routes()


class Party(BaseModel):
    caller: str | None = Field(description="A token's name. Only an admin is told another's.")
    op: str = Field(description="Or `graph`.")
    device: str | None = Field(description="Null for a call that has no plan.")


class Call(Party):
    state: Literal["planning", "waiting", "running"]
    seconds: float = Field(description="Since it came.")


class Rate(BaseModel):
    calls_per_second: float = Field(description="That ended, well or not.")
    failures_per_second: float
    mean_seconds: float | None = Field(description="From a call's arguments to its results.")


class PartyRate(Party, Rate):
    pass


class Activity(BaseModel):
    running: int
    waiting: int = Field(description="For a plan, or for a device.")
    calls: list[Call] = Field(description=f"The oldest {MOST_ROWS} of those.")
    rate_seconds: int = Field(description="The rates are over so many seconds.")
    total: Rate
    rates: list[PartyRate] = Field(description=f"The {MOST_ROWS} that took the most time.")
    history: list[int] = Field(description="The calls that ended in each second, oldest first.")


@routes.add("GET /v1/activity", Message, Activity)
def get_activity(context: Context, _: Message) -> Reply:
    """The calls that this server has now, and the recent rates by caller and op. A token that may
    read only some namespaces is told only of its own calls."""
    engine, own, overseen = context.engine, context.caller.owner, context.caller.oversees

    def is_shown(owner: Hashable) -> bool:
        return own.reads is None or owner == own

    def party(owner: Hashable, op: str, device: str) -> tuple[str | None, ...]:
        name = owner.name if isinstance(owner, Owner) and overseen in (None, owner) else None
        return name, op, device or None

    def named(party: tuple[str | None, ...]) -> Reply:
        return dict(zip(Party.model_fields, party, strict=True))

    devices = filter(None, [*engine.hardware, engine.hardware.cluster])
    queued = {each for device in devices for each in device.queue.admission.taken.copy()}
    calls = [
        {
            **named(party(call.owner, op, device)),
            "state": "waiting" if call in queued else "running" if device else "planning",
            "seconds": seconds,
        }
        for call, op, device, seconds in engine.activity.running()
        if is_shown(call.owner)
    ]
    running = sum(each["state"] == "running" for each in calls)

    history = [
        {key: tally for key, tally in second.items() if is_shown(key[0])}
        for second in engine.activity.history()
    ]
    total = Tally()
    tallies = collections.defaultdict[tuple[str | None, ...], Tally](Tally)
    for second in history[-RATE_SECONDS:]:
        for key, tally in second.items():
            tallies[party(*key)].add(tally)
            total.add(tally)
    busiest = sorted(tallies.items(), key=lambda each: -each[1].seconds)[:MOST_ROWS]
    return {
        "running": running,
        "waiting": len(calls) - running,
        "calls": calls[:MOST_ROWS],
        "rate_seconds": RATE_SECONDS,
        "total": _rate(total),
        "rates": [named(key) | _rate(tally) for key, tally in busiest],
        "history": [sum(each.calls for each in second.values()) for second in history],
    }


def _rate(tally: Tally) -> Reply:
    return {
        "calls_per_second": tally.calls / RATE_SECONDS,
        "failures_per_second": tally.failures / RATE_SECONDS,
        "mean_seconds": tally.seconds / tally.calls if tally.calls else None,
    }
