"""Build a folder that tests and times opyard on a GPU machine with no package index.

    python tests/gpu_kit/build.py build/gpu-kit --python 3.12 --cuda cuda13

The folder has run.py, the tests and benchmarks, opyard's wheel, and the packages that they need
beyond CuPy's and pytest's own. Those are one xz archive, since as wheels they are twice the size.
"""

import argparse
import hashlib
import lzma
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_BYTES = 50 * 10**6

_COPIED = ("tests", "benchmarks", "examples", "pyproject.toml")
_FOR_TESTS = ("array-api-strict", "hypothesis", "psutil", "pytest-xdist")
_ON_THE_MACHINE = ("numpy*", "pytest", "pytest-[0-9]*", "_pytest")
_UNUSED = ("**/tests", "**/__pycache__", "**/*.pyx", "**/*.pxd", "**/*.pyi", "**/*.map", "bin")
_GLIBC_MINORS = range(17, 29)
_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "dict_size": 2**25, "pb": 0}]


def requirements(cuda: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in (cuda, "onnx", "cluster"))
    wanted = [*project["dependencies"], *(each for extra in extras for each in extra), *_FOR_TESTS]
    return [each for each in wanted if not each.startswith("cupy")]


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments)], check=True)


def pack(archive: Path, python: str, wanted: list[str]) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    target = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    target += [f"--python-version={python}", "--only-binary=:all:"]
    with tempfile.TemporaryDirectory() as folder:
        site, draft = Path(folder, "site"), Path(folder, archive.name)
        pip("install", "--no-compile", "--no-warn-conflicts", "--target", site, *target, *wanted)
        for pattern in (*_ON_THE_MACHINE, *_UNUSED):
            for path in list(site.glob(pattern)):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        with lzma.open(draft, "w", filters=_FILTERS) as xz, tarfile.open(None, "w", xz) as tar:
            tar.add(site, ".")
        shutil.move(draft, archive)


def build(kit: Path, python: str, cuda: str) -> None:
    """The archive takes minutes to make, so it is kept while the same packages are asked for."""
    wanted = requirements(cuda)
    digest = hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]
    archive = kit / f"packages-python{python}-{digest}.tar.xz"
    kit.mkdir(parents=True, exist_ok=True)
    for old in [*kit.glob("*.whl"), *kit.glob("packages-*.tar.xz")]:
        if old != archive:
            old.unlink()
    if not archive.exists():
        pack(archive, python, wanted)
    pip("wheel", "--no-deps", "--wheel-dir", kit, ROOT)
    for name in _COPIED:
        if (ROOT / name).is_dir():
            shutil.rmtree(kit / name, ignore_errors=True)
            shutil.copytree(ROOT / name, kit / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, kit)
    shutil.copy(Path(__file__).with_name("run.py"), kit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--cuda", default="cuda13", choices=("cuda12", "cuda13"), help="its CuPy's")
    args = parser.parse_args()
    build(args.folder, args.python, args.cuda)
    size = sum(path.stat().st_size for path in args.folder.rglob("*") if path.is_file())
    print(f"{args.folder} has {size / 1e6:.1f} MB. On the GPU's machine: python3 run.py")
    if size > MOST_BYTES:
        sys.exit(f"That is over the kit's limit of {MOST_BYTES / 1e6:g} MB.")


if __name__ == "__main__":
    main()
