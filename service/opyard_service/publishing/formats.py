"""Definitions as the store holds them: JSON text, in which an array is its digest."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from opyard._core.errors import InvalidValue
from opyard._core.graph import FORMAT_VERSION
from opyard._core.limits import WIDEST
from opyard._core.spec import Spec
from opyard._core.wire.graphs import decode_graph, encode_graph
from opyard._core.wire.literals import decode_literal, encode_complex
from opyard._core.wire.tensors import decode_spec, encode_spec
from opyard_service.native.code import Code
from opyard_service.registry.definitions import OpDefinition
from opyard_service.registry.interface import Interface

FORMAT = 2
"""The newest. It adds `counts_streams`, which a reader of format 1 would ignore, and so draw other
numbers. A definition is written in the lowest format that holds it."""


@dataclass(frozen=True)
class StoredCase:
    inputs: list[str | None]
    attrs: dict[str, Any]
    expected: list[str]


@dataclass(frozen=True)
class KernelDefinition:
    code: Code
    when: str
    priority: int
    cases: Sequence[StoredCase] = ()
    inherits: bool = False
    """Its author gave no cases, so these are another kernel's."""
    measured: bool = False
    """At its priority, it takes only the calls on which it is faster."""

    def as_given(self) -> "KernelDefinition":
        own = [] if self.inherits else list(self.cases)
        return dataclasses.replace(self, cases=own, inherits=False)


def encode_op(definition: OpDefinition) -> str:
    fields = {key: getattr(definition, key) for key in ("signature", "inputs", "attrs", "doc")}
    body = definition.body and encode_graph(definition.body)
    if definition.interface:
        fields["interface"] = dataclasses.asdict(definition.interface)
    if definition.no_grad:
        fields["no_grad"] = True
    if definition.counts_streams:
        fields |= {"format": 2, "counts_streams": True}
    return _text({**fields, "body": body}, definition.weights)


def decode_op(text: str) -> OpDefinition:
    fields = _fields(text)
    body = fields["body"]
    attrs = {name: decode_literal(each, limits=WIDEST) for name, each in fields["attrs"].items()}
    return OpDefinition(
        _checked(str | None, fields["signature"]),
        _checked(list[str] | None, fields["inputs"]),
        attrs,
        _checked(str, fields["doc"]),
        body and decode_graph(body, WIDEST),
        arrays_of(text),
        _checked(Interface | None, fields.get("interface")),
        _checked(bool, fields.get("no_grad", False)),
        _checked(bool, fields.get("counts_streams", False)),
    )


def encode_kernel(definition: KernelDefinition, arrays: Mapping[str, Spec]) -> str:
    fields = dataclasses.asdict(definition)
    if not definition.measured:  # the text is a kernel's identity, in a store and in an export
        del fields["measured"]
    return _text(fields, arrays)


def decode_kernel(text: str) -> KernelDefinition:
    definition: KernelDefinition = _checked(KernelDefinition, _fields(text))
    return definition


def encode_array(digest: str, spec: Spec) -> str:
    return _text({}, {digest: spec})


def arrays_of(text: str) -> dict[str, Spec]:
    """Of any kind of definition."""
    return {digest: decode_spec(spec) for digest, spec in _fields(text)["arrays"].items()}


def newer_format(text: str) -> str | None:
    """Its format, or its graph's, if only a later opyard reads that. Damage is not newness."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            return f"the format {fields['format']}"
        if fields["body"]["version"] > FORMAT_VERSION:
            return f"a graph of format version {fields['body']['version']}"
    return None


def _text(fields: dict[str, Any], arrays: Mapping[str, Spec]) -> str:
    specs = {digest: encode_spec(arrays[digest]) for digest in sorted(arrays)}
    return json.dumps({"format": 1, **fields, "arrays": specs}, default=encode_complex)


def _fields(text: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(text)
    if fields["format"] not in range(1, FORMAT + 1):
        raise InvalidValue(f"It has the format {fields['format']!r}, from a newer opyard.")
    return fields


def _checked(kind: Any, value: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise InvalidValue(f"It is damaged: {error.errors()[0]['msg']}.") from None


_adapter = functools.cache(TypeAdapter)
