"""The registry's contents at one moment. A plan compiles against one, and it never changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opyard._core.errors import NotFound
from opyard._core.schema import unknown_op
from opyard_service.registry.declarations import (
    Adaptation,
    Expander,
    Function,
    Kernel,
    Stage,
)
from opyard_service.registry.op import Op, Pattern


class Finding(NamedTuple):
    can_run: bool
    consulted: frozenset[str]
    """The keys of the ops on which it rests. It holds until one of them, or a kernel, changes."""


@dataclass(frozen=True)
class Snapshot:
    generation: int = 0
    ops: Mapping[str, Op] = field(default_factory=dict)
    """By key. The current version of an op is also under its bare name."""
    kernels: Mapping[str, Sequence[Kernel]] = field(default_factory=dict)
    """By op, in the order of their declaration."""
    functions: Mapping[str, Sequence[Function]] = field(default_factory=dict)
    """By name, in the order in which they are tried."""
    expanders: Mapping[str, Expander] = field(default_factory=dict)
    adaptations: Mapping[tuple[str, str | None, bool | None], Adaptation] = field(
        default_factory=dict
    )
    """By their keys."""
    patterns: Mapping[str, Sequence[Pattern]] = field(default_factory=dict)
    """By each op with which they may end."""
    runnable: dict[tuple[str, str], bool] = field(default_factory=dict)
    """Remembers whether an op can run at all on a kind of device."""
    findings: dict[tuple[str, str, str], Finding] = field(default_factory=dict)
    """The same by op, device and dtype. These outlive the snapshot, but not their op."""

    @property
    def public_ops(self) -> dict[str, Op]:
        named = sorted((name, op) for name, op in self.ops.items() if name == op.name)
        return {name: op for name, op in named if not op.internal}

    def op(self, name: str) -> Op:
        """An op that callers may name."""
        op = self.ops.get(name)
        if op is None or op.internal:
            raise self._not_found(name)
        return op

    def _not_found(self, name: str) -> NotFound:
        bare = name.partition("@")[0]
        versions = [key for key, op in self.ops.items() if op.name == bare and key != bare]
        if bare != name and bare in self.ops:
            return NotFound(f"There is no {name[:300]}, only {', '.join(versions) or bare}.")
        return NotFound(unknown_op(name, self.public_ops))

    def overloads(self, name: str) -> Sequence[Function]:
        """All the overloads of a name, or the one with a signature such as `split(Tensor, Int)`."""
        if name in self.functions:
            return self.functions[name]
        bare = name.partition("(")[0]
        if bare not in self.functions:
            raise self._not_found(bare)
        for function in self.functions[bare]:
            if str(function).replace(" ", "") == name.replace(" ", ""):
                return [function]
        known = ", ".join(map(str, self.functions[bare]))
        raise NotFound(f"{bare} has no such signature. It has {known}.")

    def output_names(self, function: str, count: int) -> list[str]:
        """A function's outputs are named as those of the op with its name, if there is one."""
        op = self.ops.get(function.partition("(")[0])
        if op is not None:
            return op.schema.output_names(count)
        return ["out"] if count == 1 else [f"out_{index}" for index in range(count)]

    def adaptation(self, op: str, device: str, stage: Stage, *, dynamic: bool) -> Adaptation | None:
        """The most specific at this stage. Its device counts for more than its shapes."""
        for key in (
            (op, device, dynamic),
            (op, device, None),
            (op, None, dynamic),
            (op, None, None),
        ):
            if (found := self.adaptations.get(key)) and found.stage == stage:
                return found
        return None
