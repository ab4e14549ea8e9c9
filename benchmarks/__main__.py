import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import programs, report
from benchmarks.method import BLOCKS, Bench
from benchmarks.peak import PeakMeter
from opyard_service.devices.cpu.machine import usable_cores

SUITES = (
    "wire",
    "interfaces",
    "fused",
    "kernels",
    "everyday",
    "writes",
    "eager",
    "encoder",
    "first_calls",
    "lengths",
    "loops",
    "recurrent",
    "speech",
    "exported",
    "generation",
    "precision",
    "forests",
    "batching",
    "sharing",
    "training",
    "estimators",
    "cluster",
    "scaling",
    "footprint",
    "gpu",
)
LONG_SUITES = ("every_op",)
"""They run only when asked for, and have too many rows to plot."""
_PEERS = ("torch", "nvidia-pytriton", "numba", "openvino")

parser = argparse.ArgumentParser("python -m benchmarks", description="Time opyard and its peers.")
option = parser.add_argument
option("--only", nargs="+", choices=SUITES + LONG_SUITES, default=SUITES, help="the suites to run")
option("-k", default="", metavar="TEXT", help="compare only the workloads whose names hold this")
option("--without", nargs="+", choices=_PEERS, default=(), help="peers")
option("--blocks", type=int, default=BLOCKS, help="for each side; fewer are quicker and rougher")
option("--exporter", choices=("dynamo", "torchscript"), default="dynamo", help="of PyTorch's two")
option("--out", type=Path, default=Path("build/bench"), help="for the table and plot")
option("--no-plot", action="store_true", help="which needs matplotlib")
option = parser.add_argument_group("whole programs, which run in place of the suites").add_argument
option("--programs", type=Path, metavar="DIR", help="a checkout of NPBench, or one laid out alike")
option("--names", nargs="+", default=(), metavar="NAME", help="the programs to run")
option("--size", default="M", help="one of those that the programs list")
option("--limit", type=float, default=60, metavar="SECONDS", help="for each side of a program")
args = parser.parse_args()
if args.blocks < 1:
    parser.error("--blocks must be at least 1")

for name in [name for name in os.environ if name.startswith("OPYARD_")]:
    del os.environ[name]
os.environ["SCIPY_ARRAY_API"] = "1"  # for scikit-learn, before any suite imports SciPy
if args.programs:
    os.environ.setdefault("NUMBA_CACHE_DIR", str(args.out.resolve() / "numba"))


def run(suite: str, bench: Bench) -> None:
    if suite == "programs":
        programs.run(bench, programs.Options(args.programs, args.size, args.names, args.limit))
    else:
        importlib.import_module(f"benchmarks.{suite}").run(bench)


with tempfile.TemporaryDirectory() as folder:
    meter = PeakMeter(Path(folder), usable_cores())
    meter.measure()
    bench = Bench(Path(folder), meter, args.blocks, args.k, args.without, args.exporter)
    bench.uses("opyard", "numpy", "scipy")
    for suite in ["programs"] if args.programs else args.only:
        began = time.perf_counter()
        try:
            run(suite, bench)
        except Exception as error:
            traceback.print_exc()
            bench.failures.append(f"{suite}: {' '.join(repr(error).split())[:300]}")
        print(f"The suite {suite} took {time.perf_counter() - began:.0f} s.", file=sys.stderr)

args.out.mkdir(parents=True, exist_ok=True)
tables = report.tables(bench)
(args.out / "results.md").write_text(tables, encoding="utf-8")
plotted = [each for each in bench.comparisons if not each.workload.startswith("everyday: ")]
if plotted and not args.no_plot and not set(args.only) & set(LONG_SUITES):
    from benchmarks.plot import plot

    plot(plotted, args.out / "speed.png")
print(f"\n{tables}\nWritten to {args.out}.")
sys.exit(bool(bench.failures) or not all(each.met for each in (*bench.comparisons, *bench.figures)))
