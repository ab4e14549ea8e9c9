"""A NumPy gufunc signature, which gives an op its shapes and its axis rule."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opyard._core.dtypes import DType, result_type
from opyard._core.errors import InvalidValue, LimitExceeded
from opyard._core.spec import MAX_RANK, Shape, Spec, broadcast_shapes
from opyard_service.ir.rules import MIXED, AxisRule, broadcast_mappings
from opyard_service.registry.op import Call

Core: TypeAlias = tuple[str, ...]
"""The names of a tensor's last axes. A name that is a number is a fixed length."""

MAX_LENGTH = 1024

_DIMENSION = r"(?:[A-Za-z_]\w*|\d{1,9})"
_CORE = rf"\((?:{_DIMENSION}(?:,{_DIMENSION})*)?\)"
_SIGNATURE = re.compile(rf"{_CORE}(?:,{_CORE})*->{_CORE}(?:,{_CORE})*", re.ASCII)


@dataclass(frozen=True)
class Gufunc:
    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]

    @classmethod
    def parse(cls, text: str) -> "Gufunc":
        if len(text) > MAX_LENGTH:
            raise InvalidValue(f"A signature has at most {MAX_LENGTH} characters.")
        compact = re.sub(r"\s*([(),]|->)\s*", r"\1", text)
        if not _SIGNATURE.fullmatch(compact):
            raise InvalidValue(
                f"{reprlib.repr(text)} is not a signature like '(m,d),(n,d)->(m,n)'."
            )
        inputs, outputs = (
            tuple(tuple(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", side))
            for side in compact.split("->")
        )
        if max(map(len, inputs + outputs)) > MAX_RANK:
            raise LimitExceeded(f"A tensor has at most {MAX_RANK} axes.")
        known = {name for core in inputs for name in core}
        for name in (name for core in outputs for name in core):
            if name not in known and not name.isdigit():
                raise InvalidValue(f"The output dimension {name!r} is on no input.")
        return cls(inputs, outputs)

    def __call__(self, /, *inputs: Spec, **_: Any) -> list[Spec]:
        lengths, loop = self.lengths(inputs), self._loop_shape(inputs)
        shapes = [[lengths[n] if n in lengths else int(n) for n in core] for core in self.outputs]
        return [Spec((*loop, *shape), result_type(*(x.dtype for x in inputs))) for shape in shapes]

    def lengths(self, inputs: Sequence[Spec]) -> dict[str, int]:
        lengths: dict[str, int] = {}
        for spec, core in zip(inputs, self.inputs, strict=True):
            if spec.ndim < len(core):
                raise InvalidValue(f"{spec} has too few axes for ({','.join(core)}).")
            for name, length in zip(core, spec.shape[spec.ndim - len(core) :], strict=True):
                expected = lengths.setdefault(name, int(name) if name.isdigit() else length)
                if expected != length:
                    raise InvalidValue(
                        f"The dimension {name} is {expected}, but {length} in {spec}."
                    )
        return lengths

    def _loop_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        pairs = zip(inputs, self.inputs, strict=True)
        return [Spec(spec.shape[: spec.ndim - len(core)], spec.dtype) for spec, core in pairs]

    def _loop_shape(self, inputs: Sequence[Spec]) -> Shape:
        return broadcast_shapes(*(spec.shape for spec in self._loop_specs(inputs)))

    def axes(self, call: Call) -> AxisRule:
        shape = self._loop_shape(call.given)
        pairs = zip(self._loop_specs(call.given), self.inputs, strict=True)
        return AxisRule(tuple(broadcast_mappings(s, shape) + (MIXED,) * len(c) for s, c in pairs))

    def guesses(self, dtype: DType) -> Iterator[list[Spec]]:
        """Inputs with no loop dimensions, with some, and with some that broadcast."""
        names = dict.fromkeys(name for core in self.inputs for name in core)
        lengths = {n: int(n) if n.isdigit() else 6 + 2 * at for at, n in enumerate(names)}
        for first, others in (((), ()), ((3,), (3,)), ((3, 4), (3, 4)), ((3, 1), (4,)), ((3,), ())):
            loops = [first, *[others] * len(self.inputs)]
            cores = ([lengths[name] for name in core] for core in self.inputs)
            yield [Spec((*a, *b), dtype) for a, b in zip(loops, cores, strict=False)]
