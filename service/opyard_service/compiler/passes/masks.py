"""Compute on `x[mask]` where it lies, with no gather, and no length to measure.

Binding a selection's node would already measure its length. So it is put off until something reads
it that is not elementwise, a reduction, or a write under the same mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import value_of, xp
from opyard._core.dtypes import BOOL
from opyard._core.errors import InvalidCall
from opyard._core.graph import Node
from opyard._core.lengths import are_equal, same
from opyard._core.spec import Shape
from opyard_service.compiler.passes.masked_reductions import REDUCTIONS
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.inspection import maker_of
from opyard_service.ir.replay import CallNode, Deferred, bound_now
from opyard_service.ir.rules import Map
from opyard_service.ir.value import Value
from opyard_service.ops.common import broadcast_axes, cast
from opyard_service.registry.op import Call, Op


@dataclass(eq=False)
class Selection(Deferred):
    """`whole[mask]`, where both have one shape. With no `whole`, it is the mask's flat indices."""

    mask: Value
    whole: Value | None
    gather: Callable[[], Sequence[Value]]
    gathered: Value | None = None

    def bound(self) -> Value:
        self.gathered = self.gathered or self.gather()[0]
        return self.gathered


def under_masks(call: CallNode, *, differentiates: bool) -> CallNode:
    """Under a gradient, no op is computed outside the mask, where its slope might be NaN."""

    def deferring(on: Builder, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        def gather() -> Sequence[Value]:
            return call(on, node, bound_now(args), {k: bound_now(v) for k, v in kwargs.items()})

        op, selections = on.snapshot.ops.get(node.op), _selections([*args, *kwargs.values()])
        if op is None or not (selections or op.name == "nonzero"):
            return gather()
        # A kernel that someone added must still get its op.
        if not all(each.is_built_in for each in on.snapshot.kernels.get(op.key, ())):
            return gather()
        attempt = _Attempt(on, call, node, gather, selections)
        try:
            made = on.fragment(Scope(node.name), attempt.of, op, args, kwargs, differentiates)
        except InvalidCall:  # it is raised again, with the shapes that the caller wrote
            return gather()
        arrays = (each.call for each in made.nodes if each.outputs[0].spec.shape)
        return gather() if not made.outputs or any(map(_can_fail, arrays)) else on.extend(made)

    return deferring


class _Attempt:
    """At one node. Each method gives no output if it declines."""

    def __init__(
        self,
        builder: Builder,
        call: CallNode,
        node: Node,
        gather: Callable[[], Sequence[Value]],
        selections: Sequence[Selection],
    ) -> None:
        self._builder, self._call, self._node = builder, call, node
        self._gather, self._selections = gather, selections

    def of(self, op: Op, args: list[Any], kwargs: dict[str, Any], differentiates: bool) -> Any:
        masks = [each.mask for each in self._selections]
        if len(set(map(self._builder.derivation, masks))) > 1:
            return ()
        match op.name, args:
            case "nonzero", [Value() as mask, None] if mask.spec.ndim == 1 and not kwargs:
                return self._indices(self._array(mask))
            case "take", [Value() as x, Selection(whole=None)] if kwargs == {"axis": 0}:
                return self._taken(self._array(x))
            case "update_at", [Value() as x, Selection(whole=None), values] if not kwargs:
                return self._updated(self._array(x), values)
            case "zeros_like", [Selection(whole=None)] if kwargs.get("dtype"):
                return self._bound_on(masks[:1], kwargs)
            case "update_slice", [Selection(), _, []]:
                return self._elementwise(args, kwargs)
            case name, [Selection(whole=Value() as whole)] if name in REDUCTIONS:
                return self._reduced(self._array(whole), kwargs) if len(masks) == 1 else ()
        is_elementwise = getattr(op.axis_rule, "func", op.axis_rule) is broadcast_axes
        if not is_elementwise or op.has_stream or differentiates:
            return ()
        return self._elementwise(args, kwargs)

    @property
    def _mask(self) -> Array:
        return self._array(self._selections[0].mask)

    def _array(self, value: Value) -> Array:
        return Array(self._builder, value)

    def _indices(self, mask: Array) -> Any:
        if not mask.size > 1:
            return ()
        reshaped = maker_of(mask, "reshape")
        grid = cast(reshaped.inputs[0] if reshaped else mask, BOOL)
        return [Selection(value_of(grid), None, self._gather)]

    def _taken(self, x: Array) -> Any:
        """A selection of whole rows is still gathered, since it may skip most of the memory."""
        if x.ndim != 1 or x.size != self._mask.size:
            return ()
        whole = cast(_in_shape(x, self._mask.shape), x.dtype)
        return [Selection(self._selections[0].mask, value_of(whole), self._gather)]

    def _elementwise(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not all(map(_is_number_or_selected, (*args, *kwargs.values()))):
            return ()
        named = {name: _whole(each) for name, each in kwargs.items()}
        return self._bound_on(list(map(_whole, args)), named)

    def _bound_on(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        (whole,) = self._call(self._builder, self._node, args, kwargs)
        return [Selection(self._selections[0].mask, whole, self._gather)]

    def _updated(self, x: Array, values: Any) -> Any:
        if not (isinstance(values, Selection) and values.whole) or x.size != self._mask.size:
            return ()
        new, old = cast(self._array(values.whole), x.dtype), _in_shape(x, self._mask.shape)
        return [value_of(_in_shape(xp.where(self._mask, new, old), x.shape))]

    def _reduced(self, whole: Array, attributes: dict[str, Any]) -> Any:
        name = self._node.op
        of_all = xp[name](xp.reshape(whole, whole.size), **attributes)
        if not (maker := maker_of(of_all, name)) or of_all.size != 1:
            return ()
        found = REDUCTIONS[name](cast(whole, maker.inputs[0].dtype), self._mask, **maker.attrs)
        if found is None:
            return ()
        return [value_of(xp.reshape(cast(found, of_all.dtype), of_all.shape))]


def _selections(arguments: Sequence[Any]) -> list[Selection]:
    return [each for each in arguments if isinstance(each, Selection)]


def _whole(argument: Any) -> Any:
    return argument.whole if isinstance(argument, Selection) else argument


def _is_number_or_selected(argument: Any) -> bool:
    if isinstance(argument, Selection):
        return argument.whole is not None
    return not (argument.spec.shape if isinstance(argument, Value) else _has_items(argument))


def _has_items(argument: Any) -> bool:
    return isinstance(argument, list) and bool(argument)


def _can_fail(call: Call) -> bool:
    """It might for an element that is not selected."""
    return isinstance(call.loop, Map) and call.loop.fault is not None


def _in_shape(x: Array, shape: Shape) -> Any:
    """A reshape would keep the ops on its two sides out of one nest."""
    if same(x.shape, shape):
        return x
    if reshaped := maker_of(x, "reshape"):
        (source,) = reshaped.inputs
        if source.ndim == len(shape) and all(map(are_equal, source.shape, shape)):
            return source
    return xp.reshape(x, shape)
