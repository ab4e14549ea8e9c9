"""The results, as Markdown tables and as a plot."""

import platform
import statistics
from collections.abc import Iterable, Sequence
from importlib.metadata import version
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
    if bench.not_run:
        parts.append("Not run:\n\n" + "\n".join(f"- {each}" for each in bench.not_run))
    return "\n\n".join(parts) + "\n"


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    rows = comparisons[::-1]
    figure = Figure(figsize=(9, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.workload}\nbeside {row.peer}" for row in rows]
    colours = ["tab:blue" if row.met else "tab:red" for row in rows]
    axes.barh(labels, [row.speedup - 1 for row in rows], left=1, color=colours, height=0.6)
    for label, row in zip(labels, rows, strict=True):
        axes.text(1.04 * max(row.speedup, 1), label, f"{row.speedup:.2f}×", va="center", size=8)
    axes.scatter([row.least_speedup for row in rows], labels, 200, "black", "|", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="opyard's speed, as a multiple of the peer's")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16, 32], ["¼", "½", "1", "2", "4", "8", "16", "32"])
    axes.minorticks_off()
    axes.tick_params(axis="y", labelsize=8)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def _machine(bench: Bench) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    meter = bench.meter
    one, every = (statistics.median(rates) for rates in zip(*meter.readings, strict=True))
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "onnxruntime"))
    return (
        f"{next(models, platform.machine())}, {meter.threads} threads; FMA peak {one:.0f} GFLOP/s "
        f"on one and {every:.0f} on all.\nPython {platform.python_version()}, {meter.compiler}, "
        f"{packages}.\nBlocks repeated for a missing core: {bench.repeated_blocks}; kept although "
        f"one was missing: {bench.contended_blocks}."
    )


def _comparison_row(row: Comparison) -> tuple[str, ...]:
    # Against a floor, the question is how much slower we are.
    if row.peer in ("a bare socket", "scikit-learn on NumPy"):
        ratio, target = f"{1 / row.speedup:.2f}× its time", f"≤ {1 / row.least_speedup:g}"
    else:
        ratio, target = f"{row.speedup:.2f}× its speed", f"≥ {row.least_speedup:.3g}"
    times = (_spread(row.ours), _spread(row.theirs), _digits(1e3 * row.ours.first))
    return (row.workload, row.peer, *times, ratio, _verdict(target, row.met))


def _spread(timing: Timing) -> str:
    median, low, high, _ = (_digits(1e3 * seconds) for seconds in timing)
    return f"{median} ({low} to {high})"


def _digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
