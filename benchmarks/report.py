"""The results, as Markdown tables and as a plot."""

import platform
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.method import Bench, Comparison, Timing


def tables(bench: Bench) -> str:
    parts = [_machine(bench), *filter(None, [bench.gpu])]
    if bench.comparisons:
        header = ("workload", "peer", "opyard, ms", "peer, ms", "first call, ms", "ratio", "target")
        parts.append(_table(header, map(_comparison_row, bench.comparisons)))
    if bench.figures:
        rows = (
            (
                figure.name,
                f"{_digits(figure.value)} {figure.unit}",
                "" if figure.most is None else _verdict(f"≤ {figure.most:g}", figure.met),
            )
            for figure in bench.figures
        )
        parts.append(_table(("figure", "measured", "target"), rows))
    for heading, items in (("Not run", bench.not_run), ("Failed", bench.failures)):
        if items:
            parts.append(f"{heading}:\n\n" + "\n".join(f"- {each}" for each in items))
    return "\n\n".join(parts) + "\n"


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(comparisons):
        colour = "tab:gray" if row.target is None else "tab:blue" if row.met else "tab:red"
        axes.barh(y, row.speedup - 1, left=1, color=colour, height=0.65)
        mark = row.target.speedup if row.target else 1
        axes.text(1.05 * max(row.speedup, mark, 1), y, f"{row.speedup:.2f}×", va="center", size=8)
    marks = [(row.target.speedup, y) for y, row in enumerate(comparisons) if row.target]
    axes.scatter([x for x, _ in marks], [y for _, y in marks], 130, "black", "|", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.set(xlabel="opyard's speed, as a multiple of the peer's", ylim=(len(comparisons), -1))
    labels = [f"{row.workload}, beside {row.peer}" for row in comparisons]
    axes.set_yticks(range(len(labels)), labels, size=8)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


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
    times = (_spread(row.ours), _spread(row.theirs), _digits(1e3 * row.ours.first))
    return (row.workload, row.peer, *times, ratio, target)


def _spread(timing: Timing) -> str:
    median, low, high, _ = (_digits(1e3 * seconds) for seconds in timing)
    return median if timing.low == timing.high else f"{median} ({low} to {high})"


def _digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
