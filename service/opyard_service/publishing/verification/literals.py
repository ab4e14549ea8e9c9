"""The integers that a kernel's text names, at any of which its behaviour may change."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator

_PASSES = 16  # each works out one more operator, bracket or name of an expression
_LARGEST = 2**64

_COMMENT_OR_STRING = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|(?<!\w)'(?:\\.|[^'\\\n])*'?""", re.DOTALL
)
_NUMBER = re.compile(r"(?<!\w)\.?\d(?:[eEpP][+-]|[\w.'])*", re.ASCII)
_INTEGER = re.compile(r"(0x[\da-f]{1,16}|0b[01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})[ulz]{0,3}")
_NAME = re.compile(r"\b[A-Za-z_]\w*", re.ASCII)
_DEFINITION = re.compile(
    r"#\s*define\s+(\w+)[ \t]+(\d+)[ \t]*$|\b([A-Za-z_]\w*)\s*=\s*(\d+)\s*[;,}]", re.MULTILINE
)
_ASSIGNED = re.compile(r"\b(\w+)\s*(?:(?:[-+*/|&]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
_PARENTHESISED = re.compile(r"\(\s*(\d+)\s*\)")
_TESTED = re.compile(
    r"(?:[=!<>]=|(?<![<>])[<>](?![<>])|[%&]|\bcase)\s*(\d+)|\b(\d+)\s*(?:[=!]=|[<>](?![<>]))"
)
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "*": operator.mul,
    "/": lambda a, b: a // max(b, 1),
    "+": operator.add,
    "-": lambda a, b: abs(a - b),
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
}
_SPACED = re.compile(r" {0,4}([-+*/%<>]) {0,4}")
# Neither number may belong to an operator that comes first, as 2 does in `x*2+1`.
_OPERATION = re.compile(
    r"(?<![\w*/%])\d+[*/]\d+\b"
    r"|(?<![-+\w*/%])\d+[-+]\d+(?![\w*/%])"
    r"|(?<![-+\w*/%])\d+(?:<<|>>)\d+(?![-+\w*/%])"
)


def literals_in_source(text: str) -> list[int]:
    """Of C or CUDA, with the values of constant expressions such as `3 * BLOCK`.

    Those that something is compared with come first. This reads tokens and does not parse, so it
    may give a number that the text never computes, which costs only a trial.
    """
    text = text.encode("ascii", "ignore").decode()
    text = _NUMBER.sub(_as_decimal, _COMMENT_OR_STRING.sub(" ", text))
    text = re.sub(r"(?:[ \t\r]|\\\r?\n)+", " ", text)
    stages = list(_folded(text))
    tested = (a or b for stage in stages[::-1] for a, b in _TESTED.findall(stage))
    others = (each for stage in stages for each in re.findall(r"\b\d+\b", stage))
    return list(map(int, dict.fromkeys([*tested, *others])))


def literals_in_expression(text: str) -> list[int]:
    """Of a condition or a launch size, where `//` divides and a number may hold `_`."""
    return literals_in_source(text.replace("//", "/").replace("_", ""))


def _as_decimal(number: re.Match[str]) -> str:
    """A float becomes a name."""
    integer = _INTEGER.fullmatch(number[0].lower().replace("'", ""))
    if integer is None:
        return "float"
    digits = integer[1]
    return str(int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0))


def _folded(text: str) -> Iterator[str]:
    """The text, and then the same with more and more of its constants worked out."""
    for _ in range(_PASSES):
        yield (before := text)
        text = _PARENTHESISED.sub(r" \1 ", _substituted(text))
        text = _OPERATION.sub(_computed, _SPACED.sub(r"\1", text))
        if text == before:
            return
    yield text


def _substituted(text: str) -> str:
    """With its value for each macro, and for each name that is assigned only once."""
    assignments = Counter(a or b for a, b in _ASSIGNED.findall(text))
    defined = {a or c: b or d for a, b, c, d in _DEFINITION.findall(text) if assignments[c] < 2}
    return _NAME.sub(lambda name: defined.get(name[0], name[0]), text)


def _computed(operation: re.Match[str]) -> str:
    left, symbol, right = re.split(r"(\D+)", operation[0])
    return str(min(_OPERATORS[symbol](int(left), int(right)), _LARGEST))
