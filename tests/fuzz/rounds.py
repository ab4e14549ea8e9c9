"""Runs a check on one seed after another: briefly from 0, or for FUZZ_SECONDS from anywhere."""

import contextlib
import itertools
import os
import random
import secrets
import signal
import time
import traceback

import pytest

SECONDS = float(os.environ.get("FUZZ_SECONDS") or 0)
FIRST_SEED = int(os.environ.get("FUZZ_SEED") or (secrets.randbelow(10**12) if SECONDS else 0))
HANG_SECONDS = 30
"""Of this process's own CPU time, which a busy machine does not use up."""
MOST_FAULTS = 20


def seeds(count):
    """`count` of them, or as many as there is time for."""
    end = time.monotonic() + SECONDS
    if SECONDS:
        return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(FIRST_SEED))
    return range(FIRST_SEED, FIRST_SEED + count)


@contextlib.contextmanager
def _watchdog():
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("It hangs."))
    try:
        yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def fuzz(check, count, hang_seconds=HANG_SECONDS):
    """`check(rng)` says whether its input was taken. A fuzzer that is always taken, or always
    refused, tries too little, and so fails. Each different fault is reported once."""
    faults, verdicts, slowest = {}, [], (0, 0)
    with _watchdog() as allow:
        for seed in seeds(count):
            allow(hang_seconds)
            start = time.monotonic()
            try:
                verdicts.append(bool(check(random.Random(seed))))
            except BaseException as error:
                error.add_note(f"FUZZ_SEED={seed} starts with this input.")
                if not isinstance(error, Exception):
                    raise
                place = traceback.extract_tb(error.__traceback__)[-1]
                faults.setdefault((place.filename, place.lineno, str(error)[:50]), error)
                if len(faults) == MOST_FAULTS:
                    break
            slowest = max(slowest, (time.monotonic() - start, seed))
    if faults:
        raise ExceptionGroup(f"Faults in {seed + 1 - FIRST_SEED} inputs", list(faults.values()))
    print(f"{len(verdicts)} inputs from seed {FIRST_SEED}, of which {sum(verdicts)} were taken.")
    print("The slowest took {:.1f} s, with seed {}.".format(*slowest))
    assert set(verdicts) == {False, True}
