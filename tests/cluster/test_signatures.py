"""Every op of the registry gives on real workers what it gives on one device."""

import numpy as np
import pytest

from opyard_service.compiler.transforms.shard.signatures import signatures
from support.bound_calls import BoundCall
from support.ops_values import kind, ordinary
from support.ops_ways import OPS

pytestmark = pytest.mark.heavy

PLACEMENTS = [(2, 0), (0, 1, 2)]


class Case:
    """A call whose inputs lie in one way. With `output`, the plan may not convert them."""

    def __init__(self, bound, placement, sbps, output=None):
        self.bound, self.placement, self.sbps, self.output = bound, placement, sbps, output
        self.data = [self.parts(x, sbp) for x, sbp in zip(bound.inputs, sbps, strict=True)]

    def parts(self, x, sbp):
        if sbp != "P":
            return x
        others = [ordinary(self.bound.rng, x.shape, x.dtype) for _ in self.placement[1:]]
        return [np.asarray(x - sum(others)), *others]

    def traced(self, ops, data):
        inputs = [
            x if x is None else self.lying(ops, x, sbp)
            for x, sbp in zip(data, self.sbps, strict=True)
        ]
        outputs = self.bound.run(inputs)
        is_empty_sum = self.output == "P" and not self.bound.call.out.size  # it may be a fill
        if self.output is None or self.output.startswith("P(") or is_empty_sum:
            return outputs
        # Nothing converts into P, and a fill is made in the shards that are asked for.
        return [ops.to_sbp(each, self.output, self.placement) for each in outputs]

    def lying(self, ops, x, sbp):
        if sbp == "P":
            x = ops.join_shards(x, "P", self.placement)
        return ops.to_sbp(x, sbp, self.placement, fixed=self.output is not None)

    def check(self, outputs):
        for found, wanted in zip(outputs, self.bound.whole, strict=True):
            told = f"{self.bound.call}: {self.sbps} -> {self.output} on {self.placement}"
            if kind(wanted.dtype) in "fc":
                np.testing.assert_allclose(found, wanted, 1e-11, 1e-11, err_msg=told, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, err_msg=told, strict=True)


def declared(bound, placement):
    for inputs, (output, *_), *_ in signatures(bound.call, len(placement)):
        yield Case(bound, placement, list(map(str, inputs)), str(output))


def undeclared(bound, placement):
    """Each axis split, though it may be too short or one that the op mixes."""
    taken = {each for x in signatures(bound.call, len(placement)) for each in enumerate(x.inputs)}
    taken = {(at, str(sbp)) for at, sbp in taken}
    for at, x in enumerate(bound.inputs):
        for sbp in (f"S({axis})" for axis in range(np.ndim(x))):
            if (at, sbp) not in taken:
                sbps = ["B"] * len(bound.inputs)
                yield Case(bound, placement, [*sbps[:at], sbp, *sbps[at + 1 :]])


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.steers_sharding])
def test_each_signature_and_each_other_split_give_the_unsharded_result(yard, name):
    dtype = next(x for x in map(np.dtype, ("f8", "i8", "i1")) if yard.has_kernel(name, dtype=x))
    samples = [BoundCall(yard, name, *sample) for sample in OPS[name].sample_rule(dtype)]
    cases = [
        case
        for bound in samples
        for placement in PLACEMENTS
        for case in (*declared(bound, placement), *undeclared(bound, placement))
    ]
    sharded = yard.using(device="cluster", fuse=False)

    def program(data):
        return [case.traced(sharded.ops, own) for case, own in zip(cases, data, strict=True)]

    results = sharded.jit(program, out="numpy")([case.data for case in cases])
    for case, outputs in zip(cases, results, strict=True):
        case.check(outputs)
