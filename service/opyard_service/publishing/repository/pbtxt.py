"""Protobuf's text format, read with no schema, so that every field's name can be reported."""

import codecs
import re
from typing import NoReturn, TypeAlias

from opyard._core.errors import InvalidValue

Fields: TypeAlias = dict[str, list["str | Fields"]]
"""Each field's values, in order. A number, a boolean or an enum is its text."""

_MOST_DEPTH = 32
_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#.*) | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    | (?P<word>[\w.+-]+) | (?P<mark>.)""",
    re.VERBOSE,
)
_CLOSERS = {"{": "}", "<": ">"}
_END = ""


def parse_pbtxt(text: str) -> Fields:
    return _Parser(text).fields(_END, 0)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = (each for each in _TOKEN.finditer(text) if each.lastgroup != "blank")
        self._next = next(self._tokens, None)

    def fields(self, closer: str, depth: int) -> Fields:
        if depth > _MOST_DEPTH:
            self._expect(f"at most {_MOST_DEPTH} levels")
        fields: Fields = {}
        while not self._skip(closer):
            name = self._take("word") or self._expect("a field's name")
            self._skip(":")
            fields.setdefault(name, []).extend(self._values(depth))
            _ = self._skip(",") or self._skip(";")
        return fields

    def _values(self, depth: int) -> list[str | Fields]:
        if not self._skip("["):
            return [self._value(depth)]
        values: list[str | Fields] = []
        while not self._skip("]"):
            if values and not self._skip(","):
                self._expect("a comma or ]")
            values.append(self._value(depth))
        return values

    def _value(self, depth: int) -> str | Fields:
        for opener, closer in _CLOSERS.items():
            if self._skip(opener):
                return self.fields(closer, depth + 1)
        if parts := [quoted[1:-1] for quoted in iter(lambda: self._take("string"), None)]:
            try:
                return codecs.escape_decode("".join(parts).encode())[0].decode()
            except ValueError:
                self._expect("a string before it with sound escapes")
        return self._take("word") or self._expect("a value")

    def _take(self, kind: str) -> str | None:
        if self._next is None or self._next.lastgroup != kind:
            return None
        token, self._next = self._next, next(self._tokens, None)
        return token[0]

    def _skip(self, mark: str) -> bool:
        if self._next is None:
            return mark == _END
        return self._next[0] == mark and bool(self._take("mark"))

    def _expect(self, what: str) -> NoReturn:
        at = self._next.start() if self._next else len(self._text)
        line = self._text.count("\n", 0, at) + 1
        found = repr(self._next[0][:40]) if self._next else "the end"
        raise InvalidValue(f"Line {line} has {found}, and needs {what}.")
