"""Three rounds of load. The server is killed in the first, and one process serves the others.

What that process holds at rest after the third is compared with what it held after the second.
"""

import argparse
import collections
import contextlib
import itertools
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import opyard
from server.doors import open_door
from soak import disk, verdict
from soak.crowd import ROLES, Crowd
from soak.faults import Faults
from soak.grpc_roles import MOST_MESSAGE_BYTES
from soak.ledger import Ledger, Promise, Step
from soak.roles import Wrong, check
from support.servers import ServerProcess

LEASE_SECONDS = 10
REST_SECONDS = LEASE_SECONDS + 15
"""In which killed clients' leases run out, their buffers go, and gRPC's idle threads end."""
_CALM_SECONDS = 2
_CLIENT_KILL_SECONDS = 1


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of load, in all")
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    disk.enter_own_mounts()
    for name in [name for name in os.environ if name.startswith("OPYARD_")]:
        del os.environ[name]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(prefix="opyard-soak-") as work:
        problems = soak(Path(work), options.seconds, options.clients)
    print(*problems[:30], f"FAILED: {len(problems)} problems" if problems else "PASSED", sep="\n")
    sys.exit(bool(problems))


def soak(work, seconds, clients):
    ledger, rests = Ledger(work / "ledger"), []
    flags = ["--allow-native-kernels", "--device", "cpu", "--lease-seconds", LEASE_SECONDS]
    flags += ["--threads", 2, "--grpc-port", 0, "--max-kserve-bytes", MOST_MESSAGE_BYTES]
    with (
        disk.mounted(work / "disk") as folder,
        (work / "log").open("a") as log,
        ServerProcess(folder / "data", *flags, env={"OPYARD_DATABASE": ""}, stderr=log) as server,
    ):
        faults = Faults(server, folder, ledger)
        mild = [faults.kill_kernel, faults.fill_disk]
        harsh = [faults.kill_server, faults.stop_server, faults.kill_server_on_a_full_disk, *mild]
        for number, kinds in enumerate((harsh, mild, mild), 1):
            print(f"round {number} of 3", file=sys.stderr)
            last_start = time.monotonic()
            with Crowd(clients, server.url, ledger) as crowd:
                torment(crowd, faults, kinds, seconds / 3)
            if kinds is mild:
                rests.append(holdings_at_rest(server))
        promises = ledger.read(Promise)
        server.stop()
        lost = broken(promises, server.start())

    steps = ledger.read(Step)
    strange = verdict.unexplained(steps, faults.windows)
    report(faults.counts, steps, strange, promises, lost, rests)
    idle = verdict.idle_roles([role.__name__ for role in ROLES], steps, last_start)
    return [
        *(f"{step.role}: {step.outcome}: {step.detail}" for step in strange),
        *(f"lost: {each}" for each in lost),
        *(["nothing was registered"] if not promises else []),
        *(f"{role} got no right answer in the last round" for role in idle),
        *verdict.growth(*rests),
        *(f"logged: {line}" for line in verdict.faults_in_log((work / "log").read_text())),
    ]


def torment(crowd, faults, kinds, seconds):
    """One fault after another, and each kind at least once. Clients are killed throughout."""
    end = time.monotonic() + seconds

    def inflict():
        for count, fault in enumerate(itertools.cycle(kinds)):
            time.sleep(_CALM_SECONDS)
            if count >= len(kinds) and time.monotonic() > end:
                return
            fault()

    with ThreadPoolExecutor(1) as thread:
        inflicting = thread.submit(inflict)
        while not inflicting.done():
            time.sleep(_CLIENT_KILL_SECONDS)
            crowd.replace_one()
            faults.counts["a client killed"] += 1
        inflicting.result()


def holdings_at_rest(server):
    time.sleep(REST_SECONDS)
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    memory = sum(each.memory_info().rss for each in family)
    threads = sum(each.num_threads() for each in family)
    targets = [target for each in family for target in open_in(each)]
    kinds = collections.Counter(Path(target).name.partition(":[")[0] for target in targets)
    print(f"open at rest: {dict(sorted(kinds.items()))}", file=sys.stderr)
    with open_door("stream", server.url) as door:
        arrays = len(door("GET /v1/tensors")["tensors"])
    return verdict.Holdings(memory, threads, len(targets), len(family), arrays)


def open_in(process):
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it was closed just now
            yield os.readlink(descriptor)


def broken(promises, server):
    lost = []
    with opyard.connect(server.url) as yard:
        for promise in promises:
            try:
                check(yard, promise)
            except (opyard.Error, Wrong) as error:
                lost.append(f"{promise}: {error}")
    return lost


def report(counts, steps, strange, promises, lost, rests):
    outcomes = collections.Counter(step.outcome for step in steps)
    right, wrong = outcomes.pop("right", 0), outcomes.pop("wrong", 0)
    before, after = rests
    figures = {
        **counts,
        "steps with right results": f"{right:,}",
        "wrong results": wrong,
        "errors": ", ".join(f"{count:,} {name}" for name, count in outcomes.most_common()) or 0,
        "errors that no fault explains": len(strange) - wrong,
        "registrations kept": len(promises) - len(lost),
        "registrations lost": len(lost),
        "memory at rest": f"{before.memory / 2**20:.1f} MiB, then {after.memory / 2**20:.1f} MiB",
    }
    for name in verdict.Holdings._fields[1:]:
        figures[f"{name} at rest"] = f"{getattr(before, name)}, then {getattr(after, name)}"
    for name, value in figures.items():
        print(f"{name:32} {value}")


if __name__ == "__main__":
    main()
