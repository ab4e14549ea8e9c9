"""The guards of lengths that a user's own code holds."""

from collections.abc import Callable, Collection
from typing import Any

from opyard._core.errors import InvalidValue
from opyard._core.lengths.guards import Guards
from opyard._core.lengths.polynomials import Interval, LengthSymbol, Polynomial


class Unknown(InvalidValue):
    """Python asked for the value of a length that only the call's data gives."""

    def __init__(self) -> None:
        super().__init__(
            "This length depends on data, so Python cannot have its value until the call has run. "
            "In a jit function, compute with x.shape[0] and not len(x), choose with np.where or "
            "opyard.cond, or return the array and go on outside."
        )


class Owner(Guards):
    """Its lengths keep hold of it, so they answer from its hints wherever they end up: in another
    thread, or in a list that outlives their trace. It guesses nothing of one that depends on data.
    """

    def suppose(self, usual: int | None = None) -> LengthSymbol:
        symbol = LengthSymbol("?", Interval(0), from_data=True)
        self.supposed[symbol] = usual
        return symbol

    def is_natural(self, x: Polynomial) -> bool:
        low, high = self.bounds(x)
        if low < 0 <= high:
            self._require_hints(x.symbols)
        return super().is_natural(x)

    def is_zero(self, x: Polynomial, *, is_likely: bool) -> bool:
        low, high = self.bounds(x)
        if low <= 0 <= high:
            self._require_hints(x.symbols)
        return super().is_zero(x, is_likely=is_likely)

    def fix(self, x: Polynomial) -> int:
        self._require_hints(x.symbols)
        return super().fix(x)

    def evaluate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """What stands for `function(*operands)` and fixes no length, or else NotImplemented."""
        return NotImplemented

    def _require_hints(self, symbols: Collection[LengthSymbol]) -> None:
        if self.supposes(symbols):
            raise Unknown
