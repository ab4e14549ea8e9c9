"""What a model declares of its inputs and outputs, and holding calls to that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opyard._core.dtypes import DType, as_dtype, name_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.schema import Operand
from opyard._core.spec import Spec
from opyard_service.registry.op import Call

_LIKELY_LENGTHS = (2, 1, 32)


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    def promote(self, call: Call) -> list[DType | None]:
        """Only what came with no dtype is cast, so a model never runs on values that were cut."""
        for operand, spec in zip(self.inputs, call.given, strict=True):
            if not spec.weak and name_of(spec.dtype) != operand.dtype:
                raise InvalidType(
                    f"{call.op.name} takes {operand}, not {spec}. Cast it with astype."
                )
        return [as_dtype(operand.dtype) for operand in self.inputs]

    def around(self, infer: Callable[..., list[Spec]]) -> Callable[..., list[Spec]]:
        """Lengths that share a name may differ, since exporters reuse names freely."""

        def checked(*inputs: Spec) -> list[Spec]:
            for operand, spec in zip(self.inputs, inputs, strict=True):
                if not _fits(operand.shape, spec):
                    raise InvalidValue(f"It takes {operand}, not {spec}.")
            outputs = infer(*inputs)
            for operand, spec in zip(self.outputs, outputs, strict=True):
                if operand.dtype not in (None, name_of(spec.dtype)):
                    raise InvalidType(f"It declares {operand}, and computes {spec}.")
            return outputs

        return checked

    def guesses(self, dtype: DType) -> Iterator[list[Spec]]:
        if self._is_guessable and [x.dtype for x in self.inputs[:1]] in ([], [name_of(dtype)]):
            yield from map(self._specs, _LIKELY_LENGTHS)

    def only_call(self) -> list[Spec] | None:
        """The inputs, if the model leaves nothing about them open."""
        lengths = (n for operand in self.inputs for n in operand.shape or ())
        is_fixed = self._is_guessable and all(isinstance(n, int) for n in lengths)
        return self._specs(0) if is_fixed else None

    @property
    def _is_guessable(self) -> bool:
        return all(each.shape is not None and not each.static for each in self.inputs)

    def _specs(self, free: int) -> list[Spec]:
        return [
            Spec([n if isinstance(n, int) else free for n in each.shape or ()], each.dtype)
            for each in self.inputs
        ]


def _fits(shape: Sequence[int | str | None] | None, spec: Spec) -> bool:
    if shape is None:
        return True
    pairs = zip(shape, spec.shape, strict=False)
    return len(shape) == spec.ndim and all(n == m for n, m in pairs if isinstance(n, int))
