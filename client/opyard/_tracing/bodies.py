"""Tracing a function once, for any shape, as the body of an op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from opyard._array.array import Array
from opyard._array.number import Number
from opyard._array.symbol import Symbol, is_number, value_of, xp
from opyard._client.calls import Caller
from opyard._core.cache import Cache
from opyard._core.dlpack import is_foreign
from opyard._core.errors import InvalidType
from opyard._core.graph import AttributeRef, Node, Ref
from opyard._core.spec import Spec
from opyard._core.wire.graphs import encode_graph
from opyard._core.wire.literals import as_literal
from opyard._tracing.captures import Capture
from opyard._tracing.frontend.calls.native import current
from opyard._tracing.frontend.context import Context, NeedsInput
from opyard._tracing.frontend.evaluation import evaluate
from opyard._tracing.frontend.state.undo_log import changed_by
from opyard._tracing.lengths import Lengths
from opyard._tracing.lines import users_line
from opyard._tracing.trace import Trace

_INPUT_IS_READ_ONLY = (
    "The body of an op cannot write to its inputs. Write `a = a + b` for `a += b`."
)
_CAPTURE_IS_READ_ONLY = "The body of an op cannot write to an array that it captures."
_UNREAD = Spec((), bool)
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_TESTS = ("isnan", "isinf", "isfinite", "signbit", "any", "all")
_PREDICATES = {*_COMPARISONS, *_TESTS, *(f"logical_{x}" for x in ("and", "or", "xor", "not"))}
"""These give bools whatever they take, so an index that one gave is a mask."""
_ON_MASKS = {f"bitwise_{x}" for x in ("and", "or", "xor", "invert")}


class Parameter(Number):
    """Stands for an attribute, whose value comes with each call."""

    __slots__ = ("_type",)
    __hash__ = None

    def __init__(self, trace: Trace, name: str, default: Any) -> None:
        super().__init__(trace, AttributeRef(name))
        self._type = type(default)

    def _stored(self, action: str, advice: str = "") -> NoReturn:
        raise InvalidType(
            f"{action} needs the value of the attribute {self._value.name}, which comes only with "
            "each call. Pass it to ops, compute with it, or choose with np.where. To fix its "
            "value now, capture it in place of taking it as a parameter."
        )

    def __eq__(self, other: object) -> Any:
        return self._stored("Comparing") if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return self._stored("Comparing") if isinstance(other, str) else super().__ne__(other)

    def __repr__(self) -> str:
        return f"<the attribute {self._value.name}>"


def _refuse(*_: Any) -> NoReturn:
    raise InvalidType(
        f"{users_line()}: This reads a shape or a dtype, by itself or inside NumPy. The body of an "
        "op is traced once, for any shape. Read one length at a time, as x.shape[-1] does; count "
        "axes from the end; and use keepdims, mean, reshape(-1), @ and `a = a + b`. Or use "
        "yard.jit."
    )


class _Items:
    """A tuple of unknown length, such as a shape. Only one item at a time can be read."""

    def __init__(self, item: Callable[[int], Array]) -> None:
        self._item = item

    def __getitem__(self, at: Any) -> Array:
        return self._item(at) if type(at) in (int, Parameter) else _refuse()

    __iter__ = __len__ = __index__ = __eq__ = __add__ = __radd__ = __mul__ = __repr__ = _refuse
    __hash__ = None  # type: ignore[assignment]


class _UnknownSpec:
    def __init__(self, shape: _Items) -> None:
        self.shape = shape

    __getattr__ = __repr__ = _refuse


class _Shapeless(Trace):
    has_specs = False

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller, Cache(0), Lengths())
        self._masks: set[Ref] = set()

    def infer(self, value: Any) -> Any:
        def length(axis: int) -> Number:
            return Number(self, value_of(xp.length(Array(self, value), axis)))

        return _UnknownSpec(_Items(length))

    def emit(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op == "boolean_mask":  # a function of the server's that is no op, and so has no schema
            return Array(self, Ref(self._call(op, list(map(self.tensor, args)), {}).name))
        if op == "nonzero":
            name = self._record(op, args, kwargs).name
            return _Items(lambda at: Array(self, Ref(name, f"out_{at}")) if at >= 0 else _refuse())
        result = super().emit(op, args, kwargs)
        if op in _PREDICATES or (op in _ON_MASKS and all(map(self._is_of_bools, args))):
            self._masks.add(value_of(result))
        return result

    def fresh_input(self, spec: Spec, supply: Callable[[], Any]) -> NoReturn:
        raise InvalidType(
            "The body of an op cannot draw from a generator. Take a seed as an input, and use "
            "yard.ops.random_normal or its kin."
        )

    def is_mask(self, value: Any) -> bool:
        return value in self._masks

    def _is_of_bools(self, given: Any) -> bool:
        return isinstance(given, Symbol) and self.is_mask(value_of(given))

    def assign(self, root: Symbol, new: Symbol) -> None:
        if root._backend is not self:
            raise InvalidType(_CAPTURE_IS_READ_ONLY)
        super().assign(root, new)

    def spec(self, value: Any) -> Spec:
        return Spec((), bool, weak=is_number(value))

    def is_attribute(self, value: Symbol) -> bool:
        return True

    def variadic_outputs(self, node: Node) -> list[str]:
        if node.op == "gradient":
            return self.caller.mirror.schema(node.op).output_names(len(node.args[1]))
        sections = node.kwargs.get("sections", node.args[1] if len(node.args) > 1 else None)
        if node.op != "split" or not isinstance(sections, int | list):
            _refuse()
        count = sections if isinstance(sections, int) else len(sections) + 1
        return self.caller.mirror.schema(node.op).output_names(count)


class Body:
    """`declaration` is what the server needs. The arrays that it names live as long as this."""

    def __init__(
        self, caller: Caller, function: Callable[..., Any], attrs: Mapping[str, Any]
    ) -> None:
        parameters = inspect.signature(function).parameters.values()
        inputs = [each for each in parameters if _is_input(each, attrs)]
        weights = {p.name: p.default for p in parameters if _is_weight(p, attrs)}
        others = (p for p in parameters if not _is_input(p, attrs) and p.name not in weights)
        defaults = {each.name: _default(each, attrs) for each in others}

        def run(context: Context) -> Trace:
            trace = context.trace
            given = weights | {name: Parameter(trace, name, x) for name, x in defaults.items()}
            for each in inputs:
                ref = trace.argument(_UNREAD)
                given[each.name] = Array(trace, ref, read_only=_INPUT_IS_READ_ONLY)
            by_position = [given.pop(p.name) for p in parameters if p.kind == p.POSITIONAL_ONLY]
            for each in _outputs(current(context, context.call(function, *by_position, **given))):
                # A node must stand behind each output, even one that is just an attribute.
                trace.result(+each if isinstance(each, Parameter) else each)
            for place in changed_by(context.undo_log.outermost):
                raise InvalidType(
                    f"{context.undo_log.outermost.lines[place]}: The body of an op cannot change "
                    f"{place}, which is outside it. Return the value, or use yard.jit."
                )
            return trace

        try:
            self._trace = trace = evaluate(function, lambda: _Shapeless(caller), run)
        except NeedsInput:
            raise InvalidType(_CAPTURE_IS_READ_ONLY) from None
        ids = {
            ref.node: held.id_on("cpu") if isinstance(held, Capture) else held.id
            for held, ref in trace.captured.items()
        }
        self.declaration: dict[str, Any] = {
            "body": encode_graph(trace.graph(ids)),
            "inputs": [each.name for each in inputs],
            "attrs": {name: as_literal(value) for name, value in (defaults | dict(attrs)).items()},
            "doc": inspect.getdoc(function) or "" if inspect.isroutine(function) else "",
        }


def _is_input(parameter: inspect.Parameter, attrs: Mapping[str, Any]) -> bool:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise InvalidType(f"The body of an op names each parameter, and cannot take {parameter}.")
    is_positional = parameter.kind != parameter.KEYWORD_ONLY
    return is_positional and parameter.default is parameter.empty and parameter.name not in attrs


def _is_weight(parameter: inspect.Parameter, attrs: Mapping[str, Any]) -> bool:
    """As in `lambda x, w=W`, or what `functools.partial` makes of a keyword."""
    is_array = isinstance(parameter.default, np.ndarray | Symbol) or is_foreign(parameter.default)
    return is_array and parameter.name not in attrs


def _default(parameter: inspect.Parameter, attrs: Mapping[str, Any]) -> Any:
    default = attrs.get(parameter.name, parameter.default)
    if default is parameter.empty or default is None or isinstance(default, np.ndarray | Symbol):
        raise InvalidType(
            f"{parameter.name} would be an attribute, which takes its type from its default. "
            "Give it a bool, a number, a string or a list of numbers. An input has no default."
        )
    is_float = parameter.annotation in (float, "float") and type(default) is int
    return float(default) if is_float else default


def _outputs(result: Any) -> Sequence[Any]:
    outputs = result if isinstance(result, tuple | list) else [result]
    for each in outputs or [result]:
        if not (isinstance(each, Symbol) or hasattr(each, "dtype")):
            raise InvalidType(
                "The body of an op returns an array or one flat tuple of them, "
                f"not a {type(each).__name__} in place of an array."
            )
    return outputs
