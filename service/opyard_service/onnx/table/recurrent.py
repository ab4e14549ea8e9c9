"""Recurrent layers. Each is unrolled over its sequence when a call is planned."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue, LimitExceeded
from opyard_service.ir.builder import MAX_VALUES
from opyard_service.onnx.table.common import adapts
from opyard_service.registry.signatures import Floats, Strs

Activation: TypeAlias = Callable[[Any], Any]
State: TypeAlias = Sequence[Any]
"""The hidden state, and for an LSTM its cell."""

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
    bias: Array | None
    lengths: Array | None
    initial: Sequence[Array | None]
    width: int
    direction: str
    layout: int

    def unrolled(self, step: Callable[[int, Any, State], State]) -> list[Any]:
        """`step` takes a direction, the product of one time's input with W, and the last state."""
        x = self.x.transpose(1, 0, 2) if self.layout else self.x
        is_backward = [self.direction == "reverse"] + [True] * (self.direction == "bidirectional")
        runs = [self._run(x, at, each, step) for at, each in enumerate(is_backward)]
        hidden, *last = zip(*runs, strict=True)
        y = xp.stack(list(hidden), axis=1)
        return [
            y.transpose(2, 0, 1, 3) if self.layout else y,
            *(xp.stack(list(each), axis=self.layout) for each in last),
        ]

    def _run(
        self, x: Array, at: int, is_backward: bool, step: Callable[[int, Any, State], State]
    ) -> list[Any]:
        count, batch, _ = x.shape
        if count > MAX_VALUES:
            raise LimitExceeded(
                f"A sequence of {count:,} steps is unrolled, "
                f"and a graph computes at most {MAX_VALUES:,} values."
            )
        projected = x @ self.w[at].mT
        if self.bias is not None:
            projected = projected + self.bias[at, : self.w.shape[1]]
        zeros = xp.zeros((batch, self.width), x.dtype)
        state: State = [
            zeros if each is None else each[:, at] if self.layout else each[at]
            for each in self.initial
        ]
        hidden = [zeros] * count
        for time in range(count)[:: -1 if is_backward else 1]:
            new = step(at, projected[time], state)
            if self.lengths is None:
                state, hidden[time] = new, new[0]
            else:
                is_live = self.lengths[:, None] > time
                state = [xp.where(is_live, *pair) for pair in zip(new, state, strict=True)]
                hidden[time] = xp.where(is_live, new[0], 0)
        if self.lengths is not None:
            state = [xp.where(self.lengths[:, None] > 0, each, 0) for each in state]
        return [xp.stack(hidden) if count else xp.zeros((0, *zeros.shape), x.dtype), *state]


def _recurrent(h: Any, r: Array, bias: Array | None, at: int, rows: slice = slice(None)) -> Any:
    product = h @ r[at, rows].mT
    return product if bias is None else product + bias[at, r.shape[1] :][rows]


@adapts("RNN", when=_WHEN)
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
    layer = _Layer(x, w, bias, lengths, [initial_h], r.shape[-1], direction, layout)
    return layer.unrolled(lambda at, given, h: [f[at](given + _recurrent(h[0], r, bias, at))])


@adapts("GRU", when=_WHEN)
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
    of_gates, of_new = slice(2 * width), slice(2 * width, None)

    def step(at: int, given: Any, state: State) -> State:
        (f, g), (h,) = functions[2 * at : 2 * at + 2], state
        gates = f(given[:, of_gates] + _recurrent(h, r, bias, at, of_gates))
        update, reset = gates[:, :width], gates[:, width:]
        if linear_before_reset:
            recalled = reset * _recurrent(h, r, bias, at, of_new)
        else:
            recalled = _recurrent(reset * h, r, bias, at, of_new)
        return [(1 - update) * g(given[:, of_new] + recalled) + update * h]

    return _Layer(x, w, bias, lengths, [initial_h], width, direction, layout).unrolled(step)


@adapts("LSTM", when=_WHEN)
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
        sums = given + _recurrent(h, r, bias, at)

        def gate(number: int, cell: Any) -> Any:
            part = slice(number * width, (number + 1) * width)
            return f(sums[:, part] + (0 if peepholes is None else peepholes[at, part] * cell))

        admitted = gate(0, cell)
        kept = 1 - admitted if input_forget else gate(2, cell)
        cell = kept * cell + admitted * g(sums[:, 3 * width :])
        return [gate(1, cell) * plain[3 * at + 2](cell), cell]

    layer = _Layer(x, w, bias, lengths, [initial_h, initial_c], width, direction, layout)
    return layer.unrolled(step)
