"""The registry's contents at one moment. A plan compiles against one, and it never changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opyard._errors import NotFound
from opyard._schema import unknown_op
from opyard_service.registry.declarations import (
    Adaptation,
    Expander,
    Function,
    Kernel,
    Stage,
)
from opyard_service.registry.op import Op


@dataclass(frozen=True)
class Snapshot:
    generation: int = 0
    ops: Mapping[str, Op] = field(default_factory=dict)
    kernels: Mapping[str, Sequence[Kernel]] = field(default_factory=dict)
    """By op, in the order of their declaration."""
    functions: Mapping[str, Sequence[Function]] = field(default_factory=dict)
    """By name, in the order in which they are tried."""
    expanders: Mapping[str, Expander] = field(default_factory=dict)
    adaptations: Mapping[tuple[str, str | None], Adaptation] = field(default_factory=dict)
    """By op and device."""

    @property
    def public_ops(self) -> dict[str, Op]:
        return {name: op for name, op in sorted(self.ops.items()) if not op.internal}

    def op(self, name: str) -> Op:
        """An op that callers may name."""
        op = self.ops.get(name)
        if op is None or op.internal:
            raise NotFound(unknown_op(name, self.public_ops))
        return op

    def overloads(self, name: str) -> Sequence[Function]:
        """All the overloads of a name, or the one with a signature such as `split(Tensor, Int)`."""
        if name in self.functions:
            return self.functions[name]
        bare = name.partition("(")[0]
        if bare not in self.functions:
            raise NotFound(unknown_op(bare, self.public_ops))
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

    def adaptation(self, op: str, device: str, stage: Stage) -> Adaptation | None:
        """The device's own at this stage, or else the one for every device."""
        for key in ((op, device), (op, None)):
            if (found := self.adaptations.get(key)) and found.stage == stage:
                return found
        return None
