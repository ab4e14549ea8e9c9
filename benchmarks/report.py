"""The results, as Markdown tables."""

import platform
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.method import Bench, Comparison, Timing


def tables(bench: Bench) -> str:
    parts = [_machine(bench), *filter(None, [bench.gpu]), *bench.tables]
    if bench.comparisons:
        header = ("workload", "peer", "opyard, ms", "peer, ms", "first call, ms", "ratio", "target")
        parts.append(table(header, map(_comparison_row, bench.comparisons)))
    if bench.figures:
        rows = (
            (
                figure.name,
                f"{digits(figure.value)} {figure.unit}",
                figure.target and _verdict(figure.target, figure.met),
            )
            for figure in bench.figures
        )
        parts.append(table(("figure", "measured", "target"), rows))
    for heading, items in (("Not run", bench.not_run), ("Failed", bench.failures)):
        if items:
            parts.append(f"{heading}:\n\n" + "\n".join(f"- {each}" for each in items))
    return "\n\n".join(parts) + "\n"


def _machine(bench: Bench) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    meter = bench.meter
    one, every = (statistics.median(rates) for rates in zip(*meter.readings, strict=True))
    packages = ", ".join(f"{name} {version}" for name, version in bench.versions.items())
    return (
        f"{next(models, platform.machine())}, {meter.threads} threads; FMA peak {one:.0f} GFLOP/s "
        f"on one and {every:.0f} on all.\nPython {platform.python_version()}, {meter.compiler}, "
        f"{packages}.\nBlocks repeated for a missing core: {bench.repeated_blocks}; kept although "
        f"one was missing: {bench.contended_blocks}."
    )


def _comparison_row(row: Comparison) -> tuple[str, ...]:
    ratio, target = f"{row.speedup:.2f}× its speed", ""
    if row.target and row.target.is_of_time:
        ratio = f"{1 / row.speedup:.2f}× its time"
        target = _verdict(f"≤ {1 / row.target.speedup:g}", row.met)
    elif row.target:
        target = _verdict(f"≥ {row.target.speedup:g}", row.met)
    times = (_spread(row.ours), _spread(row.theirs), digits(1e3 * row.ours.first))
    return (row.workload, row.peer, *times, ratio, target)


def _spread(timing: Timing) -> str:
    median, low, high, _ = (digits(1e3 * seconds) for seconds in timing)
    return median if timing.low == timing.high else f"{median} ({low} to {high})"


def digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
