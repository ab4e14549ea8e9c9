"""The classes of kserve.proto's messages, made as it is read, so that no generated code is kept.

They have a pool of their own, since Triton's client gives its messages the same package.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

_PACKAGE = "inference"
_FIELD = re.compile(r"(repeated )?(\w+|map<string, (\w+)>) (\w+) = (\d+);")
_METHOD = re.compile(r"rpc (\w+)\((?:stream )?(\w+)\) returns \((?:stream )?(\w+)\);")


class Signature(NamedTuple):
    takes: Any
    gives: Any


def _described(text: str) -> FileDescriptorProto:
    file = FileDescriptorProto(name="kserve.proto", package=_PACKAGE, syntax="proto3")
    for kind, name, body in re.findall(r"^(message|enum) (\w+) \{$(.*?)^\}", text, re.M | re.S):
        if kind == "enum":
            enum = file.enum_type.add(name=name)
            for label, number in re.findall(r"(\w+) = (\d+);", body):
                enum.value.add(name=label, number=int(number))
        else:
            _describe_fields(file.message_type.add(name=name), body)
    return file


def _describe_fields(message: DescriptorProto, body: str) -> None:
    """A message with a `oneof` has no other fields."""
    for name in re.findall(r"oneof (\w+)", body):
        message.oneof_decl.add(name=name)
    for repeated, kind, mapped, name, number in _FIELD.findall(body):
        if mapped:
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            _describe_fields(entry, f"string key = 1; {mapped} value = 2;")
            kind = f"{message.name}.{entry.name}"
        field = message.field.add(name=name, number=int(number))
        field.label = field.LABEL_REPEATED if repeated or mapped else field.LABEL_OPTIONAL
        if kind.islower():
            field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = f".{_PACKAGE}.{kind}"
        if message.oneof_decl:
            field.oneof_index = 0


_TEXT = Path(__file__).with_name("kserve.proto").read_text()
_POOL = descriptor_pool.DescriptorPool()
_FILE = _POOL.AddSerializedFile(_described(_TEXT).SerializeToString())

MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(each)
    for name, each in _FILE.message_types_by_name.items()
}
SERVICE = f"/{_PACKAGE}.GRPCInferenceService/"
SIGNATURES = {
    name: Signature(MESSAGES[takes], MESSAGES[gives])
    for name, takes, gives in _METHOD.findall(_TEXT)
}
"""By the method's name."""
