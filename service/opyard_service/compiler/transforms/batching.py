"""Follow an axis through the ops' axis rules, and make it several times as long."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._core.errors import Error, Rejected
from opyard._core.spec import Shape, Spec
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite
from opyard_service.ir.value import Value
from opyard_service.ir.verify import verified
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector


class Widened(NamedTuple):
    program: Program
    axes: Sequence[int | None]
    """Along which each output joins the pieces' outputs. None is one that all the pieces share."""


class Blocked(Rejected):
    """The axis does not pass through a node."""

    def __init__(self, node: Node, axes: Mapping[int, int], why: str) -> None:
        self.node, self.name = node, node.label or node.origin
        super().__init__(f"The node {self.name!r}, {node.call}, {why}.")
        self.axes = axes
        """The followed axis of each input that has it, by position."""


def widen_batch(
    program: Program, inputs: Collection[Value], count: int, selector: Selector
) -> Widened:
    """The program for `count` pieces, joined along axis 0 of `inputs`, that share all else."""
    widening = _Widening(count, selector)
    given = {value: widening.follow(value, 0) for value in inputs}
    longer = rewrite(program.substituted(given), widening.rule)
    return Widened(
        verified(longer, "batching"), [widening.axes.get(value) for value in longer.outputs]
    )


class _Passage(NamedTuple):
    """A way through a node."""

    call: Call
    input_axes: Mapping[int, int]
    output_axis: int


class _Widening:
    def __init__(self, count: int, selector: Selector) -> None:
        self._count, self._selector = count, selector
        self._passages: dict[Hashable, _Passage] = {}
        self.axes: dict[Value, int] = {}
        """The followed axis of each value that has been made longer."""
        self._originals: dict[Value, Value] = {}

    def follow(self, value: Value, axis: int) -> Value:
        self.axes[longer := replace(value, spec=self._scaled(value.spec, axis))] = axis
        self._originals[longer] = value
        return longer

    def rule(self, node: Node) -> Fragment | None:
        axes = {at: self.axes[v] for at, v in enumerate(node.inputs) if v and v in self.axes}
        if not axes:
            return None
        key = (node.call, node.on_host, *axes.items())
        if key not in self._passages:
            self._passages[key] = self._passage(node.rewired(self._originals), axes)
        call, input_axes, output_axis = self._passages[key]
        inputs, nodes = list(node.inputs), list[Node]()
        for at, axis in input_axes.items():
            if at not in axes and (shared := inputs[at]):
                nodes += self._repeated(shared, axis, node)
                (inputs[at],) = nodes[-1].outputs
        outputs = [self.follow(value, output_axis) for value in node.outputs]
        return Fragment([*nodes, replace(node, call=call, inputs=inputs, outputs=outputs)], outputs)

    def _passage(self, node: Node, axes: dict[int, int]) -> _Passage:
        call = node.call
        if call.axes is None:
            raise Blocked(node, axes, "has no axis rule")
        found = self._proven(call, axes) or self._proven(call, _companions(call, axes) | axes)
        if found is None:
            raise Blocked(node, axes, "does not keep the rows apart")
        before, after = map(self._selector.at(node).choose, (call, found.call))
        if after.kernel is None or (before.claims and after.kernel is not before.kernel):
            raise Blocked(node, axes, "has a kernel that would not take more rows")
        return found

    def _proven(self, call: Call, axes: Mapping[int, int]) -> _Passage | None:
        """The longer call, if its own rule says that it can be cut into calls like this one.

        The shorter call's rule would prove nothing, since its axis often has a length of 1.
        """
        assert call.axes is not None
        sized_by, wanted = call.axes.sized_by, set(axes.items())
        for axis in range(min(spec.ndim for spec in call.outputs)):
            with contextlib.suppress(Error):
                inputs = [
                    self._scaled(call[at], axes[at]) if at in axes else spec
                    for at, spec in enumerate(call.inputs)
                ]
                outputs = tuple(self._scaled(spec, axis) for spec in call.outputs)
                attrs = call.attrs | ({sized_by: outputs[0].shape} if sized_by else {})
                longer = Call(call.op, inputs, attrs, call.scalars)
                rule = longer.axes if longer.outputs == outputs else None
                if rule and set(rule.having(axis)) == wanted:
                    return _Passage(longer, axes, axis)
        return None

    def _repeated(self, value: Value, axis: int, reader: Node) -> Iterator[Node]:
        """A shared value, once for each piece."""
        before, after = value.spec.shape[:axis], value.spec.shape[axis:]
        views: Sequence[tuple[str, Shape]] = (
            ("reshape", (*before, 1, *after)),
            ("broadcast_to", (*before, self._count, *after)),
            ("reshape", self._scaled(value.spec, axis).shape),
        )
        name = f"{value.name}.repeated"
        for op, shape in views:
            call = Call(self._selector.snapshot.ops[op], [value.spec], {"shape": shape})
            source, value = value, Value(name, call.out)
            yield replace(reader, call=call, inputs=[source], outputs=[value])

    def _scaled(self, spec: Spec, axis: int) -> Spec:
        shape = [n * self._count if at == axis else n for at, n in enumerate(spec.shape)]
        return Spec(shape, spec.dtype, weak=spec.weak)


def _companions(call: Call, axes: Mapping[int, int]) -> dict[int, int]:
    """The axes of shared inputs that run beside the followed one, as a table of positions does.

    An input that is larger than the result would cost more to repeat than widening saves.
    """
    assert call.axes is not None
    first, axis = next(iter(axes.items()))
    mapping = call.axes.inputs[first][axis]
    beside = call.axes.having(mapping) if isinstance(mapping, int) else ()
    return {at: axis for at, axis in beside if at not in axes and call[at].size <= call.out.size}
