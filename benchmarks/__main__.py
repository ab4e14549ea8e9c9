import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.method import Bench
from benchmarks.peak import PeakMeter
from opyard_service.devices.cpu.machine import usable_cores

SUITES = (
    "wire",
    "fused",
    "kernels",
    "encoder",
    "batching",
    "training",
    "estimators",
    "cluster",
    "footprint",
    "gpu",
)

parser = argparse.ArgumentParser("python -m benchmarks", description="Time opyard and its peers.")
parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for the table and plot")
args = parser.parse_args()

for name in [name for name in os.environ if name.startswith("OPYARD_")]:
    del os.environ[name]
os.environ["SCIPY_ARRAY_API"] = "1"  # for scikit-learn, before any suite imports SciPy

with tempfile.TemporaryDirectory() as folder:
    bench = Bench(Path(folder), PeakMeter(Path(folder), usable_cores()))
    bench.meter.measure()
    for suite in args.only:
        importlib.import_module(f"benchmarks.{suite}").run(bench)

args.out.mkdir(parents=True, exist_ok=True)
tables = report.tables(bench)
(args.out / "results.md").write_text(tables, encoding="utf-8")
if bench.comparisons:
    report.plot(bench.comparisons, args.out / "speed.png")
print(f"\n{tables}\nWritten to {args.out}.")
sys.exit(not all(each.met for each in (*bench.comparisons, *bench.figures)))
