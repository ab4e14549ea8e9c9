"""A call as an op's rules see it."""

import numpy as np

from opyard import Spec
from opyard._core.wire.literals import as_literal
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.value import Value
from support.ops_values import filled, ordinary, several
from support.ops_ways import OPS, SNAPSHOT


class BoundCall:
    """Bound, promoted, with data for each input, and with its result on one device."""

    def __init__(self, yard, name, args, kwargs):
        self.rng = np.random.default_rng(0)
        data, builder = {}, Builder(SNAPSHOT)

        def tensor(given, _):
            if not isinstance(given, np.ndarray):
                return given
            data[value := Value(f"in{len(data)}/out", Spec.of(given))] = given
            return value

        given = OPS[name].schema.convert(*filled((args, kwargs), ordinary), tensor, as_literal)
        *casts, node = builder.fragment(Scope(), builder.call, name, *given).nodes
        for cast in casts:
            data[cast.outputs[0]] = data[cast.inputs[0]].astype(cast.call.out.dtype)
        self.function, self.call, self.rule = yard.ops[name], node.call, node.call.axes
        self.inputs = [value and data.get(value, value.constant) for value in node.inputs]
        self.whole = self.run(self.inputs)

    def run(self, inputs, **changed):
        return several(self.function(*self.call.op.arrange(inputs), **self.call.attrs | changed))
