"""Random eager programs give NumPy's values, whichever of their queued calls fail."""

import itertools
import random
import re

import numpy as np
import pytest

import opyard
from client.proxies import proxy_to
from support.servers import server_thread

SIDE, LINES = 4, 60
FILE = "<program>"
EXPRESSIONS = [
    "{m} + {m}",
    "{m} * {n} - {v}",
    "np.maximum({m}, {n}) % 7",
    "({m} @ {m}) % 5",
    "np.where({m} > {n}, {m}, {v})",
    "{m}[{rows}]",
    "np.concatenate([{m}[:2], {m}[2:]]) + {m}.sum(axis=0) % 3",
    "{m} - {m}[{i}, {i}]",
    "{m} + np.full(4, {n})",
    *("{m}", "{m}.reshape(2, 8).reshape(4, 4)", "{m}.copy()"),
]
WRITES = [
    "{x} += {m} % 3",
    "{x}[{i}] = {v} % 9",
    "{x}[:, {i}] -= {n}",
    "{x}[{i}, {i}] = {n}",
    "{x}[{i}:, :{i}] = {n}",
    "{x}[1:] = {m}[:-1]",
    "{x}.T[{i}, ::2] += {v}[1:3]",
    "{x}[{rows}, {i}] = {n}",
    "{x}[{m} > {n}] = {n}",
    "{x}[{i}] = np.arange(4) * {n}",
]


def program(rng):
    """Each line makes or drops one name, or writes once, and so has all of its effect or none."""
    names, lines = ["a", "b"], []

    def filled(match):
        name, index = rng.choice(names), rng.randrange(-SIDE, SIDE)
        return {
            "x": name,
            "m": name + rng.choice(["", "", ".T", "[::-1]", "[:, ::-1]"]),
            "v": name + rng.choice([f"[{index}]", f"[:, {index}]"]),
            "i": str(index),
            "n": str(rng.choice([rng.randrange(-9, 200), rng.randrange(-20, 20) / 4])),
            "rows": str([rng.randrange(-SIDE, 0) + at % 2 * SIDE for at in range(SIDE)]),
        }[match[1]]

    for number in range(LINES):
        if len(names) > 5:
            lines.append(f"del {names.pop(rng.randrange(len(names)))}")
        elif rng.random() < 0.5:
            lines.append(re.sub(r"{(\w+)}", filled, rng.choice(WRITES)))
        else:
            lines.append(f"v{number} = " + re.sub(r"{(\w+)}", filled, rng.choice(EXPRESSIONS)))
            names.append(f"v{number}")
    return [compile("\n" * at + line, FILE, "exec") for at, line in enumerate(lines)]


def assert_alike(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name].numpy(), array, name, strict=True)


class Saboteur:
    """From some call on, the engine lacks memory. Now and then, a batch's reply is lost."""

    def __init__(self, run):
        self._run, self.calls_left, self.rng = run, np.inf, random.Random(0)
        self._has_lost = False

    def run(self, *args, **kwargs):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise opyard.LimitExceeded("There is no memory.")
        return self._run(*args, **kwargs)

    def edit_reply(self, data):
        if b"done" in data:
            # The client tries twice, and would then report that the server is out of reach.
            self._has_lost = not self._has_lost and self.rng.random() < 0.2
            if self._has_lost:
                raise ConnectionResetError
        return data


@pytest.fixture(scope="module")
def sabotaged(data_dir):
    with server_thread(data_dir, compiler="false") as (url, engine):
        saboteur = Saboteur(engine.run)
        engine.run = saboteur.run
        with proxy_to(int(url.rpartition(":")[2])) as proxy, opyard.connect(proxy.url) as yard:
            proxy.edit_reply = saboteur.edit_reply
            yield yard, saboteur


def failing_line(lines, start, names, history, late_lines):
    """Run to the end. After a failure, the names are again as they were before its line."""
    at = start
    try:
        for at in range(start, len(lines)):
            history[at] = dict(names)
            exec(lines[at], {"np": np}, names)
        at = None
        next(iter(names.values())).wait()
    except opyard.LimitExceeded as error:
        late = re.match(rf"{FILE}:(\d+): ", str(error))
        at = int(late[1]) - 1 if late else at
        late_lines.append(late)
        names.clear()
        names.update(history[at])
    return at


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.heavy) for n in range(1, 20))]
)
def test_a_program_stops_at_the_line_that_failed_and_can_go_on_from_there(sabotaged, seed):
    (yard, saboteur), rng = sabotaged, random.Random(seed)
    lines, start, history, late_lines = program(rng), 0, {}, []
    theirs = {name: np.arange(16.0).reshape(SIDE, SIDE) * by for name, by in (("a", 1), ("b", -2))}
    ours = {name: yard.put(array) for name, array in theirs.items()}
    while start is not None:
        saboteur.calls_left = rng.randrange(60)
        failed = failing_line(lines, start, ours, history, late_lines)
        saboteur.calls_left = np.inf
        for line in itertools.islice(lines, start, failed):
            exec(line, {"np": np}, theirs)
        assert_alike(ours, theirs)
        start = failed
    assert any(late_lines), "no queued call failed"
