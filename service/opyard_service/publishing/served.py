"""How this server shows its ops to KServe's callers. None of it is stored."""

import math
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from opyard._core.dtypes import REALS, NDArray
from opyard._core.errors import InvalidValue
from opyard_service.registry.op import Op

DATATYPES = {name: name.replace("bfloat", "bf").replace("float", "fp").upper() for name in REALS}
"""The protocol's, by dtype. It has none for complex numbers."""
REPOSITORY = "repository"
"""The namespace in which the models of `--model-repository` are published."""
UNLIMITED_BATCH = 1024
"""The `max_batch_size` that is reported of a model which takes any number of rows."""


class Port(NamedTuple):
    """An input or an output, as callers see it. Its shapes leave out the batch's axis."""

    dtype: str | None
    dims: tuple[int, ...]
    """-1 is any length."""
    reshape: tuple[int, ...] | None = None
    """The shape that the model itself has, if that differs."""
    format: str = "FORMAT_NONE"
    label_filename: str = ""
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Layout:
    """The tensors of a model from the repository, by their names."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    max_batch_size: int
    """If it is not 0, each tensor has the batch's axis first."""
    is_limited: bool
    """The config gave `max_batch_size`, so a larger batch is refused."""

    def shape_of(self, port: Port) -> list[int]:
        return [-1, *port.dims] if self.max_batch_size else [*port.dims]

    def rows_of(self, arrays: Sequence[NDArray]) -> int:
        """The size of a call's batch."""
        if not self.max_batch_size:
            return 1
        sizes = sorted({len(each) for each in arrays if each.ndim})
        if len(sizes) > 1:
            raise InvalidValue(f"The inputs have batches of different sizes: {sizes}.")
        if self.is_limited and sizes and sizes[0] > self.max_batch_size:
            raise InvalidValue(
                f"The batch has {sizes[0]} rows, and max_batch_size is {self.max_batch_size}."
            )
        return sizes[0] if sizes else 1

    def require_dims(self, inputs: Mapping[str, NDArray]) -> None:
        """A config may fix a length that the model leaves open. The model checks the rank."""
        for name, array in inputs.items():
            shape = self.shape_of(port := self.inputs[name])
            if port.reshape is None and array.ndim == len(shape) and not _fits(array.shape, shape):
                raise InvalidValue(
                    f"The input {name!r} has the shape {list(array.shape)}, and needs {shape}."
                )

    def for_model(self, inputs: Mapping[str, NDArray]) -> dict[str, NDArray] | None:
        """None, if one that is to be reshaped lacks the config's shape. It may have the model's."""
        found = dict(inputs)
        for name, array in inputs.items():
            if (port := self.inputs[name]).reshape is not None:
                if (reshaped := self._reshaped(array, port.dims, port.reshape)) is None:
                    return None
                found[name] = reshaped
        return found

    def for_caller(self, name: str, output: NDArray) -> NDArray:
        if (port := self.outputs.get(name)) is None or port.reshape is None:
            return output
        if (reshaped := self._reshaped(output, port.reshape, port.dims)) is None:
            raise InvalidValue(
                f"The output {name!r} has the shape {output.shape}, unlike its config."
            )
        return reshaped

    def _reshaped(self, array: NDArray, old: Sequence[int], new: Sequence[int]) -> NDArray | None:
        """The lengths that are -1 keep their order. None, if `array` does not have shape `old`."""
        first = int(self.max_batch_size > 0)
        if array.ndim != first + len(old) or not _fits(array.shape[first:], old):
            return None
        free = (n for n, wanted in zip(array.shape[first:], old, strict=True) if wanted < 0)
        return array.reshape((*array.shape[:first], *(next(free) if n < 0 else n for n in new)))


def _fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    return all(wanted in (-1, length) for length, wanted in zip(shape, dims, strict=True))


def can_reshape(old: Sequence[int], new: Sequence[int]) -> bool:
    return old.count(-1) == new.count(-1) and math.prod(old) == math.prod(new)


class Version(NamedTuple):
    key: str
    """Of the op. Its number is another, if the store had used the folder's for something else."""
    layout: Layout


class Entry(NamedTuple):
    """A model of the repository."""

    versions: Mapping[str, Version] = {}
    """Oldest first."""
    failure: str | None = None
    """Why it has no versions. With none, it is still being loaded."""


@dataclass(slots=True)
class Statistics:
    """Of the calls that one version of an op has had over KServe."""

    successes: int = 0
    rows: int = 0
    runs: float = 0.0
    """Calls that merged each count their share of one."""
    seconds: float = 0.0
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    failures: int = 0
    failed_seconds: float = 0.0
    last_call: float = 0.0
    """By `time.time`."""

    def count_success(
        self, rows: int, started: float, computed: float, queue_seconds: float, batch_size: int
    ) -> None:
        """The times are by `time.monotonic`."""
        self.successes += 1
        self.rows += rows
        self.runs += 1 / batch_size
        self.queue_seconds += queue_seconds
        self.compute_seconds += computed - started - queue_seconds
        seconds, self.last_call = time.monotonic() - started, time.time()
        self.seconds += seconds

    def count_failure(self, started: float) -> None:
        seconds, self.last_call = time.monotonic() - started, time.time()
        self.failures += 1
        self.failed_seconds += seconds


@dataclass
class Served:
    grpc_port: int | None = None
    folder: Path | None = None
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """By the model's name in `folder`. It is replaced, and never changed."""
    unloaded: set[str] = field(default_factory=set)
    """The names of ops."""
    statistics: weakref.WeakKeyDictionary[Op, Statistics] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    takes_batches: weakref.WeakKeyDictionary[Op, bool] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """As far as it has been asked."""
    turn: threading.Lock = field(default_factory=threading.Lock)
    """Held by a load or an unload."""

    def statistics_of(self, op: Op) -> Statistics:
        return self.statistics.setdefault(op, Statistics())
