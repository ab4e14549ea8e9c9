"""Code that runs on symbolic lengths does as it does on ints, for all that pass its guards."""

import itertools
import operator
import random

import numpy as np
import pytest

from opyard._core.lengths import (
    Binding,
    Guards,
    Interval,
    LengthSymbol,
    are_equal,
    bound,
    divides,
    least,
    most,
    same,
    symbolic,
)
from opyard_service.ir.strides import span

BOUNDS = [Interval(2, 2**58), Interval(2, 2**58), Interval()]
"""Two lengths of arguments, and an integer from data."""
BINDINGS = list(itertools.product([2, 3, 4, 6, 7, 12], [2, 3, 4, 9], [-7, -2, -1, 0, 1, 2, 4, 5]))
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
PROOFS = {
    same: operator.eq,
    are_equal: operator.eq,
    divides: lambda a, b: b % a == 0 if a else b == 0,
}
"""Each claims what the other says of ints, if it gives True."""


def traced(seed, values, claim):
    """Random code. It gives all that it computed, and the answer to each of its questions."""
    rng, values, answers = random.Random(seed), list(values), []

    def operand():
        return rng.choice(values) if rng.random() < 0.75 else rng.randint(-4, 8)

    arithmetic = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod] * 3
    arithmetic += [least, most, least, most, min, max, lambda a, _: abs(a), lambda a, _: ~a]
    for _ in range(rng.randint(2, 9)):
        a, b, how = operand(), operand(), rng.random()
        try:
            if how < 0.65:
                values.append(rng.choice(arithmetic)(a, b))
            elif how < 0.97:
                answers.append(rng.choice(COMPARISONS)(a, b))
            else:
                answers.append(rng.choice([int, float, str, bool, lambda a: a & 3])(a))
        except ZeroDivisionError:
            answers.append("division by zero")
    for proof in PROOFS:
        claim(proof, operand(), operand())
    return values, answers


def recorded(function, hints):
    """What it gives for symbols, and each binding that passes its guards."""
    symbols = [LengthSymbol(f"n{at}", each) for at, each in enumerate(BOUNDS)]
    with Guards(dict(zip(symbols, hints, strict=True))).recording() as guards:
        result = function(*map(symbolic, symbols))
    bindings = {each: Binding(zip(symbols, each, strict=True)) for each in BINDINGS}
    return result, {values: each for values, each in bindings.items() if guards.admit(each)}


def admitted_by(seed):
    hints, claims = random.Random(-seed).choice(BINDINGS), []

    def claim(proof, a, b):
        if proof(a, b):
            claims.append((PROOFS[proof], a, b))

    result, admitted = recorded(lambda *lengths: traced(seed, lengths, claim), hints)
    assert hints in admitted, seed
    for values, binding in admitted.items():
        assert bound(result, binding) == traced(seed, values, lambda *_: None), (seed, values)
        assert all(holds(*bound(pair, binding)) for holds, *pair in claims), (seed, values)
    return len(admitted)


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.heavy)], ids=str
)
def test_every_binding_that_passes_the_guards_gives_the_answers_of_ints(seeds):
    share = sum(map(admitted_by, seeds)) / len(seeds) / len(BINDINGS)
    assert 0.3 < share < 0.9, "guards that fix every length would pass too, as none might"


def assert_slices_agree(seed):
    def sliced(n, m, k):
        rng = random.Random(seed)
        ends = [None, None, m, -m, k, k, k + 2, n - k, n // 2, 0, 1, -1, 3]
        return slice(*rng.choices(ends, k=2), rng.choice([None, None, 2, -1, -3, m, -m]))

    hints = random.Random(-seed).choice(BINDINGS)
    result, admitted = recorded(lambda n, m, k: span(sliced(n, m, k), n), hints)
    assert hints in admitted, seed
    for values, binding in admitted.items():
        first, count, step = bound(result, binding)
        expected = np.arange(values[0])[sliced(*values)]
        assert [first + at * step for at in range(count)] == expected.tolist(), (seed, values)
        assert count >= 0


def test_a_slice_with_symbolic_bounds_takes_what_numpy_takes():
    for seed in range(200):
        assert_slices_agree(seed)
