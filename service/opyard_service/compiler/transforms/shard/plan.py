"""What compiling for a cluster gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opyard._core.sbp import Sharding
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Place, Plan
from opyard_service.compiler.transforms.shard.tasks import Boxing, Feed
from opyard_service.ir.program import Program


class Output(NamedTuple):
    """Of a task, by their positions."""

    task: int
    position: int


class Task(NamedTuple):
    worker: int
    program: Program
    inputs: Sequence[Feed | Output]
    after: Sequence[int]
    """Tasks that must have ended first, so that only a few micro-batches are in flight."""

    @property
    def has_effect(self) -> bool:
        """The call waits for it, even if no result needs it."""
        return any(node.has_effect for node in self.program.nodes)

    @property
    def input_bytes(self) -> int:
        return sum(value.spec.nbytes for value in self.program.inputs)


class Sharded(NamedTuple):
    """A result."""

    spec: Spec
    sharding: Sharding
    shards: Sequence[Output]
    is_gathered: bool
    """It ends in the server's memory."""


class Shown(NamedTuple):
    """Where one of the plan's steps runs."""

    task: int
    workers: Sequence[int]
    """The task's own, and then those that run the same ops."""
    outputs: Sequence[Place]
    """The task's, in its own plan."""


@dataclass(frozen=True, kw_only=True)
class ShardedPlan(Plan):
    """Each worker plans its tasks itself, with its own memory and kernels. So this plan has no
    buffers, and its `steps` are those of one task among each few that run the same ops."""

    tasks: Sequence[Task]
    results: Sequence[Sharded]
    shown: Sequence[Shown]
    """For each step."""
    boxings: Sequence[tuple[int, Boxing]]
    """Each with the number of steps that come before it."""
    shardings: Mapping[str, Sharding]
    """By the name of each value."""
    most_bytes: int

    @property
    def read_slots(self) -> set[int]:
        feeds = (each for task in self.tasks for each in task.inputs if isinstance(each, Feed))
        return {feed.argument for feed in feeds}

    @property
    def peak_bytes(self) -> int:
        """Of the largest task."""
        return self.most_bytes
