"""A random function does under `jit` what it does on NumPy, or is refused at one of its lines."""

import copy
import importlib.util
import random
import re

import numpy as np
import pytest

import opyard
from frontend.random_functions import LENGTH, random_module

CALLS = 4
MOST_REFUSED = 0.05
FAILURES = (AssertionError, KeyError, ZeroDivisionError)
"""What the functions raise by themselves."""


class World:
    """One copy of a module, with all that its function can read and change."""

    def __init__(self, path, wrap=lambda function: function):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        main, self.peek, self.poke = self.module.make()
        self.main, self.arguments = wrap(main), []

    def prepare(self, seed):
        """New arguments, and a few changes to the rest."""
        rng, module = random.Random(seed), self.module
        numbers = np.random.default_rng(rng.getrandbits(32))

        def floats(*shape):
            return numbers.integers(-8, 24, shape) / 4

        x, m, k = floats(LENGTH), floats(LENGTH, LENGTH), numbers.integers(0, LENGTH, LENGTH)
        y = rng.choice([floats(LENGTH)] * 9 + [x, x[::-1], m[1]])
        self.arguments = [x, y, m, k, float(floats()), rng.choice([0, 2, 5, 5, 25])]
        changes = [
            lambda: setattr(module, "SCALE", float(floats())),
            lambda: setattr(module, "OFFSET", rng.randrange(4)),
            lambda: setattr(module, "ENABLED", not module.ENABLED),
            lambda: setattr(module, "TABLE", floats(LENGTH)),
            lambda: setattr(module, "model", module.Model()),
            lambda: setattr(module.model, "weights", floats(LENGTH)),
            lambda: setattr(module.model, "rate", floats()),
            lambda: module.config.update(steps=rng.randrange(5), gain=float(floats())),
            lambda: module.config["bias"].fill(floats()),
            lambda: module.TABLE.put(rng.randrange(LENGTH), floats()),
            lambda: self.peek()[1].put(0, floats()),
            lambda: self.poke(float(floats())),
        ]
        for change in rng.sample(changes, 2):
            change()

    def call(self):
        try:
            with np.errstate(divide="ignore"):
                return self.main(*self.arguments)
        except (*FAILURES, opyard.Error) as error:
            return error

    def state(self):
        module, (level, buffer) = self.module, self.peek()
        named = {name: getattr(module, name) for name in ("TABLE", "calls", "history")}
        found = {"arguments": self.arguments, "level": level, "buffer": buffer, **named}
        found |= module.config | vars(module.model)
        arrays = [x for x in (*found.values(), *self.arguments) if isinstance(x, np.ndarray)]
        sharing = [[np.shares_memory(a, b) for a in arrays] for b in arrays]
        return copy.deepcopy(found | {"sharing": np.array(sharing)})


def assert_same(found, wanted, where):
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_same(found[key], value, f"{where}[{key!r}]")
    elif isinstance(wanted, tuple | list):
        assert (type(found), len(found)) == (type(wanted), len(wanted)), where
        assert_same(dict(enumerate(found)), dict(enumerate(wanted)), where)
    elif type(wanted) in (int, float) and type(found) in (float, np.int64, np.float64):
        assert found == wanted, where  # the number that starts a loop may take the loop's type
    else:
        assert type(found) is type(wanted), where
        np.testing.assert_array_equal(found, wanted, where, strict=True)


def refusals_of(yard, folder, seed):
    """Of one function's calls."""
    (path := folder / f"random_{seed}.py").write_text(random_module(seed))
    ours, steps, refusals = World(path, yard.jit), [], []
    for call in range(CALLS):
        theirs = World(path)  # a call that fails has effects in NumPy, and none under jit
        for earlier, has_run in [*steps, (f"{seed}.{call}", False)]:
            theirs.prepare(earlier)
            if has_run:
                theirs.call()
        ours.prepare(f"{seed}.{call}")
        before, where = ours.state(), f"{path}, call {call}"
        found, wanted = ours.call(), theirs.call()
        steps.append((f"{seed}.{call}", not isinstance(found, Exception)))
        if not isinstance(found, Exception):
            assert_same(found, wanted, f"{where}: result")
            assert_same(ours.state(), theirs.state(), f"{where}: state")
            continue
        assert_same(ours.state(), before, f"{where}: state after {found!r}")
        if not (isinstance(wanted, Exception) and isinstance(found, type(wanted))):
            is_refusal = isinstance(found, opyard.InvalidCall) and not isinstance(found, FAILURES)
            if not (is_refusal and re.search(rf"{path.name}:\d+", str(found))):
                raise AssertionError(f"{where} should give {wanted!r}") from found
            refusals.append(str(found))
    return refusals


def check(yard, folder, seeds):
    refusals = [each for seed in seeds for each in refusals_of(yard, folder, seed)]
    assert len(refusals) < MOST_REFUSED * CALLS * len(seeds), "\n".join(refusals)


def test_a_few(unfused, tmp_path):
    check(unfused, tmp_path, range(4))


@pytest.mark.heavy
def test_many(unfused, tmp_path):
    check(unfused, tmp_path, range(4, 44))


@pytest.mark.heavy
def test_as_generated_code(yard, tmp_path):
    check(yard, tmp_path, range(44, 46))
