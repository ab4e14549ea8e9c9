"""Many lengths as one Python function, which evaluates them several times faster than a walk."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from opyard._core.lengths.length import structure
from opyard._core.lengths.polynomials import Applied, Atom, Binding, Polynomial

Formulas: TypeAlias = Callable[[Binding], list[Any]]

_OPERATORS: dict[Any, str] = {operator.floordiv: "{} // {}", operator.getitem: "{}[{}]"}
_MOST_ADDED = 16  # Python's compiler recurses for each +


def formulas(lengths: Iterable[Any]) -> Formulas:
    """Of lengths and tuples of them. Its source holds only integers and names of its own making."""
    writer = _Writer()
    results = ", ".join(map(writer.term, map(structure, lengths)))
    body = "\n ".join([*writer.lines, f"return [{results}]"])
    exec(f"def evaluate(binding):\n {body}", scope := writer.objects)
    evaluate: Formulas = scope.pop("evaluate")
    return evaluate


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._names: dict[Polynomial | Atom, str] = {}

    def term(self, x: Any) -> str:
        if type(x) in (int, bool):
            return str(x)
        if isinstance(x, tuple):
            items = "".join(f"{self.term(each)}, " for each in x)
            return f"{self._object(type(x))}({items})" if hasattr(x, "_make") else f"({items})"
        if not isinstance(x, Polynomial | Atom):
            return self._object(x)
        if x not in self._names:
            if not (name := self._value(x)).isidentifier():
                self.lines.append(f"v{len(self.lines)} = {name}")
                name = f"v{len(self.lines) - 1}"
            self._names[x] = name
        return self._names[x]

    def _value(self, x: Polynomial | Atom) -> str:
        if isinstance(x, Polynomial):
            factors = (atoms if n == 1 and atoms else (n, *atoms) for atoms, n in x.terms.items())
            products = ["*".join(map(self.term, each)) for each in factors]
            is_long = len(products) > _MOST_ADDED
            return f"sum(({', '.join(products)}))" if is_long else " + ".join(products)
        if isinstance(x, Applied):
            args = list(map(self.term, x.args))
            if x.function in _OPERATORS:
                return _OPERATORS[x.function].format(*args)
            call = f"{self._object(x.function)}({', '.join(args)})"
            if x.function in (min, max):
                return call
            # The binding remembers it, since guards, buffers and launches ask for the same blocks.
            return f"binding.get({(atom := self._object(x))}) or binding.setdefault({atom}, {call})"
        return f"binding[{self._object(x)}]"

    def _object(self, x: Any) -> str:
        self.objects[name := f"c{id(x)}"] = x
        return name
