"""Each comparison as a bar, beside its target."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.method import Comparison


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
