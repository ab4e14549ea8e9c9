"""Many lengths as one Python function, which evaluates them several times faster than a walk."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from opyard._core.lengths.length import structure
from opyard._core.lengths.polynomials import Applied, Atom, Binding, Polynomial

Formulas: TypeAlias = Callable[[Binding], list[int]]


def formulas(lengths: Iterable[int]) -> Formulas:
    """Its source holds only integers and names of its own making."""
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
        if type(x) is int:
            return str(x)
        if isinstance(x, tuple):
            items = "".join(f"{self.term(each)}, " for each in x)
            return f"{self._object(type(x))}({items})" if hasattr(x, "_make") else f"({items})"
        if not isinstance(x, Polynomial | Atom):
            return self._object(x)
        if x not in self._names:
            value = self._value(x)
            self._names[x] = name = f"v{len(self._names)}"
            self.lines.append(f"{name} = {value}")
        return self._names[x]

    def _value(self, x: Polynomial | Atom) -> str:
        if isinstance(x, Polynomial):
            products = ("*".join(map(self.term, (n, *atoms))) for atoms, n in x.terms.items())
            return f"sum(({', '.join(products)}))" if len(x.terms) > 1 else next(products)
        if isinstance(x, Applied):
            return f"{self._object(x.function)}({', '.join(map(self.term, x.args))})"
        return f"binding[{self._object(x)}]"

    def _object(self, x: Any) -> str:
        self.objects[name := f"c{len(self.objects)}"] = x
        return name
