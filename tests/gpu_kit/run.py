"""Test and time opyard on this machine's GPU, with no network.

It needs only the folder that it lies in, and a Python with CuPy, PyTorch and pytest. It installs
nothing. Each part's output goes to NAME.log, and the verdicts to report.md.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

KIT = Path(__file__).resolve().parent
PART_SECONDS = 470
MOST_WORKERS = 16  # each has a server, whose CUDA context takes half a gigabyte


class Part(NamedTuple):
    about: str
    arguments: str
    """Of pytest, or of `module`."""
    module: str = "pytest"
    needs: str = ""
    """A package or a program that the kit has no room for. Without it, the part is not run."""


PARTS = {
    "smoke": Part("one call of each kind of kernel", "-n0 tests/cuda/test_smoke.py"),
    "cuda": Part(
        "memory, graphs, tilings, published kernels and faults",
        "tests/cuda --ignore tests/cuda/test_simulator.py",
    ),
    "conformance": Part("every op on every dtype, beside its oracle", "tests/ops"),
    "onnx": Part("the ONNX node cases", "tests/onnx/test_node_cases.py"),
    "programs": Part(
        "random graphs, NumPy's functions and the Array API",
        "tests/compiler tests/array_api --ignore tests/array_api/test_estimators.py "
        + " ".join(
            f"tests/client/test_{name}.py"
            for name in ("functions", "indexing", "operators", "views")
        ),
    ),
    "models": Part(
        "CNNs, RNNs and gradients, beside ONNX Runtime",
        "tests/onnx tests/training --ignore tests/onnx/test_node_cases.py "
        "--ignore tests/onnx/test_minilm.py --ignore tests/training/test_digits.py",
        needs="onnxruntime",
    ),
    "benchmarks": Part("the GPU's table", "--only gpu --no-plot", module="benchmarks"),
    "sanitizer": Part(
        "the generated kernels under memcheck and racecheck",
        "tests/sanitizer/generated_cuda.py",
        needs="compute-sanitizer",
    ),
}


class Outcome(NamedTuple):
    part: str
    verdict: str
    seconds: float = 0
    summary: str = ""


def unpack(site: Path) -> None:
    (archive,), (wheel,) = KIT.glob("packages-*.tar.xz"), KIT.glob("opyard-*.whl")
    python = re.search(r"python([\d.]+)-", archive.name)[1]
    if python != (running := f"{sys.version_info.major}.{sys.version_info.minor}"):
        sys.exit(f"This kit is for Python {python}. Make one with KIT_PYTHON={running}.")
    if missing := [name for name in ("cupy", "pytest") if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} has no {' and no '.join(missing)}.")
    with tarfile.open(archive) as tar:
        tar.extractall(site, filter="data")
    with zipfile.ZipFile(wheel) as files:
        files.extractall(site)


def command_of(name: str, args: argparse.Namespace, work: Path) -> list[str]:
    part = PARTS[name]
    if part.module == "pytest":
        options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
        options += ["-p", "xdist", "-p", "gpu_kit.failures"]
        options += ["-n", str(args.workers), "-m", "not cpu", "--basetemp", str(work / name)]
    else:
        options = ["--out", str(args.out)]
    keyword = ["-k", args.k] if args.k else []
    return [sys.executable, "-m", part.module, *options, *keyword, *part.arguments.split()]


def run(name: str, args: argparse.Namespace, work: Path) -> Outcome:
    needs = PARTS[name].needs
    if needs and not (shutil.which(needs) or importlib.util.find_spec(needs)):
        return Outcome(name, "not run", summary=f"{needs} is not installed")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (work / "site", KIT / "tests"))),
        "PYTHONPYCACHEPREFIX": str(work / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HYPOTHESIS_STORAGE_DIRECTORY": str(work / "hypothesis"),
        "TEST_DEVICE": args.device,
        "TEST_DATA_DIR": str(work / "data"),
    }
    log, start = args.out / f"{name}.log", time.monotonic()
    with log.open("wb") as file:
        process = subprocess.Popen(
            command_of(name, args, work),
            cwd=KIT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            verdict = "failed" if process.wait(args.seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return Outcome(name, verdict, time.monotonic() - start, last_line[:200])


def report(outcomes: list[Outcome], args: argparse.Namespace) -> str:
    lines = [f"# opyard on {'the simulated GPU' if args.device == 'simulated' else 'a GPU'}\n"]
    lines += [f"Only what matches `{args.k}` ran.\n"] * bool(args.k)
    lines += ["| part | covers | verdict | seconds | last line |", "| --- " * 5 + "|"]
    for part, verdict, seconds, summary in outcomes:
        lines.append(f"| {part} | {PARTS[part].about} | {verdict} | {seconds:.0f} | {summary} |")
    if (figures := args.out / "results.md").exists():
        lines += ["", figures.read_text(encoding="utf-8")]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:12} {part.about}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option, workers = parser.add_argument, min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    option("parts", nargs="*", default=list(PARTS), help="by default, all of those below")
    option("--out", type=Path, default=Path("gpu-report"), help="for the report and the logs")
    option("--device", choices=("cuda", "simulated"), default="cuda")
    option("--workers", type=int, default=workers, help="the tests that run at once")
    option("--seconds", type=float, default=PART_SECONDS, help="after which a part is stopped")
    option("-k", default="", metavar="TEXT", help="only the tests or workloads that match")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}. They are {', '.join(PARTS)}.")
    args.out = args.out.resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.md").unlink(missing_ok=True)

    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="opyard-kit-") as work:
        unpack(Path(work, "site"))
        for name in sorted(set(args.parts), key=list(PARTS).index):
            if outcomes and outcomes[0].part == "smoke" and outcomes[0].verdict != "passed":
                outcomes.append(Outcome(name, "not run", summary="the smoke run did not pass"))
            else:
                outcomes.append(run(name, args, Path(work)))
            print("{}: {} after {:.0f} s. {}".format(*outcomes[-1]), flush=True)
            (args.out / "report.md").write_text(report(outcomes, args), encoding="utf-8")
    print(f"The report is {args.out / 'report.md'}.")
    sys.exit(any(each.verdict in ("failed", "timed out") for each in outcomes))


if __name__ == "__main__":
    main()
