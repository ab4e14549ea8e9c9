"""Translate a PTX module to C: its declarations, functions and scopes."""

import json
import re
from collections import ChainMap
from dataclasses import dataclass, field

from .instructions import Instruction, Untranslatable, Variable, identifier, literal

SHARED_START = 1024  # As in native/executor.c.
MAX_STATIC_SHARED = 48 * 1024
MAX_PARAMETER_BYTES = 4096

IGNORED = re.compile(
    r"//.*|/\*(?s:.*?)\*/|^\s*\.(?:version|target|address_size|file|loc)\b.*"
    r"|\.pragma[^;]*;|\.section\b(?s:.*)",
    re.MULTILINE,
)
FUNCTION = re.compile(
    r"\s*(?:\.(?:visible|weak|extern)\s+)*\.(?P<kind>entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*"
    r"(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<end>[{;])"
)
STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)")
DECLARATION = re.compile(
    r"(?P<attributes>(?:\.\w+\s*|\d+\s+)+)(?P<name>[\w$%]+)\s*(?P<shape>(?:\[\d*\])*)"
    r"\s*(?:=(?P<values>.*))?",
    re.DOTALL,
)


@dataclass
class Declaration:
    """A variable or parameter in memory."""

    name: str
    space: str
    bits: int
    size: int
    alignment: int
    values: list[str]

    @classmethod
    def parse(cls, text: str) -> "Declaration":
        match = DECLARATION.fullmatch(text.strip())
        space = match and re.search(r"\.(param|local|shared|global|const)\b", match["attributes"])
        if not space:
            raise Untranslatable(f"unknown declaration: {text.strip()}")
        # What follows .ptr describes the memory pointed to.
        attributes = match["attributes"].split(".ptr")[0]
        bits = int(re.search(r"\.[busf](\d+)", attributes)[1])
        size = bits // 8
        for length in re.findall(r"\[(\d*)\]", match["shape"]):
            size *= int(length or 0)
        aligned = re.search(r"\.align\s+(\d+)", attributes)
        values = re.findall(r"[^\s,{}]+", match["values"] or "")
        alignment = int(aligned[1]) if aligned else bits // 8
        return cls(match["name"], space[1], bits, size, alignment, values)

    def as_array(self) -> str:
        array = f"u{self.bits} {identifier(self.name)}[{self.size * 8 // self.bits}]"
        values = ", ".join(hex(literal(value) % 2**self.bits) for value in self.values)
        initial = f" = {{{values}}}" if values else ""
        return f"{array} __attribute__((aligned({self.alignment}))){initial};"


@dataclass
class Translator:
    """The C written so far, and the names that are in scope."""

    lines: list[str] = field(default_factory=list)
    names: ChainMap = field(default_factory=ChainMap)
    kernels: dict[str, dict] = field(default_factory=dict)
    shared_bytes: int = 0

    def module(self, text: str) -> None:
        position = 0
        while position < len(text):
            if header := FUNCTION.match(text, position):
                position = self.function(header, text)
            else:
                end = text.index(";", position)
                self.declare(Declaration.parse(text[position:end]))
                position = end + 1

    def declare(self, variable: Declaration) -> None:
        name = identifier(variable.name)
        if variable.space == "shared" and not variable.size:
            self.names[variable.name] = Variable("sim.dynamic_shared_start")
        elif variable.space == "shared":
            start = round_up(self.shared_bytes, variable.alignment)
            self.names[variable.name] = Variable(str(SHARED_START + start))
            self.shared_bytes = start + variable.size
        elif variable.space in ("global", "const"):
            self.lines.append(variable.as_array())
            self.lines.append(f"const u64 size_of_{name} = {variable.size};")
            self.names[variable.name] = Variable(f"(MODULE_WINDOW + (u64){name})")
        else:
            self.lines.append(variable.as_array())
            self.names[variable.name] = Variable.on_stack(name)

    def function(self, header: re.Match, text: str) -> int:
        """Translate the function that starts with `header`, and return where it ends."""
        listed = f"{header['result'] or ''},{header['parameters'] or ''}".split(",")
        parameters = [Declaration.parse(item) for item in listed if item.strip()]
        name, is_kernel = header["name"], header["kind"] == "entry"
        if is_kernel:
            signature = f"void {identifier(name)}(void)"
        else:
            pointers = ", ".join(f"void *{identifier(p.name)}" for p in parameters)
            signature = f"void {identifier(name)}({pointers})"
        if header["end"] == ";":
            self.lines.append(f"{signature};")
            return header.end()

        self.names = self.names.new_child()
        layout, size = [], 0
        for parameter in parameters:
            offset = round_up(size, parameter.alignment)
            pointer = f"(sim.parameters + {offset})" if is_kernel else identifier(parameter.name)
            self.names[parameter.name] = Variable.on_stack(pointer)
            layout.append((offset, parameter.size))
            size = offset + parameter.size
        module_shared = self.shared_bytes
        self.lines.append(f"{signature} {{ u32 carry;")
        end = self.scope(text, header.end())
        self.lines.append("}")
        self.names = self.names.parents
        if is_kernel:
            self.describe_kernel(header, layout, size)
            self.shared_bytes = module_shared
        return end

    def describe_kernel(self, header: re.Match, layout: list[tuple[int, int]], size: int) -> None:
        name = header["name"]
        if size > MAX_PARAMETER_BYTES:
            raise Untranslatable(f"{name} has {size} bytes of parameters")
        if self.shared_bytes > MAX_STATIC_SHARED:
            raise Untranslatable(f"{name} has {self.shared_bytes} bytes of static shared memory")
        bounds = re.search(r"\.maxntid\s+(\d+)", header["directives"])
        self.kernels[name] = {
            "parameters": layout,
            "static_shared": round_up(self.shared_bytes, 16),
            "max_threads": int(bounds[1]) if bounds else 1024,
        }

    def scope(self, text: str, position: int) -> int:
        """Translate up to the brace that closes this scope, and return where it ends."""
        self.names = self.names.new_child()
        opening = len(self.lines)
        self.lines.append("{")
        label = ""
        while (match := STATEMENT.match(text, position))["brace"] != "}":
            position = match.end()
            if match["brace"]:
                position = self.scope(text, position)
            elif match["label"]:
                label = match["label"]
                # Inline PTX repeats its labels, each time in a scope of their own.
                self.lines[opening] += f" __label__ {identifier(label)};"
                self.lines.append(f"{identifier(label)}:;")
            elif match["text"]:
                self.statement(match["text"].strip(), label)
        self.lines.append("}")
        self.names = self.names.parents
        return match.end()

    def statement(self, text: str, label: str) -> None:
        if registers := re.fullmatch(r"\.reg\s*\.(?:pred|b?[busf]\d+(?:x2)?)\b\s*([^.]*)", text):
            names = []
            for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", registers[1]):
                names += [f"{name}{i}" for i in range(int(count))] if count else [name]
            self.names.update(dict.fromkeys(names))
            self.lines.append(f"Register {', '.join(map(identifier, names))};")
        elif text.startswith(".branchtargets"):
            self.names[label] = re.findall(r"[\w$]+", text)[1:]
        elif text.startswith("."):
            self.declare(Declaration.parse(text))
        else:
            self.lines.append(Instruction(text, self.names, site=len(self.lines)).to_c())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def to_c(ptx: str) -> str:
    """Translate a module. The C string `kernels` describes its entry points, as JSON."""
    translator = Translator()
    translator.module(IGNORED.sub("", ptx).strip())
    kernels = f"const char *kernels = {json.dumps(json.dumps(translator.kernels))};"
    return "\n".join(['#include "kernel.h"', *translator.lines, kernels, ""])
