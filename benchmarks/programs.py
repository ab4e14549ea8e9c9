"""Whole NumPy programs, unchanged under `jit`, beside NumPy and the forms rewritten for Numba.

Each side of each program runs in a process of its own, which a time limit can end, and whose idle
threads cannot slow the next. Each program has a new server, so its first call finds no kernel.
"""

import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opyard
from benchmarks import report
from benchmarks.method import Bench, Timing, seconds
from benchmarks.npbench import Program, programs_in

_FEWEST_CALLS, _MOST_CALLS = 3, 50
_ENOUGH_SECONDS, _TOO_MANY_SECONDS = 0.25, 1.0
_RIGHT_SHARE = 52 / 54
_NUMBA_FORMS = {"Numba": ["numba_n"], "Numba, parallel": ["numba_np", "numba_npr"]}


class Options(NamedTuple):
    checkout: Path
    size: str
    names: Collection[str]
    """With none, all run."""
    limit: float
    """The seconds that one side of one program may take."""


class Effects(NamedTuple):
    results: list[Any]
    written: dict[int, np.ndarray]
    """By position, the arguments that the call changed."""


class Failure(Exception):
    """One side of a program gives no figure."""


class Row(NamedTuple):
    name: str
    sides: dict[str, Timing | Failure]

    def speedup(self, peer: str) -> float | None:
        ours, theirs = self.sides.get("opyard"), self.sides.get(peer)
        are_timed = isinstance(ours, Timing) and isinstance(theirs, Timing)
        return theirs.median / ours.median if are_timed else None


def run(bench: Bench, options: Options) -> None:
    programs = programs_in(options.checkout)
    if unknown := set(options.names) - {each.name for each in programs}:
        raise ValueError(f"{options.checkout} has no program {', '.join(sorted(unknown))}.")
    peers = ["NumPy"]
    if bench.has("numba", "Programs beside Numba"):
        import numba  # noqa: F401  (once, and not in each process)

        peers += _NUMBA_FORMS
    rows = []
    for program in programs:
        if program.name in options.names or not options.names:
            rows.append(Row(program.name, _compared(bench, program, options, peers)))
            print(*_cells(rows[-1], peers), sep=" | ", file=sys.stderr)
    header = [f"program, size {options.size}", "opyard, ms", "first call, s"]
    header += [cell for peer in peers for cell in (f"{peer}, ms", "ratio")]
    bench.tables.append(report.table(header, (_cells(row, peers) for row in rows)))
    _summarise(bench, rows, peers)


def _compared(
    bench: Bench, program: Program, options: Options, peers: Sequence[str]
) -> dict[str, Timing | Failure]:
    arguments, apart = program.arguments(options.size), partial(_apart, options.limit)
    if isinstance(reference := apart(_in_numpy, program, arguments), Failure):
        return {"NumPy": reference}
    given = program, arguments, reference[1]
    with bench.server(f"program-{program.name}") as (url, _):
        sides = {"opyard": apart(_in_opyard, *given, url), "NumPy": reference[0]}
    for peer in peers[1:]:
        forms = filter(program.has, _NUMBA_FORMS[peer])
        if found := [each for form in forms if (each := apart(_in_numba, *given, form))]:
            sides[peer] = min(found, key=lambda each: getattr(each, "median", np.inf))
    return sides


def _in_numpy(program: Program, arguments: list[Any]) -> tuple[Timing, Effects]:
    function, given = program.function("numpy"), _fresh(arguments, range(len(arguments)), _copy)
    first, results = _first_call(function, given)
    pairs = enumerate(zip(arguments, given, strict=True))
    written = {at: new for at, (old, new) in pairs if not np.array_equal(old, new)}
    del given
    timing = _timed(function, partial(_fresh, arguments, written, _copy), first)
    return timing, Effects(results, written)


def _in_opyard(program: Program, arguments: list[Any], expected: Effects, url: str) -> Timing:
    with opyard.connect(url) as yard:
        function = yard.using(wait=True).jit(program.function("numpy"))
        given = _fresh(arguments, range(len(arguments)), yard.put)
        return _checked_and_timed(program, function, arguments, given, expected, yard.put)


def _in_numba(program: Program, arguments: list[Any], expected: Effects, form: str) -> Any:
    """None if that form is not compiled by Numba after all."""
    from numba.extending import is_jitted

    if not is_jitted(function := program.function(form)):
        return None
    function.enable_caching()
    given = _fresh(arguments, expected.written, _copy)
    return _checked_and_timed(
        program, function, arguments, given, expected, _copy, is_rewritten=True
    )


def _checked_and_timed(
    program: Program,
    function: Callable[..., Any],
    arguments: list[Any],
    given: list[Any],
    expected: Effects,
    place: Callable[[np.ndarray], Any],
    is_rewritten: bool = False,
) -> Timing:
    """`given` are the first call's arguments, and `place` makes a fresh one for a later call. A
    form that `is_rewritten` need not return what it has written in place."""
    first, results = _first_call(function, given)
    if is_rewritten and expected.written and not results:
        expected = expected._replace(results=[])
    if len(results) != len(expected.results):
        raise Failure(f"wrong: it gives {len(results)} results, not {len(expected.results)}")
    for at, pair in enumerate(zip(expected.results, results, strict=True)):
        if not program.agrees(*pair):
            raise Failure(f"wrong: result {at}")
    for at, name in enumerate(program.argument_names):
        found, wanted = np.asarray(given[at]), expected.written.get(at)
        if wanted is None:
            is_right = found is arguments[at] or np.array_equal(arguments[at], found)
        else:
            is_right = program.agrees(wanted, found) or _is_chaotic(program, arguments, at, wanted)
        if not is_right:
            raise Failure(f"wrong: the argument {name}")

    def fresh() -> list[Any]:
        return [place(arguments[at]) if at in expected.written else x for at, x in enumerate(given)]

    return _timed(function, fresh, first)


def _is_chaotic(program: Program, arguments: list[Any], at: int, written: np.ndarray) -> bool:
    """Whether NumPy disagrees with itself on that argument, once the floats' last bits change, as
    it does on the paths of many bodies. This excuses none of the suite's own outputs."""
    if program.argument_names[at] in program.output_names:
        return False

    def nudged(array: np.ndarray) -> np.ndarray:
        return np.nextafter(array, np.inf) if array.dtype.kind == "f" else _copy(array)

    program.function("numpy")(*(given := _fresh(arguments, range(len(arguments)), nudged)))
    return not program.agrees(written, given[at])


def _copy(array: np.ndarray) -> np.ndarray:
    return array.copy("K")


def _fresh(
    arguments: list[Any], positions: Collection[int], place: Callable[[np.ndarray], Any]
) -> list[Any]:
    pairs = enumerate(arguments)
    return [place(x) if at in positions and isinstance(x, np.ndarray) else x for at, x in pairs]


def _first_call(function: Callable[..., Any], given: list[Any]) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    result = function(*given)
    taken = time.perf_counter() - start
    results = () if result is None else result if isinstance(result, tuple | list) else [result]
    return taken, list(map(np.asarray, results))


def _timed(function: Callable[..., Any], fresh: Callable[[], list[Any]], first: float) -> Timing:
    times: list[float] = []
    start = time.perf_counter()
    while len(times) < _MOST_CALLS and sum(times) < _TOO_MANY_SECONDS:
        if len(times) >= _FEWEST_CALLS and time.perf_counter() - start > _ENOUGH_SECONDS:
            break
        times.append(seconds(partial(function, *fresh())))
    return Timing.of(times, first)


def _apart(limit: float, work: Callable[..., Any], *args: Any) -> Any:
    """What `work` gives in a copy of this process, or a `Failure`."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(writer, partial(work, *args)))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(limit) else Failure(f"over {limit:g} s")
    except EOFError:
        return Failure("its process ended")
    finally:
        process.kill()
        process.join()
        reader.close()


def _send(writer: Connection, work: Callable[[], Any]) -> None:
    warnings.simplefilter("ignore")
    try:
        writer.send(work())
    except Failure as failure:
        writer.send(failure)
    except Exception as error:
        writer.send(Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    def milliseconds(side: str) -> str:
        if isinstance(found := row.sides.get(side), Timing):
            return report.digits(1e3 * found.median)
        return "" if found is None else "failed"

    ours = row.sides.get("opyard")
    cells = [row.name, milliseconds("opyard")]
    cells.append(report.digits(ours.first) if isinstance(ours, Timing) else str(ours or ""))
    for peer in peers:
        speedup = row.speedup(peer)
        cells += [milliseconds(peer), f"{report.digits(speedup)}×" if speedup else ""]
    return [each.replace("|", r"\|") for each in cells]


def _summarise(bench: Bench, rows: Sequence[Row], peers: Sequence[str]) -> None:
    for name, sides in rows:
        failed = ((side, x) for side, x in sides.items() if isinstance(x, Failure))
        bench.not_run += (f"{name} in {side}: {failure}" for side, failure in failed)
    firsts = [x.first for row in rows if isinstance(x := row.sides.get("opyard"), Timing)]
    least = round(_RIGHT_SHARE * len(rows))
    bench.record("Programs that run, and are right", len(firsts), f"of {len(rows)}", least=least)
    for peer, least_mean in zip(peers, (4, 2, None), strict=False):
        if speedups := {row.name: x for row in rows if (x := row.speedup(peer))}:
            mean = statistics.geometric_mean(speedups.values())
            name = f"{len(speedups)} programs: mean speed beside {peer}"
            bench.record(name, mean, "×", least=least_mean)
            if peer == "NumPy":
                slowest = min(speedups, key=speedups.__getitem__)
                bench.record(f"The least of those, {slowest}", speedups[slowest], "×", least=0.8)
    if firsts:
        name = "A program's first call, with an empty cache: the median"
        bench.record(name, statistics.median(firsts), "s", most=2)
