"""Every op's gradient, and the gradient of that, against central differences in float64."""

import re

import numpy as np
import pytest

import opyard
from opyard import Spec
from support.ops_values import kind, leaves, mapped, ordinary, several
from support.ops_ways import OPS

STEP = 1e-6
FLOAT64, INT8 = np.dtype("float64"), np.dtype("int8")
DOMAINS = (((-1, 1), 0.2, 1.4), ((1,), 0.1, 0.9), ((1,), 1.1, 2))
"""Signs and sizes. An op gets the first on which it is finite."""

REFUSED = {"irfft", "qr", "svd", "unique_all", "unique_consecutive"}
"""On some of their samples, asking for a gradient is an error."""


def is_float(x):
    return kind(x.dtype) == "f"


class Case:
    """A sample as a function of its floats, and a loss that is not linear in its results."""

    def __init__(self, op, sample, domain):
        self.op, self.sample, self.rng = op, tuple(sample), np.random.default_rng(0)
        self.arrays = [self._values(each, *domain) for each in leaves(self.sample)]
        self.point = list(filter(is_float, self.arrays))
        args, kwargs = self._arguments(self.point)
        self.results = several(self.op(*args, **kwargs))
        self.weights = [self.rng.standard_normal(each.shape) for each in self.results]

    def _values(self, x, signs, low, high):
        if not isinstance(x, Spec):  # at an exact zero, an eigenvector's sign may flip
            return np.asarray(x.astype(FLOAT64) + 0.01) if is_float(x) else x
        if not is_float(x):
            return ordinary(self.rng, x.shape, x.dtype)
        return np.asarray(self.rng.choice(signs, x.shape) * self.rng.uniform(low, high, x.shape))

    def _arguments(self, floats):
        floats = iter(floats)
        arrays = (next(floats) if is_float(x) else x for x in self.arrays)
        return mapped(lambda _: next(arrays), self.sample)

    def loss(self, floats):
        args, kwargs = self._arguments(floats)
        pairs = zip(several(self.op(*args, **kwargs)), self.weights, strict=True)
        return sum((w * y + 0.25 * y * y).sum() for y, w in pairs if kind(y.dtype) == "f")

    def directions(self):
        """One for each input."""
        for moved in self.point:
            yield [np.asarray(self.rng.standard_normal(x.shape) * (x is moved)) for x in self.point]


def samples(yard, name):
    """Those that take floats, and whose only inexact results are float64."""
    for sample in OPS[name].sample_rule(FLOAT64 if yard.has_kernel(name, dtype=FLOAT64) else INT8):
        if any(map(is_float, leaves(tuple(sample)))):
            args, kwargs = mapped(
                lambda x: Spec(x.shape, FLOAT64) if is_float(x) else x, tuple(sample)
            )
            results = several(yard.infer(name, *args, **kwargs))
            if {y.dtype for y in results if kind(y.dtype) in "fc"} == {FLOAT64}:
                yield sample


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


def check_two_orders(yard, loss, point, directions):
    """Along each direction, the loss changes by its gradient, and that by the second gradient."""

    @yard.jit
    def measure(point, direction):
        def slope(point):
            value, gradient = opyard.value_and_grad(loss)(point)
            return dot(gradient, direction), (value, gradient)

        return opyard.grad(slope, has_aux=True)(point)

    for direction in directions:
        (curvature, (value, gradient)), (_, ahead), (_, behind) = (
            measure([x + step * d for x, d in zip(point, direction, strict=True)], direction)
            for step in (0, STEP, -STEP)
        )
        assert [Spec.of(each) for each in gradient] == list(map(Spec.of, point))
        assert_is_difference(dot(gradient, direction), ahead[0], behind[0], size=abs(value))
        size = max(np.abs(each).max(initial=0) for each in gradient)
        for each in zip(curvature, ahead[1], behind[1], strict=True):
            assert_is_difference(*each, size=size)


def assert_is_difference(found, ahead, behind, size):
    """A difference has the rounding errors of values of this `size`, over the step."""
    expected = (ahead - behind) / (2 * STEP)
    np.testing.assert_allclose(found, expected, 1e-6, 1e-8 * (1 + size), equal_nan=False)


def is_refused(yard, name, sample):
    """If not, its gradients are right. For an op that is `no_grad`, that means it is flat."""
    tried = (Case(yard.ops[name], sample, domain) for domain in DOMAINS)
    case = next(each for each in tried if all(np.isfinite(y).all() for y in each.results))
    try:
        check_two_orders(yard, case.loss, case.point, case.directions())
    except opyard.Error as error:
        if not re.search(f"op {name} has no gradient rule|complex numbers of {name}", str(error)):
            raise
        return True
    return False


NAMES = sorted(OPS.keys() - {"stop_gradient"})


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REFUSED])
def test_the_first_sample_of_an_op_matches_finite_differences(unfused, name):
    if first := next(samples(unfused, name), None):
        assert not is_refused(unfused, name, first)
    else:
        assert not OPS[name].gradient_rule


@pytest.mark.heavy
@pytest.mark.parametrize("name", NAMES)
def test_the_other_samples_match_finite_differences_or_are_refused(unfused, name):
    others = list(samples(unfused, name))[name not in REFUSED :]
    refusals = [is_refused(unfused, name, sample) for sample in others]
    assert any(refusals) == (name in REFUSED)


@pytest.mark.heavy
def test_a_fused_network_matches_finite_differences(yard):
    rng = np.random.default_rng(0)
    ids, labels = rng.integers(0, 5, (3, 8)), rng.integers(0, 4, (3, 1))

    def loss(weights):
        table, filters = weights
        x = yard.ops.conv(yard.ops.take(table, ids, axis=0).mT, filters, padding=1)
        scores = yard.ops.max_pool(yard.ops.relu(x), 2).mean(axis=-1)
        return -np.take_along_axis(yard.ops.log_softmax(scores), labels, -1).mean()

    def weights():
        return [rng.standard_normal(shape) for shape in ((5, 2), (4, 2, 3))]

    check_two_orders(yard, loss, weights(), [weights()])
