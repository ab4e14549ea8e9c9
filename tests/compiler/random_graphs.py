"""Seeded random NumPy functions whose results are exact, so that they compare with `==`.

A graph is grown by running each new step in NumPy. Elementwise steps round correctly whatever their
values. A sum or a product of matrices is kept only if no order of additions could round.
"""

import random
from dataclasses import dataclass, field

import numpy as np
from ml_dtypes import bfloat16

DTYPES = [np.float32] * 4 + [np.float64, np.float16, bfloat16]
DTYPES += [np.int8, np.int32, np.int64, np.uint8, np.bool_]
LONG_ROW = 4096 + 37
MAX_SIZE = 100_000

UNARY = [np.negative, np.abs, np.square, np.sqrt, np.floor, np.sign, np.logical_not, np.copy]
BINARY = [np.add, np.subtract, np.multiply] * 3 + [np.maximum, np.minimum, np.divide]
BINARY += [np.less, np.equal, np.logical_and]
REDUCTIONS = [np.sum, np.sum, np.sum, np.max, np.max, np.min, np.any, np.all, np.argmax]


class Unfit(Exception):
    """The step that was drawn does not suit its operands."""


@dataclass
class RandomGraph:
    values: list = field(default_factory=list)
    """The arguments, then the result of each step in NumPy."""
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    homes: list = field(default_factory=list)
    """How each argument reaches the server."""

    def function(self, *arguments):
        values = list(arguments)
        for function, operands, options in self.steps:
            values.append(function(*(values[at] for at in operands), **options))
        return [values[at] for at in self.outputs]

    @property
    def arguments(self):
        return self.values[: len(self.homes)]

    @property
    def expected(self):
        return [self.values[at] for at in self.outputs]

    def placed(self, yard):
        return [home(yard, x) for home, x in zip(self.homes, self.arguments, strict=True)]

    def __str__(self):
        made = [home.__name__ for home in self.homes]
        made += [f"{f.__name__}{tuple(operands)} {options}" for f, operands, options in self.steps]
        lines = [
            f"{at}: {np.result_type(value)}{np.shape(value)} = {how}"
            for at, (value, how) in enumerate(zip(self.values, made, strict=True))
        ]
        return "\n".join([*lines, f"outputs: {self.outputs}"])


def assert_same(actual, expected, context):
    for at, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"result {at} of\n{context}"
        assert (got == wanted).all(), f"result {at} is {got}, not {wanted}, of\n{context}"


def sent(yard, x):
    return x


def resident(yard, x):
    return yard.put(x)


def resident_transposed(yard, x):
    return yard.put(x.T.copy()).T


def resident_backwards_with_gaps(yard, x):
    return yard.put(np.stack([np.zeros_like(x), x], axis=-1)[::-1])[::-1][..., 1]


def cast(x, dtype):
    return x.astype(dtype)


def index(x, key):
    return x[key]


def with_number(x, ufunc, number, flipped):
    return ufunc(number, x) if flipped else ufunc(x, number)


def joined(*parts, axis):
    return np.concatenate(parts, axis=axis)


def with_positions(x):
    return x + x.__array_namespace__().arange(x.shape[-1], dtype=x.dtype)


def reshaped(x, shape):
    return x.reshape(shape)


def is_float(x):
    return x.dtype.kind not in "biu"


def random_graph(seed, steps=14):
    grower = _Grower(seed)
    while len(grower.graph.steps) < steps:
        try:
            grower.grow()
        except Unfit:
            continue
    return grower.finished()


class _Grower:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.graph = RandomGraph()
        self.values = self.graph.values
        rng = np.random.default_rng(seed)
        # Few lengths make square shapes, in which a wrong match of axes still fits.
        lengths = draw.choice([[3], [4], [2, 3], [1, 5], [1, 3, 17], [2, 3, 4], [3, 3, 3, 3, 0]])
        shape = draw.choices(lengths, k=draw.choice([1, 2, 2, 2, 3, 3, 4]))
        if draw.random() < 0.15:
            shape = [min(length, 3) for length in shape[:3]]
            shape[draw.choice([0, -1, -1])] = LONG_ROW
        dtypes = draw.choices(DTYPES, k=2)
        for at in range(draw.randint(2, 4)):
            own = shape[draw.choice([0, 0, 1, 2]) :] if at else shape
            own = [1 if at and draw.random() < 0.2 else length for length in own]
            dtype = np.dtype(draw.choice(dtypes))
            whole = rng.integers(
                0 if dtype.kind in "bu" else -4, 2 if dtype.kind == "b" else 5, own
            )
            self.values.append(np.asarray(whole).astype(dtype))
            strided = [resident_transposed, resident_backwards_with_gaps] if own else []
            self.graph.homes.append(draw.choice([sent, sent, sent, resident, *strided]))
        self.number = len(self.values)
        self.values.append(draw.choice([0.5, -2.0, 3.0]))
        self.graph.homes.append(sent)

    def grow(self):
        moves = {
            self.unary: 3, self.binary: 9, self.scalar: 3, self.where: 1, self.astype: 2,
            self.reduce: 5, self.centre: 3, self.transpose: 3, self.slice: 2, self.reshape: 2,
            self.broadcast: 1, self.take: 1, self.take_along: 1, self.matmul: 2, self.concat: 1,
            self.repeat: 1, self.roll: 1, self.positions: 1,
        }  # fmt: skip
        (move,) = self.random.choices(list(moves), list(moves.values()))
        move(self.pick())

    def finished(self):
        graph, draw = self.graph, self.random
        read = {at for _, operands, _ in graph.steps for at in operands}
        unread = [at for at in range(self.number + 1, len(self.values)) if at not in read]
        graph.outputs = [at for at in unread[:-1] if draw.random() < 0.8] + unread[-1:]
        graph.outputs += draw.choices(self.arrays(), k=draw.choice([0, 0, 1, 2]))
        draw.shuffle(graph.outputs)
        return graph

    def arrays(self):
        return [at for at in range(len(self.values)) if at != self.number]

    def pick(self, suits=lambda _: True):
        """Mostly the latest value, so that chains form."""
        found = [at for at in self.arrays() if suits(self.values[at])]
        if not found:
            raise Unfit
        return found[-1] if self.random.random() < 0.55 else self.random.choice(found)

    def partner(self, at):
        """A value that broadcasts with this one, and that NumPy promotes as opyard does."""
        x = self.values[at]

        def suits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            return all(m == n or 1 in (m, n) for m, n in pairs) and x.size * y.size < MAX_SIZE**1.5

        found = [each for each in self.arrays() if suits(self.values[each])]
        return self.comparable(self.random.choice(found or [at]), at)

    def comparable(self, other, at):
        x, y = self.values[at], self.values[other]
        if x.dtype != y.dtype and bfloat16 in (x.dtype, y.dtype):
            return self.converted(other, x.dtype)
        return other

    def converted(self, at, dtype):
        x = self.values[at]
        is_unsafe = is_float(x) and np.dtype(dtype).kind in "iu"
        if (np.abs(x.astype(float)) > (100 if is_unsafe else 2**24)).any():
            raise Unfit
        if is_unsafe and np.dtype(dtype).kind == "u" and (x < 0).any():
            raise Unfit
        return self.add(cast, at, dtype=dtype)

    def add(self, function, *operands, **options):
        arguments = [self.values[at] for at in operands]
        halves = {a.dtype for a in arguments if np.result_type(a) in (np.float16, bfloat16)}
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(function(*arguments, **options))
                # NumPy adds 16-bit floats up in 16 bits, and widens bfloat16 beside a number.
                if function is not cast and bfloat16 in map(np.dtype, halves) and is_float(result):
                    result = result.astype(bfloat16)
                if halves and function in (np.sum, np.matmul):
                    wide = function(*(a.astype(float) for a in arguments), **options)
                    result = np.asarray(wide).astype(result.dtype)
        except (TypeError, ValueError, IndexError, OverflowError):
            raise Unfit from None
        if result.size > MAX_SIZE or not np.isfinite(result).all():
            raise Unfit
        self.graph.steps.append((function, operands, options))
        self.values.append(result)
        return len(self.values) - 1

    def require_exact_sums(self, *operands):
        arrays = [self.values[at] for at in operands]
        if any(map(is_float, arrays)):
            quarters = [np.abs(each.astype(float)) * 4 for each in arrays]
            bound = quarters[0].sum() * np.prod([each.max(initial=1) for each in quarters[1:]])
            if bound >= 2**24 or any((each % 1).any() for each in quarters):
                raise Unfit

    def axis(self, at):
        if not self.values[at].ndim:
            raise Unfit
        return self.random.randrange(-self.values[at].ndim, self.values[at].ndim)

    def unary(self, at):
        self.add(self.random.choice(UNARY), at)

    def binary(self, at):
        self.add(self.random.choice(BINARY), *self.random.sample([at, self.partner(at)], 2))

    def scalar(self, at):
        draw = self.random
        if draw.random() < 0.3:
            self.add(draw.choice(BINARY), *draw.sample([at, self.number], 2))
            return
        number, flipped = draw.choice([1, 2, 3, 0.5, -1.5, True]), draw.random() < 0.5
        self.add(with_number, at, ufunc=draw.choice(BINARY), number=number, flipped=flipped)

    def where(self, at):
        self.add(np.where, self.converted(self.partner(at), np.bool_), at, self.partner(at))

    def astype(self, at):
        self.converted(at, self.random.choice(DTYPES))

    def reduce(self, at, **options):
        draw, ndim = self.random, self.values[at].ndim
        function, count = draw.choice(REDUCTIONS), draw.randint(0, ndim)
        axes = [None, tuple(range(count, ndim)), tuple(draw.sample(range(ndim), count))]
        axis = draw.choice([-1, -1, self.axis(at), *(axes if function is not np.argmax else [])])
        if function is np.sum:
            self.require_exact_sums(at)
        return self.add(function, at, **{"axis": axis, "keepdims": draw.random() < 0.5, **options})

    def centre(self, at):
        """A value against its own reduction, as in a softmax or a norm."""
        reduced = self.comparable(self.reduce(at, keepdims=self.random.random() < 0.8), at)
        self.add(self.random.choice(BINARY), at, reduced)

    def transpose(self, at):
        ndim = self.values[at].ndim
        self.add(np.transpose, at, axes=tuple(self.random.sample(range(ndim), ndim)))

    def slice(self, at):
        items = [*np.s_[:, :, :, ::-1, ::2, 1:, :-1, :1], 0, -1, None]
        self.add(index, at, key=(*self.random.choices(items, k=self.values[at].ndim), ...))

    def reshape(self, at):
        shape = self.values[at].shape
        shapes = [(-1,), shape[::-1], (*shape[:1], -1), (-1, *shape[-1:]), (*shape, 1), (1, *shape)]
        self.add(reshaped, at, shape=self.random.choice(shapes))

    def broadcast(self, at):
        shape = [n if n != 1 else self.random.choice([1, 3]) for n in self.values[at].shape]
        self.add(np.broadcast_to, at, shape=(*self.random.choice([(), (3,)]), *shape))

    def indices(self, source, length):
        """Computed in the graph, and negative for about half."""
        if not length:
            raise Unfit
        whole = self.converted(source, self.random.choice([np.int64, np.int32]))
        wrapped = self.add(with_number, whole, ufunc=np.remainder, number=2 * length, flipped=False)
        return self.add(with_number, wrapped, ufunc=np.subtract, number=length, flipped=False)

    def take(self, at):
        axis, x = self.axis(at), self.values[at]
        source = self.pick(lambda y: y.ndim <= 2 and y.size * x.size <= MAX_SIZE)
        self.add(np.take, at, self.indices(source, x.shape[axis]), axis=axis)

    def take_along(self, at):
        axis, x = self.axis(at), self.values[at]
        source = self.pick(lambda y: y.ndim == x.ndim and y.size * x.size < MAX_SIZE**1.5)
        self.add(np.take_along_axis, at, self.indices(source, x.shape[axis]), axis=axis)

    def matmul(self, at):
        x = self.values[at]
        other = self.pick(lambda y: y.ndim and y.shape[-2:][:1] == x.shape[-1:])
        other = self.comparable(other, at)
        self.require_exact_sums(at, other)
        if x.size * self.values[other].size > MAX_SIZE**1.5:
            raise Unfit
        self.add(np.matmul, at, other)

    def concat(self, at):
        other = self.pick(lambda y: y.shape == self.values[at].shape)
        self.add(joined, at, self.comparable(other, at), axis=self.axis(at))

    def roll(self, at):
        self.add(np.roll, at, shift=self.random.randint(-2, 2), axis=self.axis(at))

    def positions(self, at):
        if (x := self.values[at]).shape[-1:] > (100,) or x.dtype in (np.bool_, bfloat16):
            raise Unfit
        self.add(with_positions, at)

    def repeat(self, _):
        """A step once more, for the compiler to merge."""
        if self.graph.steps:
            function, operands, options = self.random.choice(self.graph.steps)
            self.add(function, *operands, **options)
