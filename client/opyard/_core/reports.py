"""What the server says about arrays, kernels and plans, as objects that print well."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opyard._core.dtypes import DType
from opyard._core.schema import from_fields


@dataclass(frozen=True)
class ArrayInfo:
    """Of an array that is stored under a name."""

    name: str
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class KernelInfo:
    name: str
    device: str
    when: str
    priority: int
    available: bool
    reason: str | None = None
    """Why it is not available."""
    version: int | None = None
    measured: bool = False
    """It takes only the calls on which it is faster."""
    notes: Sequence[str] = ()
    """The calls that it has lost by a wrong result."""


@dataclass(frozen=True)
class Timed:
    """One call, with a kernel and without it."""

    call: str
    alone: bool
    """If not, it was between two cheap ops, which the baseline may fuse."""
    seconds: float
    baseline: str | None
    baseline_seconds: float | None
    takes: bool
    """Whether the kernel gets such calls."""

    @property
    def speedup(self) -> float | None:
        return self.baseline_seconds and self.baseline_seconds / max(self.seconds, 1e-9)


@dataclass(frozen=True)
class Report:
    """Of a kernel that passed verification."""

    op: str
    kernel: str
    version: int | None
    """None after a dry run."""
    trials: int
    max_error: float
    """Beside the reference, and relative to the size of the values."""
    timed_on: str
    seconds: float
    baseline: str | None
    """What ran that call until now, if anything could."""
    baseline_seconds: float | None
    speedup: float | None
    shadowed_by: Sequence[str]
    """Whatever would be chosen in its place. `notes` says when."""
    notes: Sequence[str]
    timings: Sequence[Timed] = ()
    """The first is the one that the fields above give."""

    def __str__(self) -> str:
        done = "was not published" if self.version is None else f"is version {self.version}"
        lines = [
            f"The kernel {self.kernel} of {self.op} passed {self.trials:,} trials, and {done}.",
            f"largest error: {self.max_error:.2g}",
        ]
        rows = [("call", "ms", "ms before", "speedup", "takes it"), *map(_row, self.timings)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows if self.timings]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def _row(timed: Timed) -> tuple[str, ...]:
    before = timed.baseline_seconds
    return (
        timed.call + " among other ops" * (not timed.alone),
        f"{timed.seconds * 1e3:.3f}",
        "" if before is None else f"{before * 1e3:.3f}",
        "" if before is None else f"{timed.speedup:.2f}",
        "yes" if timed.takes else "no",
    )


def decode_report(reply: Mapping[str, Any]) -> Report:
    timings = [from_fields(Timed, each) for each in reply.get("timings", ())]
    report: Report = from_fields(Report, {**reply, "timings": timings})
    return report


@dataclass(frozen=True)
class Candidate:
    """A kernel that was considered for a step, and why it won or lost."""

    kernel: str
    chosen: bool
    reason: str


@dataclass(frozen=True)
class Step:
    """One kernel launch. `ops` lists what a fused step computes."""

    op: str
    kernel: str
    device: str
    ops: Sequence[str] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    candidates: Sequence[Candidate] = field(default=(), repr=False)
    source: str | None = field(default=None, repr=False)
    seconds: float | None = None
    kernel_version: int | None = None
    batch_size: int = 1
    """The calls that shared this launch, and its time."""
    workers: Sequence[int] = ()
    """On a cluster, those that run it. Its shapes and its time are those of the first."""
    bytes_moved: int = 0
    """From worker to worker, if its op is "boxing"."""
    depth: int = 0
    """How many loops and branches it is inside. The steps of each follow its own."""
    region: str | None = None
    """Its part of the innermost: "condition", "body", "if_true" or "if_false"."""

    def __str__(self) -> str:
        op = f"{self.op}[{', '.join(self.ops)}]" if len(self.ops) > 1 else self.op
        call = f"{op}({', '.join(self.inputs)}) -> {', '.join(self.outputs)}"
        took = "" if self.seconds is None else f" in {self.seconds * 1e3:.3f} ms"
        shared = f" for {self.batch_size} calls" if self.batch_size > 1 else ""
        where = f"workers {list(self.workers)}" if self.workers else self.device
        moved = f", moving {self.bytes_moved:,} bytes" if self.op == "boxing" else ""
        return f"{call}  on {where} by {self.kernel}{took}{shared}{moved}"


@dataclass(frozen=True)
class Batching:
    """Whether calls that wait for the device run as one."""

    max_size: int = 1
    node: str | None = None
    """The node that prevents it, if one does."""
    note: str = "This server merges no calls."


@dataclass(frozen=True)
class Plan:
    """What a call would run. Print it to see each step's candidates."""

    steps: Sequence[Step]
    notes: Sequence[str]
    peak_bytes: int
    runnable: bool = True
    """False for a GPU's plan on a server that has none."""
    batching: Batching = Batching()
    sbp: Mapping[str, str] = field(default_factory=dict)
    """On a cluster, of each value by its name."""
    tasks: int = 0
    """On a cluster, how many runs of steps the workers make between them."""
    guards: Sequence[str] = ()
    """What a call must meet to use this plan."""

    @property
    def bytes_moved(self) -> int:
        """From worker to worker."""
        return sum(step.bytes_moved for step in self.steps)

    def __str__(self) -> str:
        lines = []
        regions: list[str | None] = [None]  # that the last step was in, the outermost first
        for number, step in enumerate(self.steps, 1):
            indent = "    " * step.depth
            if regions[step.depth : step.depth + 1] != [step.region]:
                lines.append(f"{indent[2:]}{step.region}:")
            regions[step.depth :] = [step.region]
            lines.append(f"{indent}{number}. {step}")
            lines += [
                f"{indent}     {'won ' if each.chosen else 'lost'} {each.kernel}: {each.reason}"
                for each in step.candidates
            ]
        lines += [f"note: {note}" for note in (*self.notes, self.batching.note)]
        if self.guards:
            lines.append(f"guards: {'; '.join(self.guards)}")
        if self.sbp:
            lines.append("sbp: " + ", ".join(f"{name} {sbp}" for name, sbp in self.sbp.items()))
            lines.append(f"moved between workers: {self.bytes_moved:,} bytes")
        return "\n".join([*lines, f"peak memory: {self.peak_bytes:,} bytes"])


def decode_step(entry: Mapping[str, Any]) -> Step:
    candidates = [from_fields(Candidate, each) for each in entry.get("candidates", ())]
    step: Step = from_fields(Step, {**entry, "candidates": candidates})
    return step


def decode_plan(reply: Mapping[str, Any]) -> Plan:
    steps: list[Step] = []
    for entry in reply["steps"]:
        at = entry.get("same_source_as")
        steps.append(decode_step(entry if at is None else {**entry, "source": steps[at].source}))
    batching = from_fields(Batching, reply.get("batching", {}))
    plan: Plan = from_fields(Plan, {**reply, "steps": steps, "batching": batching})
    return plan
