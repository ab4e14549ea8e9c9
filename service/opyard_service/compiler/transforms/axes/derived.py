"""An axis rule for a call whose op has only an expander, as a registered op does."""

import contextlib

from opyard._core.errors import Error
from opyard._core.lengths import GUARDS, Binding, Guards, Interval, LengthSymbol, hint, symbolic
from opyard._core.spec import Spec
from opyard_service.compiler.transforms.axes.passages import Batch, Cut, Part, Parts
from opyard_service.compiler.transforms.axes.walk import Walk
from opyard_service.ir.binding import symbols_of
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import Node, Program
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot

_MANY_ROWS = 2**20


def expansion_of(call: Call, snapshot: Snapshot) -> Program | None:
    """On inputs of its own, which are all distinct and none constant."""
    if call.op.key not in snapshot.expanders:
        return None
    inputs = [Value("", spec) if spec else None for spec in call.inputs]
    with contextlib.suppress(Error):
        alone = Node(None, call, inputs, [Value("", spec) for spec in call.outputs])
        return Program(list(alone.reads), *Builder(snapshot).expansion(alone))
    return None


def gets_axis_rule(call: Call, snapshot: Snapshot) -> bool:
    """With no rule of its own, the call gets one if some axis passes through all its expansion."""
    if call.axes is not None:
        return True
    if (expansion := expansion_of(call, snapshot)) is None:
        return False
    mappings: list[list[AxisMapping]] = [[MIXED] * (x.ndim if x else 0) for x in call.inputs]
    of_given = [own for own, spec in zip(mappings, call.inputs, strict=True) if spec]
    for axis in range(min(spec.ndim for spec in call.outputs)):
        if any(cuts := _cuts(expansion, axis)) and _ignores_length(call, cuts, expansion, snapshot):
            for own, cut in zip(of_given, cuts, strict=True):
                if isinstance(cut, Cut):
                    own[cut.axis] = axis
    if all(mapping is MIXED for own in mappings for mapping in own):
        return False
    call.axes = AxisRule(tuple(map(tuple, mappings)))
    return True


def _cuts(expansion: Program, axis: int) -> Parts:
    """Where the inputs must be cut for the outputs to be, if nothing else must. The kernel gets
    only its inputs, so no constant, fill or attribute may run along the axis."""
    batch = Batch(expansion.outputs[0].spec.shape[axis] or 1, ())
    inputs, outputs = (None,) * len(expansion.inputs), (Cut(axis),) * len(expansion.outputs)
    walk = Walk.of(batch, expansion, inputs, outputs)
    from_inputs = set(expansion.inputs)
    for node, found in walk.passages.items():
        if found and node.call.given and node.call.axes and not node.call.axes.sized_by:
            from_inputs.update(node.outputs)
    if any(any(x) and (len(x) > 1 or v not in from_inputs) for v, x in walk.wanted.items()):
        return ()
    return tuple(next(iter(walk.wanted[value]), None) for value in expansion.inputs)


def _ignores_length(call: Call, cuts: Parts, expansion: Program, snapshot: Snapshot) -> bool:
    """Whether it expands alike for any number of rows, as `x / len(x)` does not."""
    rows, given = LengthSymbol("rows", Interval(2)), iter(cuts)
    pairs = zip(call.given, cuts, strict=True)
    length = max(hint(spec.shape[cut.axis]) for spec, cut in pairs if isinstance(cut, Cut))
    hints = {
        each: n for each, n in GUARDS.get(Guards()).hints.items() if type(each) is LengthSymbol
    }
    with Guards({**hints, rows: max(length, 2)}).recording() as guards:
        inputs = [spec and _with_rows(spec, next(given), symbolic(rows)) for spec in call.inputs]
        general = expansion_of(Call(call.op, inputs, call.attrs), snapshot)
    if general is None or _ops(general) != _ops(expansion):
        return False
    return not any(rows in symbols_of(_settings(node)) for node in general.all_nodes()) and all(
        guards.admit(Binding({**hints, rows: n})) for n in (2, 3, _MANY_ROWS)
    )


def _with_rows(spec: Spec, cut: Part, rows: int) -> Spec:
    if not isinstance(cut, Cut):
        return spec
    return Spec((*spec.shape[: cut.axis], rows, *spec.shape[cut.axis + 1 :]), spec.dtype)


def _ops(program: Program) -> list[str]:
    return [node.call.op.key for node in program.all_nodes()]


def _settings(node: Node) -> list[object]:
    """Its constants, and the attributes that say more than its result's shape."""
    call = node.call
    constants = [value for value in node.reads if value.constant is not None]
    return [*constants, *(each for name, each in call.attrs.items() if name != "shape")]
