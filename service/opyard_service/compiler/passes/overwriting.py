"""Which writes to a resident argument are made in its own memory, and what each one overwrites.

The argument's new value must come from it by updates alone, outside any loop or branch, and be
mostly the old one. Otherwise one copy is cheaper than saving what is overwritten.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.dtypes import INT64
from opyard._core.spec import Spec
from opyard_service.compiler.passes.own_elements import replaced_part
from opyard_service.compiler.passes.selection import Selected, Selection
from opyard_service.ir.program import Program, updated_input
from opyard_service.ir.strides import Strided
from opyard_service.ir.value import Value
from opyard_service.registry.launch import VECTOR_BYTES, View, outermost

_SAVING_BYTES = 2**15
"""About as many are copied in the time that saving takes for the smallest update."""


class Part(NamedTuple):
    """The elements of an array that an update replaces, or among which `indices` choose."""

    elements: Strided
    indices: Value | None = None

    def saved_bytes(self, spec: Spec) -> int:
        if self.indices:
            return self.indices.spec.size * (spec.dtype.itemsize + INT64.itemsize)
        return Spec(self.elements.shape, spec.dtype).nbytes


def overwritten_parts(
    selection: Selection, argument: Value, owners: Sequence[Value], idle: set[int]
) -> tuple[int, dict[int, Part]] | None:
    """For the memory that `owners` have in turn: the step that copies the argument there, and the
    part for each later step that writes there. None, if that copy must be made."""
    given, steps, ours = selection.arguments[argument], selection.steps, set(owners)
    if not given.device or argument.on_host or given.alignment < VECTOR_BYTES:
        return None
    writers = [
        at
        for at, (node, _, launch) in enumerate(steps)
        if at not in idle and not isinstance(launch.run, View)
        if any(selection.layout(value).owner in ours for value in node.outputs)
    ]
    if len(writers) < 2 or (copy := writers[0]) not in selection.moves:
        return None
    outer = {span.start for span in outermost(steps, range(len(steps)))}
    if argument not in dict(selection.proposals(copy)).values() or not outer.issuperset(writers):
        return None
    parts = {at: part for at in writers[1:] if (part := _part(steps[at]))}
    if len(parts) < len(writers) - 1:
        return None
    # Each saved element is read and written, and then written again by the update.
    cost = sum(2 * part.saved_bytes(argument.spec) + _SAVING_BYTES for part in parts.values())
    return (copy, parts) if cost <= argument.spec.nbytes else None


def _part(step: Selected) -> Part | None:
    node, kernel = step.node, step.choice.kernel
    if updated_input(node) is None or kernel is None or not kernel.is_built_in:
        return None
    body = node.call.attrs.get("body")
    if node.call.op.updates_at_offsets:
        return Part(Strided((node.call.out.size,), (1,)), node.inputs[1])
    part = replaced_part(body.nodes[-1] if isinstance(body, Program) else node)
    return None if part is None else Part(part)
