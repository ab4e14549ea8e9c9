"""The files that `opyard run` reads and writes. `-` is the standard input or output."""

import contextlib
import io
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from opyard._core.dtypes import NDArray, as_ndarray, kind_of, name_of
from opyard._core.errors import Error, InvalidValue, within
from opyard._core.spec import Spec

PIPE = "-"

_ENDINGS = ("", ".npy", ".npz", ".csv")


def read_arrays(path: str) -> dict[str, NDArray]:
    """Those of an .npz file by name, or that of a .npy file under ""."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == PIPE else open(path, "rb") as given:
        file = given if given.seekable() else io.BytesIO(given.read())
        try:
            return {name: as_ndarray(_read_npy(each)) for name, each in _members(file)}
        except Error as error:
            raise within(path, error) from None
        # NumPy reads a header with Python's own parser, so a damaged one raises nearly anything.
        except Exception as error:
            detail = f"{path} is not a whole .npy or .npz file of numbers: {error}"
            raise InvalidValue(detail) from None


def _members(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        yield "", file
        return
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                yield name.removesuffix(".npy"), member


def _read_npy(file: IO[bytes]) -> NDArray:
    return np.lib.format.read_array(file, allow_pickle=False)


def assign_outputs(paths: Sequence[Path], specs: Mapping[str, Spec]) -> dict[Path, list[str]]:
    """The outputs that each file will hold. Raises unless all of them can be written so."""
    if len(paths) == 1 and _ending(paths[0]) == ".npz":
        assigned = {paths[0]: list(specs)}
    elif len(paths) == len({path.resolve() for path in paths}) == len(specs):
        assigned = {path: [name] for path, name in zip(paths, specs, strict=True)}
    else:
        raise InvalidValue(
            f"This call has {len(specs)} outputs. Give each its own -o file, or all one .npz file."
        )
    for path, names in assigned.items():
        if _ending(path) not in _ENDINGS:
            raise InvalidValue(f"{path} cannot be written. End its name in .npy, .npz or .csv.")
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidValue(f"{path} cannot be written. Name a file in a folder that exists.")
        for name in names:
            _require_fit(path, specs[name])
    return assigned


def _require_fit(path: Path, spec: Spec) -> None:
    if _ending(path) != ".csv":
        if name_of(spec.dtype) == "bfloat16":
            raise InvalidValue(f"{path} cannot hold bfloat16. Ask for another dtype, or a .csv.")
    elif spec.ndim > 2 or kind_of(spec.dtype) == "c":
        raise InvalidValue(
            f"{path} holds real numbers on up to two axes, and not {spec}. Use .npy."
        )


def is_stdout(path: Path) -> bool:
    return path in (Path(PIPE), Path("/dev/stdout"))


def write_arrays(path: Path, arrays: Mapping[str, NDArray]) -> None:
    with contextlib.nullcontext(sys.stdout.buffer) if is_stdout(path) else path.open("wb") as file:
        if _ending(path) == ".npz":
            _write_npz(file, arrays)
        else:
            (array,) = arrays.values()
            (_write_csv if _ending(path) == ".csv" else _write_npy)(file, array)


def _write_npy(file: IO[bytes], array: NDArray) -> None:
    """`np.save` asks a real file for its position, which a pipe does not have."""
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.ravel().view(np.uint8).data)


def _write_npz(file: IO[bytes], arrays: Mapping[str, NDArray]) -> None:
    """`np.savez` would take an output named "file" for its own parameter."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, array)


def _write_csv(file: IO[bytes], array: NDArray) -> None:
    """Readers parse a float as a float64, so each is written as the float64 that it equals."""
    dtype = {"f": np.float64, "b": np.uint8}.get(kind_of(array.dtype), array.dtype)
    np.savetxt(file, np.atleast_1d(array).astype(dtype), fmt="%s", delimiter=",")


def _ending(path: Path) -> str:
    return path.suffix.lower()
