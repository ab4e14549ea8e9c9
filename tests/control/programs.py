"""Random graphs of nested loops and branches, which are valid at any lengths `n` and `m`.

Their numbers are small integers, so that NumPy's results are exact and so are its branches. In a
smooth graph they are not, and only counters decide a branch.
"""

import itertools
import random
from typing import NamedTuple

import numpy as np

from control.graphs import Nodes

SHAPES = [(), ("n",), ("m",), ("n", "m"), ("m", "m"), (3, "m")]
"""Of the arguments, before an int64 from 0 to 3."""
_SMALL, _LONGEST, _LARGE = 7, 64, 2**8
"""The bounds of a region's inputs, of a length, and of what is multiplied or summed."""


class Value(NamedTuple):
    ref: dict
    shape: tuple
    bound: int = _SMALL


def random_program(seed, *, smooth=False, depth=3, size=4):
    """A smooth one gives a number, and then its gradient for each float argument."""
    scope = _Scope(random.Random(seed), SHAPES, 1, smooth)
    arguments = list(scope.values)
    scope.control(depth)
    scope.fill(size, depth)
    results = [each.ref for each in scope.values[len(arguments) :] if each.ref not in scope.read]
    if not smooth:
        return scope.nodes.giving(*results, scope.any().ref)
    total = arguments[0].ref
    for each in (*results, *(argument.ref for argument in arguments[1:])):
        total = scope.nodes.add(total, scope.nodes.sum(scope.nodes.sin(each)))
    forward = {"nodes": list(scope.nodes.giving(total)["nodes"])}
    gradients = scope.nodes.gradient(total, [each.ref for each in arguments])
    return forward, scope.nodes.giving(*itertools.islice(gradients, len(arguments)))


def random_arguments(seed, n, m, *, smooth=False):
    rng, lengths = np.random.default_rng([seed, n, m]), {"n": n, "m": m, 3: 3}
    shapes = [tuple(map(lengths.get, shape)) for shape in SHAPES]
    if smooth:
        arrays = [np.asarray(rng.uniform(-0.7, 0.7, shape)) for shape in shapes]
    else:
        arrays = [np.asarray(rng.integers(_SMALL, size=shape), np.float32) for shape in shapes]
    return [*arrays, np.asarray(rng.integers(4))]


class _Scope:
    """A graph that is being drawn, and the values that its next node may read."""

    def __init__(self, rng, shapes, counters, smooth, counts=False):
        """Its inputs have these shapes, and then come the counters, which are int64s from 0 on.
        With `counts`, one more counter comes first."""
        self.rng, self.smooth, self.nodes, self.read = rng, smooth, Nodes(), []
        self.step = self.nodes.input() if counts else None
        self.values = [Value(self.nodes.input(), shape) for shape in shapes]
        self.counters = [*[self.step] * counts, *(self.nodes.input() for _ in range(counters))]

    def any(self, fits=lambda shape: True):
        """The newer, the likelier. None if none fits."""
        found = [each for each in self.values if fits(each.shape)]
        if not found:
            return None
        value = self.rng.choice(found[-self.rng.choice([1, 3, 99]) :])
        self.read.append(value.ref)
        return value

    def shaped(self, shape):
        return self.small(self.any(shape.__eq__))

    def small(self, x, bound=_SMALL):
        if x.bound <= bound:
            return x
        ref = self.nodes.tanh(x.ref) if self.smooth else self.nodes.remainder(x.ref, _SMALL)
        return Value(ref, x.shape)

    def factor(self, fits=lambda shape: True):
        return (x := self.any(fits)) and self.small(x, _SMALL if self.smooth else _LARGE)

    def fill(self, count, depth):
        draws = [self.pair] * 3 + [self.view] * 2 + [self.product] * 2
        draws += [self.reduced, self.row, self.part, self.joined]
        for _ in range(count):
            if depth and self.rng.random() < 0.4:
                self.control(depth)
            elif value := self.rng.choice(draws)():
                self.values.append(value)

    def pair(self):
        a = self.factor()
        b = self.factor(lambda shape: a.shape[len(a.shape) - len(shape) :] == shape)
        op = self.rng.choice(["add", "subtract", "multiply"])
        return Value(self.nodes.call(op, a.ref, b.ref), a.shape, a.bound * b.bound)

    def view(self):
        x = self.any()
        if not x.shape:
            like = self.any()
            return Value(self.nodes.broadcast_to(x.ref, self.lengths(like)), like.shape, x.bound)
        if len(x.shape) == 2 and self.rng.random() < 0.6:
            return Value(self.nodes.matrix_transpose(x.ref), x.shape[::-1], x.bound)
        return x._replace(ref=self.nodes.slice(x.ref, [[None, None, -1]]))

    def lengths(self, x):
        return [self.nodes.length(x.ref, axis) for axis in range(len(x.shape))]

    def product(self):
        a = self.factor(len)
        b = a and self.factor(lambda shape: len(shape) == 2 and shape[0] == a.shape[-1])
        bound = b and a.bound * b.bound * _LONGEST
        return b and Value(self.nodes.matmul(a.ref, b.ref), (*a.shape[:-1], b.shape[1]), bound)

    def reduced(self):
        if not (x := self.factor(len)):
            return None
        axis = self.rng.randrange(len(x.shape))
        if self.rng.random() < 0.3:
            return Value(self.nodes.cumulative_sum(x.ref, axis=axis), x.shape, x.bound * _LONGEST)
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return Value(self.nodes.sum(x.ref, axis=axis), shape, x.bound * _LONGEST)

    def row(self):
        if not (x := self.any(lambda shape: shape[:1] == (3,))):
            return None
        at = self.nodes.remainder(self.rng.choice(self.counters), 3)
        by_slice = self.rng.random() < 0.3
        ref = self.nodes.slice(x.ref, [at]) if by_slice else self.nodes.take(x.ref, at, axis=0)
        return Value(ref, x.shape[1:], x.bound)

    def part(self):
        """Its length depends on data."""
        if not (x := self.factor(len)):
            return None
        nodes, at = self.nodes, self.rng.choice(self.counters)
        key = [self.rng.choice([[None, at, None], [at, None, None], [at, nodes.add(at, 2), None]])]
        if (how := self.rng.random()) < 0.3:
            negated = nodes.negative(nodes.slice(x.ref, key))
            return x._replace(ref=nodes.update_slice(x.ref, negated, key))
        if how < 0.6 and len(x.shape) == 1 and not self.smooth:
            part = nodes.take(x.ref, next(nodes.nonzero(nodes.greater(x.ref, 2))), axis=0)
        else:
            part = nodes.slice(x.ref, key)
        return Value(nodes.sum(part, axis=0), x.shape[1:], x.bound * _LONGEST)

    def joined(self):
        if not (x := self.any(len)):
            return None
        parts = [self.nodes.slice(x.ref, [key]) for key in ([1, None, None], [None, 1, None])]
        return x._replace(ref=self.nodes.concat(parts))

    def control(self, depth):
        draws = [self.scan, self.scan, self.cond, *[self.while_loop] * 2 * (not self.smooth)]
        results, shapes = self.rng.choice(draws)(depth - 1)
        self.values += [Value(next(results), shape) for shape in shapes]

    def some(self, least, most, fits=lambda shape: True):
        """One may come twice."""
        found = (self.any(fits) for _ in range(self.rng.randint(least, most)))
        return [self.small(each) for each in found if each]

    def inner(self, given, depth, *, counts=False):
        scope = _Scope(self.rng, given, len(self.counters), self.smooth, counts)
        if depth is not None:
            scope.fill(self.rng.randint(0, 4), depth)
        return scope

    def steps(self):
        """From 0 to 3."""
        counter = self.nodes.remainder(self.rng.choice(self.counters), 4)
        return self.rng.choice([0, 1, 2, 3, 3, counter, counter])

    def cond(self, depth):
        nodes, operands = self.nodes, self.some(1, 4)
        counter = self.rng.choice(self.counters)
        by_data = not self.smooth and self.rng.random() < 0.5
        number = nodes.sum(self.small(self.any()).ref) if by_data else counter
        shapes = [each.shape for each in self.rng.choices(operands, k=self.rng.randint(1, 3))]

        def branch():
            scope = self.inner([each.shape for each in operands], depth)
            return {"graph": scope.nodes.giving(*(scope.shaped(each).ref for each in shapes))}

        flag = nodes.equal(nodes.remainder(number, 2), 0)
        return nodes.cond([flag, *_refs(operands), *self.counters], branch(), branch()), shapes

    def while_loop(self, depth):
        state, shared = self.some(1, 3), self.some(0, 3)
        shapes = [each.shape for each in (*state, *shared)]
        test, body = self.inner(shapes, None, counts=True), self.inner(shapes, depth, counts=True)
        flag = test.nodes.less(test.step, test.nodes.minimum(test.counters[-1], 2))
        if self.rng.random() < 0.7:
            flag = test.nodes.less(test.step, self.rng.choice([0, 1, 2, 3, 3]))
        if self.rng.random() < 0.3:
            test.fill(2, min(depth, 1))
            rest = test.nodes.remainder(test.nodes.sum(test.small(test.any()).ref), 5)
            flag = test.nodes.logical_and(flag, test.nodes.not_equal(rest, 1))
        new = [body.nodes.add(body.step, 1), *(body.shaped(x.shape).ref for x in state)]
        results = self.nodes.while_loop(
            [0, *_refs(state), *_refs(shared), *self.counters],
            {"graph": test.nodes.giving(flag)},
            {"graph": body.nodes.giving(*new)},
            1 + len(state),
        )
        self.counters = [*self.counters[-2:], next(results)]
        return results, [each.shape for each in state]

    def scan(self, depth):
        state, shared, xs = self.some(0, 3), self.some(1, 3), self.some(0, 1, len)
        xs += self.some(0, 1, lambda shape: xs and shape[:1] == xs[0].shape[:1])
        shapes = [*(x.shape for x in state), *(x.shape[1:] for x in xs), *(x.shape for x in shared)]
        body = self.inner(shapes, depth, counts=True)
        rows = body.some(1, 2, lambda shape: len(shape) < 2) if xs else []
        new = [body.nodes.add(body.step, 1), *(body.shaped(x.shape).ref for x in state)]
        results = self.nodes.scan(
            [0, *_refs([*state, *xs, *shared]), *self.counters],
            {"graph": body.nodes.giving(*new, *_refs(rows))},
            1 + len(state),
            len(xs),
            length=None if xs else self.steps(),
            reverse=self.rng.random() < 0.4,
        )
        self.counters = [*self.counters[-2:], next(results)]
        return results, [*(x.shape for x in state), *((xs[0].shape[0], *y.shape) for y in rows)]


def _refs(values):
    return [each.ref for each in values]
