"""An op's schema: the part of its declaration that clients mirror."""

import dataclasses
import difflib
import functools
import itertools
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from opyard._core.errors import InvalidType

Arity: TypeAlias = Literal["single", "optional", "variadic"]

EXPANSION = "expansion"
"""Pinned in place of a kernel's name, this expands every op that has an expander."""


@dataclass(frozen=True)
class Operand:
    """An input or an output. Of a header-only input, only the spec is read. A host-memory input
    stays on the CPU, whatever the device. A mutable one is a resident array that the call writes
    to. Gradients stop at a `no_grad` one. The fields after those describe a model's tensors."""

    name: str
    arity: Arity = "single"
    header_only: bool = False
    host_memory: bool = False
    mutable: bool = False
    no_grad: bool = False
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None
    """Each length is fixed, named or free."""
    alias: str | None = None
    """The model's own name for it, where that is not an identifier. A call may use either."""
    static: bool = False
    """Its values decide a shape or a branch, so `infer` and `explain` read them."""

    def __str__(self) -> str:
        if self.dtype is None:
            return self.label
        lengths = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.label} as {self.dtype}[{','.join(map(str, lengths))}]"

    @property
    def label(self) -> str:
        return self.alias or self.name


@dataclass(frozen=True)
class Attribute:
    """A typed parameter that is known when a call is planned."""

    name: str
    type: str
    required: bool = True
    default: Any = None


@dataclass(frozen=True)
class OpInfo:
    """A call gives the inputs and then the attributes, by position or by name."""

    name: str
    doc: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[Attribute, ...]
    flags: tuple[str, ...] = ()
    version: int | None = None
    """Only an op that a client registered has one."""

    @functools.cached_property
    def pinned_name(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name


class Schema(OpInfo):
    """With the methods that both ends use on a call, and that users don't see."""

    @functools.cached_property
    def info(self) -> OpInfo:
        return OpInfo(**{each.name: getattr(self, each.name) for each in dataclasses.fields(self)})

    def output_names(self, count: int) -> list[str]:
        if self.outputs[0].arity == "variadic":
            return [f"{self.outputs[0].name}_{index}" for index in range(count)]
        return [output.name for output in self.outputs[:count]]

    def output_labels(self, count: int) -> list[str]:
        """As replies name them."""
        if self.outputs[0].arity == "variadic":
            return self.output_names(count)
        return [output.label for output in self.outputs[:count]]

    @functools.cached_property
    def has_one_output(self) -> bool:
        return len(self.outputs) == 1 and self.outputs[0].arity == "single"

    def packed(self, outputs: Sequence[Any]) -> Any:
        """The outputs as a caller gets them: one alone, or a tuple."""
        return outputs[0] if self.has_one_output else tuple(outputs)

    def convert(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensor: Callable[[Any, Operand], Any],
        attribute: Callable[[Any], Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """Pass each tensor of a call through `tensor`, and all else through `attribute`. Aliases
        become names."""
        given: Iterable[tuple[Any, Operand | None]]
        given = itertools.zip_longest(args, self.inputs[: len(args)])
        if kwargs:
            named = self._named(kwargs)
            given = [*given, *named.values()]
        converted = []
        for value, operand in given:
            if operand is None or value is None:
                converted.append(attribute(value))
            elif operand.arity != "variadic":
                converted.append(tensor(value, operand))
            elif isinstance(value, list | tuple):
                converted.append(list(map(tensor, value, itertools.repeat(operand))))
            else:
                raise InvalidType(f"{self.name} takes its {operand.name} as one list of tensors.")
        if not kwargs:
            return converted, {}
        return converted[: len(args)], dict(zip(named, converted[len(args) :], strict=True))

    def _named(self, kwargs: Mapping[str, Any]) -> dict[str, tuple[Any, Operand | None]]:
        named = {}
        for key, value in kwargs.items():
            operand = self._inputs_by_name.get(key)
            if (name := operand.name if operand else key) in named:
                raise InvalidType(f"{name} is given twice.")
            named[name] = value, operand
        return named

    @functools.cached_property
    def _inputs_by_name(self) -> dict[str, Operand]:
        return {key: operand for operand in self.inputs for key in (operand.name, operand.label)}


def from_fields(record: type[Any], fields: Mapping[str, Any]) -> Any:
    """Build a dataclass from a reply, ignoring keys that a later server may have added."""
    known = (field.name for field in dataclasses.fields(record))
    return record(**{name: fields[name] for name in known if name in fields})


def decode_schema(entry: Mapping[str, Any]) -> Schema:
    return Schema(
        name=entry["name"],
        doc=entry["doc"],
        inputs=tuple(map(_decode_operand, entry["inputs"])),
        outputs=tuple(map(_decode_operand, entry["outputs"])),
        attributes=tuple(from_fields(Attribute, each) for each in entry["attributes"]),
        flags=tuple(entry["flags"]),
        version=entry.get("version"),
    )


def _decode_operand(entry: Mapping[str, Any]) -> Any:
    shape = entry.get("shape")
    return from_fields(Operand, {**entry, "shape": None if shape is None else tuple(shape)})


def short_forms(name: str) -> list[str]:
    """What KServe's callers may say for an op. `a.b.c` gives `b.c` and `c`, and `a.net-v1.5` only
    `net-v1.5`."""
    parts = name.split(".")
    starts = (at for at in range(1, len(parts)) if at == 1 or not parts[at].isdigit())
    return [".".join(parts[at:]) for at in starts]


def unknown_op(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name)[:100], known)
    hint = f"Did you mean {' or '.join(close)}?" if close else "`opyard ops` lists them all."
    return f"There is no op named {reprlib.repr(name)}. {hint}"
