"""Each op's axis rule is true: cut the inputs as it allows, run the pieces, and rejoin them."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opyard import Spec
from opyard_service.ir.rules import Summed
from support.bound_calls import BoundCall
from support.ops_values import kind, ordinary
from support.ops_ways import OF_GRAPHS, OPS, SNAPSHOT


class Trial(BoundCall):
    def lengths(self, mapping):
        # Summed is a tuple, so it equals no axis.
        pairs = zip(self.inputs, self.rule.inputs, strict=True)
        return {
            x.shape[at]
            for x, mappings in pairs
            for at, each in enumerate(mappings)
            if each == mapping
        }

    def parts(self, length):
        """Up to three uneven parts, none of them empty."""
        cuts = self.rng.choice(np.arange(1, length), min(2, length - 1), replace=False)
        return [slice(*ends) for ends in itertools.pairwise([0, *sorted(cuts.tolist()), length])]

    def piece(self, mapping, part):
        return [
            x
            if x is None
            else x[(*(part if each == mapping else slice(None) for each in mappings), ...)]
            for x, mappings in zip(self.inputs, self.rule.inputs, strict=True)
        ]

    def check(self):
        """Gives how many cuts it tried."""
        ranks = [0 if x is None else x.ndim for x in self.inputs]
        assert [len(mappings) for mappings in self.rule.inputs] == ranks
        mappings = {mapping for each in self.rule.inputs for mapping in each} - {None}
        if self.rule.sized_by and not self.inputs:
            mappings = set(range(self.call.out.ndim))
        tried = 0
        for mapping in sorted(mappings, key=str):
            (length,) = self.lengths(mapping) or [self.call.out.shape[mapping]]
            if length > 1:
                (self.check_summed if isinstance(mapping, Summed) else self.check_kept)(
                    mapping, length
                )
                tried += 1
        for group in self.rule.linear:
            if all(kind(self.inputs[index].dtype) != "b" for index in group):
                self.check_linear(group)
        return tried

    def check_kept(self, axis, length):
        results, units = [], math.gcd(length, self.call.out.shape[axis])
        for unit in self.parts(units):
            part = slice(unit.start * length // units, unit.stop * length // units)
            shape = list(self.call.out.shape)
            shape[axis] = shape[axis] // units * (unit.stop - unit.start)
            resized = {self.rule.sized_by: shape} if self.rule.sized_by else {}
            results.append(self.run(self.piece(axis, part), **resized))
        self.agree([np.concat(each, axis) for each in zip(*results, strict=True)], self.whole)

    def check_summed(self, label, length):
        results = [self.run(self.piece(label, part)) for part in self.parts(length)]
        assert kind(self.call.out.dtype) != "b", "partial results in bool do not add up"
        self.agree([sum(each) for each in zip(*results, strict=True)], self.whole)

    def check_linear(self, group):
        others, mixed = list(self.inputs), list(self.inputs)
        for index in group:
            x = self.inputs[index]
            others[index] = ordinary(self.rng, x.shape, x.dtype)
            mixed[index] = np.asarray(3 * x + 2 * others[index])
        with np.errstate(invalid="ignore"):
            expected = [3 * a + 2 * b for a, b in zip(self.whole, self.run(others), strict=True)]
        self.agree(self.run(mixed), expected)

    def agree(self, actual, expected):
        for found, wanted in zip(actual, expected, strict=True):
            if kind(wanted.dtype) in "fc":
                np.testing.assert_allclose(found, wanted, 1e-12, 1e-12, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, strict=True)


def test_every_built_in_op_has_an_axis_rule():
    made_after_the_rules = {
        "fused",
        "to_host",
        "to_device",
        "arange_part",
        "update_at_integers",
        "gram",
    }
    never_cut = {"measure", "replanned"}  # each stands for shapes that depend on data
    without = {name for name, op in SNAPSHOT.ops.items() if op.axis_rule is None}
    assert without - OF_GRAPHS == made_after_the_rules | never_cut


@pytest.mark.parametrize("name", OPS)
def test_pieces_rejoin_to_the_whole(yard, name):
    dtype = next(
        np.dtype(x) for x in ("f8", "i8", "i1") if yard.has_kernel(name, dtype=np.dtype(x))
    )
    tried = sum(Trial(yard, name, *sample).check() for sample in OPS[name].sample_rule(dtype))
    by_position = name in ("arange", "update_at") or name.startswith("random_")
    by_position |= OPS[name].data_dependent
    assert tried or by_position, "a rule that allows no cut proves nothing"


@pytest.mark.parametrize("dtype", ["bool", "int8", "complex128"])
@pytest.mark.parametrize("name", ["sum", "matmul", "multiply", "conj"])
def test_sums_and_linearity_hold_for_other_kinds(yard, name, dtype):
    assert sum(Trial(yard, name, *each).check() for each in OPS[name].sample_rule(np.dtype(dtype)))


@settings(max_examples=60)
@given(st.lists(st.sampled_from([1, 2, 2, 3, 4]), min_size=1, max_size=5), st.data())
def test_the_rule_of_reshape_holds_for_any_regrouping(yard, factors, data):
    def regrouped(lengths):
        cuts = sorted(data.draw(st.lists(st.integers(0, len(lengths)), max_size=3)))
        return [math.prod(lengths[a:b]) for a, b in itertools.pairwise([0, *cuts, len(lengths)])]

    new = regrouped(data.draw(st.sampled_from([factors, factors[::-1]])))
    Trial(yard, "reshape", (Spec(regrouped(factors), "float64"), new), {}).check()


@settings(max_examples=60)
@given(arrays.array_shapes(min_side=1, max_side=4), st.data())
def test_the_rules_of_slices_hold_for_any_key(yard, shape, data):
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    key, x = key if isinstance(key, tuple) else (key,), Spec(shape, "float64")
    Trial(yard, "slice", (x, key), {}).check()
    region = np.empty(shape)[key].shape
    values = [data.draw(st.sampled_from([length, 1])) for length in region]
    values = values[data.draw(st.integers(0, len(values))) :]
    Trial(yard, "update_slice", (x, Spec(values, "float64"), key), {}).check()
