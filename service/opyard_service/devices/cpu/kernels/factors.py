"""The types in which the tile multiplies, and how each operand's elements become them."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from opyard._core.dtypes import HALVES, as_dtype, name_of, widened
from opyard_service.codegen import scalars
from opyard_service.devices.cpu.machine import Registers
from opyard_service.registry.op import Call


class Dot(Enum):
    """What one instruction adds to each lane of the sums. Its value has the types of its factors,
    of x and of the weights, where those are not the type of the sums."""

    FLOATS = ("", "")
    FLOATS_BY_HALVES = ("", "uint16")
    """The weights stay in 16 bits until they are in a register."""
    BFLOAT16_PAIRS = ("bfloat16", "bfloat16")
    INT16_PAIRS = ("int16", "int16")
    """Every x86 has it, and it cannot saturate as AVX2's product of bytes does."""
    MIXED_QUADS = ("uint8", "int8")
    SIGNED_QUADS = ("int8", "int8")


_OF_BYTES = {"mixed": Dot.MIXED_QUADS, "signed": Dot.SIGNED_QUADS, None: Dot.INT16_PAIRS}


class Factors(NamedTuple):
    """The dtypes of a product's tensors, and how it multiplies them."""

    x: str
    weight: str
    result: str
    dot: Dot = Dot.FLOATS
    checks_for_tiny: bool = False
    """Pairs of bfloat16 go a slower way where their instruction could lose a subnormal."""

    @classmethod
    def of(cls, call: Call, dot: Dot = Dot.FLOATS) -> "Factors":
        x, weight, result = (name_of(each.dtype) for each in (call[0], call[1], call.out))
        return cls(x, weight, result, dot)

    @classmethod
    def exact(cls, call: Call, registers: Registers) -> "Factors":
        """The fastest that round nothing. Only the matmul has a way for tiny factors."""
        factors = cls.of(call)
        if factors.are_integers:
            return factors._replace(dot=_OF_BYTES[registers.byte_dot])
        if factors.weight not in HALVES:
            return factors
        if call.op.name == "matmul" and factors.x == "bfloat16" and registers.has_bfloat16_dot:
            return factors._replace(dot=Dot.BFLOAT16_PAIRS, checks_for_tiny=True)
        return factors._replace(dot=Dot.FLOATS_BY_HALVES)

    @property
    def itemsize(self) -> int:
        """Of a sum, and of a word."""
        return widened(as_dtype(self.result)).itemsize

    @property
    def group(self) -> int:
        """The factors in a word."""
        return self.itemsize // as_dtype(self.dot.value[0]).itemsize if self.dot.value[0] else 1

    @property
    def weight_word_bytes(self) -> int:
        return 2 if self.dot is Dot.FLOATS_BY_HALVES else self.itemsize

    @property
    def are_integers(self) -> bool:
        return self.result == "int32"

    @property
    def reads_x_as_stored(self) -> bool:
        return self.x == self._types[0]

    @property
    def _types(self) -> tuple[str, str]:
        of_x, of_weight = self.dot.value
        real = name_of(widened(as_dtype(self.result)))
        return of_x or real, self.weight if self.dot is Dot.FLOATS_BY_HALVES else of_weight or real

    def definitions(self) -> Iterator[str]:
        """Those that `factors.h` asks for."""
        yield f"#define {self.dot.name}"
        yield f"#define GROUP {self.group}"
        yield f"#define ARE_INTEGERS {int(self.are_integers)}"
        yield f"#define CHECKS_FOR_TINY {int(self.checks_for_tiny)}"
        yield f"#define HAS_FLOAT16_WEIGHTS {int(self.weight == 'float16')}"
        yield f"typedef {scalars.stored_type(self.weight)} stored_weight;"
        for side, dtype, factor in zip(("x", "weight"), self[:2], self._types, strict=True):
            yield f"typedef {scalars.stored_type(factor)} {side}_factor __attribute__((may_alias));"
            yield f"#define {side.upper()}_FACTOR(x) {_converted(dtype, factor)}"


def _converted(dtype: str, factor: str) -> str:
    """A byte moves by 128 to fit the other kind of byte, and so does its zero point."""
    if dtype == factor:
        return "(x)"
    if {dtype, factor} == {"int8", "uint8"}:
        return f"({factor}_t)((x) ^ 0x80)"
    return scalars.stored(factor, scalars.loaded(dtype, "(x)"))
