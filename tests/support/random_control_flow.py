"""Random ONNX models of nested loops and branches.

Each takes `x`, of shape [n, 3], and a `count` of steps. Every value in a pool has the shape of `x`.
"""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support.random_nodes import floats, pick

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def draw(rng, depth):
    graph = _Graph(rng, (f"v{at}" for at in itertools.count()), ["x"], ["count"])
    results = [graph.value(depth), graph.value(depth)]
    inputs = [_declared("x", FLOAT, ["n", 3]), _declared("count", INT64, [])]
    proto = graph.finished(inputs, results)
    return helper.make_model(proto, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def _declared(name, dtype=FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


class _Graph:
    def __init__(self, rng, names, pool, counts):
        """`pool` and `counts` name the values and the small integers that it may read."""
        self.rng, self.names, self.pool, self.counts = rng, names, pool, counts
        self.nodes, self.stored = [], []

    def inner(self, *pool, counts=()):
        return _Graph(self.rng, self.names, [*self.pool, *pool], [*self.counts, *counts])

    def finished(self, inputs, results, shapes=()):
        """ONNX Runtime needs `shapes` of a Scan's results."""
        names = [self.add("Identity", x) for x in results]
        outputs = [_declared(name, FLOAT, x) for name, x in zip(names, shapes, strict=False)]
        outputs += map(helper.make_empty_tensor_value_info, names[len(shapes) :])
        return helper.make_graph(self.nodes, next(self.names), inputs, outputs, self.stored)

    def fresh(self, count):
        return list(itertools.islice(self.names, count))

    def add(self, op_type, *inputs, outputs=None, **attributes):
        """An input that is no name becomes an initializer of this graph."""
        names = self.fresh(outputs or 1)
        given = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, given, names, **attributes))
        return names if outputs else names[0]

    def constant(self, values):
        self.stored.append(numpy_helper.from_array(np.asarray(values), next(self.names)))
        return self.stored[-1].name

    def any(self):
        """The newest most often, so that few nodes are dead."""
        return pick(self.rng, *self.pool, *self.pool[-1:] * 3)

    def total(self, x):
        return self.add("ReduceSum", x, keepdims=0)

    def flag(self):
        if self.rng.random() < 0.3:
            return self.add("Less", pick(self.rng, *self.counts), 2)
        return self.add("Greater", self.total(self.any()), floats(self.rng))

    def value(self, depth):
        makers = [self.branch, self.loop, self.loop, self.scan] * bool(depth)
        made = pick(self.rng, *makers)(depth - 1) if makers else self.arithmetic()
        self.pool.append(self.add("Tanh", made))
        return self.pool[-1]

    def arithmetic(self):
        if self.rng.random() < 0.3:
            return self.add("MatMul", self.any(), floats(self.rng, 3, 3) / 2)
        other = pick(self.rng, self.any(), self.add("Cast", self.counts[-1], to=FLOAT))
        return self.add(pick(self.rng, "Add", "Sub", "Mul"), self.any(), other)

    def result(self, depth):
        """A new value, or one that passes through."""
        is_new = self.rng.random() < 0.8
        return self.value(pick(self.rng, 0, depth, depth)) if is_new else self.any()

    def mixed(self, *values):
        """Of the shape of the first, and dependent on all."""
        first, *others = values
        totals = (self.add("Mul", self.total(x), np.float32(0.05)) for x in others)
        return self.add("Sum", first, *totals)

    def branch(self, depth):
        def arm(length):
            graph = self.inner()
            return graph.finished(
                [], [graph.result(depth), graph.constant(floats(self.rng, length))]
            )

        arms = {"then_branch": arm(2), "else_branch": arm(pick(self.rng, 2, 2, 2, 3))}
        return self.mixed(*self.add("If", self.flag(), outputs=2, **arms))

    def loop(self, depth):
        """Its third carried value is a history: a tensor that grows, or a sequence, or nothing."""
        counter, flag, a, b, history = self.fresh(5)
        graph, kind = self.inner(a, b, counts=[counter]), pick(self.rng, "", "", "tensor", "list")
        new, count = graph.result(depth), pick(self.rng, "", *self.counts, 0, 1, 3)
        goes_on = pick(self.rng, flag, flag, graph.flag())
        if count == "":
            goes_on = graph.add("And", goes_on, graph.add("Less", counter, 2))
        inputs = [_declared(counter, INT64, []), _declared(flag, BOOL, []), *map(_declared, (a, b))]
        results, first = [goes_on, new, pick(self.rng, a, b, new)], [self.any(), self.any()]
        if kind == "tensor":
            inputs.append(_declared(history))
            results.append(graph.add("Concat", history, new, axis=pick(self.rng, 0, -2)))
            first.append(self.any())
        elif kind == "list":
            inputs.append(helper.make_tensor_sequence_value_info(history, FLOAT, None))
            results.append(graph.add("SequenceInsert", history, new))
            first.append(self.add("SequenceConstruct", self.any()))
        results += [graph.total(graph.any())] * pick(self.rng, 0, 1)
        body, begins = graph.finished(inputs, results), pick(self.rng, "", True, self.flag())
        found = self.add("Loop", count, begins, *first, outputs=len(results) - 1, body=body)
        if kind == "list":
            found[2] = self.add("ConcatFromSequence", found[2], axis=1)
        return self.mixed(*found)

    def scan(self, depth):
        """Along the columns of a value."""
        state, column = self.fresh(2)
        graph = self.inner(state)
        graph.pool.append(graph.add("Add", state, graph.add("Unsqueeze", column, [1])))
        results = [graph.result(depth), graph.add("ReduceMax", graph.any(), [1], keepdims=0)]
        found = self.add(
            "Scan",
            self.any(),
            self.any(),
            outputs=2,
            body=graph.finished([_declared(state), _declared(column)], results, [["n", 3], ["n"]]),
            num_scan_inputs=1,
            scan_input_axes=[1],
            scan_output_axes=[1],
            scan_input_directions=[pick(self.rng, 0, 1)],
            scan_output_directions=[pick(self.rng, 0, 1)],
        )
        return self.add("Sub", *found)
