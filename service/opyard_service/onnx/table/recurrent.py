"""Recurrent layers. Each direction of one is a scan over its sequence."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue
from opyard_service.onnx.table.common import adapts
from opyard_service.registry.signatures import Floats, Strs

Activation: TypeAlias = Callable[[Any], Any]
State: TypeAlias = Sequence[Any]
"""The hidden state, and for an LSTM its cell."""
Step: TypeAlias = Callable[[int, Any, State], State]
"""Takes a direction, the product of one time's input with W plus the biases, and the last state."""

_WHEN = "direction in ('forward', 'reverse', 'bidirectional')"

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (xp.relu, ()),
    "tanh": (xp.tanh, ()),
    "sigmoid": (xp.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: xp.logaddexp(x, 0), ()),
    "elu": (lambda x, a: xp.where(x < 0, a * xp.expm1(xp.minimum(x, 0)), x), (1.0,)),
    "leakyrelu": (lambda x, a: xp.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: xp.where(x > a, x, 0), (1.0,)),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "hardsigmoid": (lambda x, a, b: xp.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "scaledtanh": (lambda x, a, b: a * xp.tanh(b * x), (1.0, 1.0)),
}


def _activations(
    names: Sequence[str], alphas: Floats, betas: Floats, clip: float | None
) -> Iterator[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    given = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise InvalidValue(f"There is no activation {name[:100]!r}.")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = list(map(next, given, defaults))
        return lambda x: function(x if clip is None else xp.clip(x, -clip, clip), *parameters)

    return map(bound, names)


class _Layer(NamedTuple):
    x: Array
    w: Array
    bias: Any
    """All that is added to the product with W."""
    lengths: Array | None
    initial: Sequence[Array | None]
    width: int
    direction: str
    layout: int

    def scanned(self, step: Step) -> list[Any]:
        x = self.x.transpose(1, 0, 2) if self.layout else self.x
        is_backward = [self.direction == "reverse"] + [True] * (self.direction == "bidirectional")
        runs = [self._run(x, at, each, step) for at, each in enumerate(is_backward)]
        *last, hidden = zip(*runs, strict=True)
        y = _stacked(hidden, axis=1)
        return [
            y.transpose(2, 0, 1, 3) if self.layout else y,
            *(_stacked(each, axis=self.layout) for each in last),
        ]

    def _run(self, x: Array, at: int, is_backward: bool, step: Step) -> list[Any]:
        """The last state, and then the hidden state at each time."""
        count, batch, _ = x.shape
        projected = x @ self.w[at].mT
        rows = [projected if self.bias is None else projected + self.bias[at]]
        if self.lengths is not None:
            rows.append(xp.arange(count)[:, None, None] < self.lengths[:, None])
        zeros = xp.zeros((batch, self.width), x.dtype)
        first = [
            zeros if each is None else each[:, at] if self.layout else each[at]
            for each in self.initial
        ]

        def body(*given: Any) -> list[Any]:
            state, (row, *mask) = given[: len(first)], given[len(first) :]
            new = step(at, row, state)
            if not mask:
                return [*new, new[0]]
            kept = (xp.where(*mask, *pair) for pair in zip(new, state, strict=True))
            return [*kept, xp.where(*mask, new[0], 0)]

        *last, hidden = xp.scan([*first, *rows], body, len(first), len(rows), reverse=is_backward)
        if self.lengths is not None:
            last = [xp.where(self.lengths[:, None] > 0, each, 0) for each in last]
        return [*last, hidden]


def _stacked(directions: Sequence[Any], axis: int) -> Any:
    """One direction needs no copy."""
    if len(directions) == 1:
        return xp.expand_dims(directions[0], axis)
    return xp.stack(list(directions), axis=axis)


def _summed(bias: Array | None) -> Any:
    """W's biases plus R's."""
    return None if bias is None else xp.add(*xp.split(bias, 2, axis=1))


@adapts("RNN", to="scan", when=_WHEN)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Strs = ("Tanh",) * 2,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Any:
    f = list(_activations(activations, activation_alpha, activation_beta, clip))
    layer = _Layer(x, w, _summed(bias), lengths, [initial_h], r.shape[-1], direction, layout)
    return layer.scanned(lambda at, given, state: [f[at](given + state[0] @ r[at].mT)])


@adapts("GRU", to="scan", when=_WHEN)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Strs = ("Sigmoid", "Tanh") * 2,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    functions = list(_activations(activations, activation_alpha, activation_beta, clip))
    width = r.shape[-1]
    of_reset, of_new = slice(width, 2 * width), slice(2 * width, None)

    def step(at: int, given: Any, state: State) -> State:
        (f, g), (h,) = functions[2 * at : 2 * at + 2], state
        if linear_before_reset:
            product = h @ r[at].mT if bias is None else h @ r[at].mT + bias[at, 3 * width :]
            update = f(given[:, :width] + product[:, :width])
            recalled = f(given[:, of_reset] + product[:, of_reset]) * product[:, of_new]
        else:
            gates = f(given[:, : 2 * width] + h @ r[at, : 2 * width].mT)
            update, recalled = gates[:, :width], (gates[:, of_reset] * h) @ r[at, of_new].mT
        return [(1 - update) * g(given[:, of_new] + recalled) + update * h]

    added = bias[:, : 3 * width] if linear_before_reset and bias is not None else _summed(bias)
    return _Layer(x, w, added, lengths, [initial_h], width, direction, layout).scanned(step)


@adapts("LSTM", to="scan", when=_WHEN)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: Strs = ("Sigmoid", "Tanh", "Tanh") * 2,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    clipped = list(_activations(activations, activation_alpha, activation_beta, clip))
    plain = list(_activations(activations, activation_alpha, activation_beta, None))
    width = r.shape[-1]

    def step(at: int, given: Any, state: State) -> State:
        (f, g), (h, cell) = clipped[3 * at : 3 * at + 2], state
        sums = given + h @ r[at].mT

        def gate(number: int, cell: Any) -> Any:
            part = slice(number * width, (number + 1) * width)
            return f(sums[:, part] + (0 if peepholes is None else peepholes[at, part] * cell))

        admitted = gate(0, cell)
        kept = 1 - admitted if input_forget else gate(2, cell)
        cell = kept * cell + admitted * g(sums[:, 3 * width :])
        return [gate(1, cell) * plain[3 * at + 2](cell), cell]

    initial = [initial_h, initial_c]
    return _Layer(x, w, _summed(bias), lengths, initial, width, direction, layout).scanned(step)
