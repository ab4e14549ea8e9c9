"""How a node runs on some of a batch's rows, according to its axis rule."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from opyard._core.errors import Error
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import MIXED, AxisMapping, Summed
from opyard_service.registry.op import Call, Op

_RESHAPES = ("reshape", "squeeze")


class Cut(NamedTuple):
    """Where a batch's rows lie in a value. After a reshape, `axis` may run through all of them
    `turns` times, and stay on each for several steps."""

    axis: int
    turns: int = 1


class Passage(NamedTuple):
    """A way for the rows through a node."""

    calls: Mapping[int, Call]
    """By the number of rows."""
    inputs: Mapping[int, Cut]
    """By position. Every piece needs all of the other inputs."""
    output: Cut | None
    combined_by: str = "add"
    """Where the output has no rows, the elementwise op that makes it from the pieces' outputs."""
    partials: Sequence[int] = ()
    """The inputs that are sums over the rows, of which each piece brings its share. Any other is
    added by the first piece alone."""


class Cutter:
    """Cuts a batch of `rows` into pieces, each of which has one of `sizes`."""

    def __init__(self, rows: int, sizes: Collection[int], reshape: Op) -> None:
        self._rows, self._sizes, self._reshape = rows, sizes, reshape

    def forwards(self, call: Call, given: Mapping[int, Cut]) -> Passage | None:
        """From the inputs that have the rows, by position. None if the call mixes rows."""
        first, cut = next(iter(given.items()))
        if call.op.key in _RESHAPES:
            moved = self._reshaped(cut, call[0].shape, call.out.shape)
            return moved and self._passage(call, given, moved)
        if call.axes is None:
            return None
        mapping = call.axes.inputs[first][cut.axis]
        if mapping is MIXED:
            by = call.axes.combined_by
            return self._passage(call, given, None, by) if by else None
        inputs = _having(call, mapping, cut.turns)
        if not given.items() <= inputs.items():
            return None
        output = None if isinstance(mapping, Summed) else Cut(mapping, cut.turns)
        return self._passage(call, inputs, output)

    def backwards(self, call: Call, output: Cut) -> Passage | None:
        """To a part of the output. None if the call cannot make that alone."""
        if call.op.key in _RESHAPES:
            moved = self._reshaped(output, call.out.shape, call[0].shape)
            return moved and self._passage(call, {0: moved}, output)
        if call.axes is None:
            return None
        inputs = _having(call, *output)
        # Only a fill or a broadcast is the same all along an axis that it has from no input.
        is_even = not call.given or call.op.view
        return self._passage(call, inputs, output) if inputs or is_even else None

    def of_partials(self, call: Call, partials: Sequence[int]) -> Passage | None:
        """Parts of sums are added within each piece. So a weight that is used many times, as in a
        recurrent network, has one total and not one for each use."""
        adds = call.op.key == "add" and call[0] == call[1]
        if not (partials and (adds or call.op.view)):
            return None
        return Passage(dict.fromkeys(self._sizes, call), {}, None, partials=partials)

    def _piece(self, spec: Spec, cut: Cut, size: int) -> Spec:
        shape = list(spec.shape)
        shape[cut.axis] = shape[cut.axis] // self._rows * size
        return Spec(shape, spec.dtype, weak=spec.weak)

    def _passage(
        self, call: Call, inputs: Mapping[int, Cut], output: Cut | None, combined_by: str = "add"
    ) -> Passage | None:
        """The calls are checked, since a rule says nothing of a length that no input gives."""
        if any(call[at].shape[cut.axis] % (self._rows * cut.turns) for at, cut in inputs.items()):
            return None
        calls = {}
        for size in self._sizes:
            specs = [
                self._piece(call[at], inputs[at], size) if at in inputs else spec
                for at, spec in enumerate(call.inputs)
            ]
            outputs = tuple(self._piece(x, output, size) if output else x for x in call.outputs)
            with contextlib.suppress(Error):
                if (smaller := self._resized(call, specs, outputs[0].shape)).outputs == outputs:
                    calls[size] = smaller
        return (
            Passage(calls, inputs, output, combined_by) if calls.keys() >= {*self._sizes} else None
        )

    def _resized(self, call: Call, inputs: list[Spec | None], shape: Shape) -> Call:
        if call.op.key in _RESHAPES:  # a squeeze would take the axis from a piece of one row
            return Call(self._reshape, inputs, {"shape": shape})
        sized_by = call.axes and call.axes.sized_by
        attrs = call.attrs | ({sized_by: shape} if sized_by else {})
        return Call(call.op, inputs, attrs, call.scalars)

    def _reshaped(self, cut: Cut, old: Shape, new: Shape) -> Cut | None:
        """The axis rule would lose rows that come to lie behind another axis, as in time-major
        sequences that are flattened for a matmul."""
        turns = math.prod(old[: cut.axis]) * cut.turns
        for axis, length in enumerate(new if math.prod(new) else ()):
            if length % (turns * self._rows) == 0:
                return Cut(axis, turns)
            if turns % length:
                break
            turns //= length
        return None


def _having(call: Call, mapping: AxisMapping, turns: int) -> dict[int, Cut]:
    assert call.axes is not None
    return {at: Cut(axis, turns) for at, axis in call.axes.having(mapping)}
