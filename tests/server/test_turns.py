"""Which call starts next on a device with several cores. The test's clock says what time it is."""

import types

import pytest

from opyard_service.devices.meters import PlanMeter
from opyard_service.devices.queue import turns as module
from opyard_service.devices.queue.call_context import CallContext, Turn

CORES, MOST = 2, 4


class Device(module.Turns):
    """Time passes only by `after`, which also does what the watching thread would."""

    def __init__(self):
        self.now, self.counts = 1.0, []
        super().__init__(CORES, MOST, self.counts.append)

    def _watch(self):
        pass

    def after(self, seconds):
        self.now += seconds
        with self._lock:
            self._call_next()

    def call(self, seconds, meter=None, **context):
        turn = Turn(CallContext(**context), meter or PlanMeter(estimate=lambda: seconds))
        if not self.try_start(turn):
            self.join_line(turn)
        return turn


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: device.now))
    return device


def test_a_call_overtakes_only_calls_that_have_proved_far_longer(device):
    first, second, long, medium, short = map(device.call, (9, 9, 9, 0.1, 0))
    assert device.running == [first, second]
    device.after(0.01)
    assert device.running[CORES:] == [short]
    device.end(short)
    device.after(0.5)
    assert (device.running[CORES:], list(device.line)) == ([medium], [long])
    device.end(first)
    device.end(medium)
    assert (device.running, device.counts[-1]) == ([second, long], 2)


def test_calls_that_only_seem_short_are_bounded(device):
    calls = [device.call(0) for _ in range(3 * MOST)]
    for _ in calls:
        device.after(1)
    assert device.running == calls[:MOST]


def test_a_call_does_not_overtake_one_of_its_own_plan(device):
    meter = PlanMeter()
    calls = [device.call(0, meter) for _ in range(MOST)]
    device.after(1)
    assert device.running == calls[:CORES]


def test_a_plan_is_long_only_once_it_has_been_so_twice():
    meter, expected = PlanMeter(estimate=lambda: 0.001), []
    for seconds in (2, 3, 0.5):
        meter.note_turn(seconds)
        expected.append(meter.expected_seconds)
    assert expected == [0.001, 2, 0.5]


def test_one_that_runs_alone_waits_for_all_and_lets_only_short_calls_by(device):
    first = device.call(9)
    alone, long = device.call(9, runs_alone=True), device.call(9)
    device.after(1)
    assert device.running == [first]
    device.end(first)
    device.after(1)
    short = device.call(0)
    assert (device.running, list(device.line)) == ([alone, short], [long])


@pytest.mark.parametrize("seconds", [0.001, 0.01, 0.3])
def test_tokens_that_both_have_a_backlog_get_equal_time(device, seconds):
    """One has ten times as many clients as the other."""
    lengths, used = {"many": 0.1, "few": seconds}, {"many": 0.0, "few": 0.0}
    meters = {owner: PlanMeter(estimate=lambda n=n: n) for owner, n in lengths.items()}

    def call(owner, client):
        device.call(0, meters[owner], owner=owner, client=client)

    for client in range(33):
        call("few" if client < 3 else "many", client)
    while sum(used.values()) < 6:
        turn = min(device.running, key=lambda x: x.since + lengths[x.context.owner])
        device.now = turn.since + lengths[owner := turn.context.owner]
        used[owner] += lengths[owner]
        device.end(turn)
        call(owner, turn.context.client)
    assert used["few"] == pytest.approx(used["many"], rel=0.25)
