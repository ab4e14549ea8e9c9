"""Typed parameters, read from Python annotations, and the binding of arguments to them."""

import functools
import inspect
import reprlib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from opyard._array.array import Array
from opyard._array.symbol import Symbol
from opyard._core.dtypes import PYTHON_NUMBERS, DType, NDArray, Scalar, as_dtype
from opyard._core.errors import Error, InvalidIndex, InvalidType, Rejected
from opyard._core.lengths import Length, fixed
from opyard._core.spec import Spec
from opyard._core.wire.literals import NON_FINITE, decode_float
from opyard_service.ir.strides import Strided
from opyard_service.ir.value import Region, Value

Header: TypeAlias = Annotated[Spec, "Header"]
"""An input of which only the spec is read."""
Host: TypeAlias = Annotated[Spec, "Host"]
"""An input that its kernels read in the CPU's memory, whatever their device."""
Mutable: TypeAlias = Annotated[Spec, "Mutable"]
"""A resident input, which takes the op's output as its new value."""
NoGrad: TypeAlias = Annotated[Spec, "NoGrad"]
"""An input that gradients treat as a constant."""
Axis: TypeAlias = Annotated[int, "Axis"]
Axes: TypeAlias = Annotated[tuple[int, ...], "Axes"]
Dims: TypeAlias = Annotated[tuple[int, ...], "Shape"]
Ints: TypeAlias = Annotated[tuple[int, ...], "Ints"]
Floats: TypeAlias = Annotated[tuple[float, ...], "Floats"]
Numbers: TypeAlias = Annotated[tuple[Scalar, ...], "Scalars"]
Strs: TypeAlias = Annotated[tuple[str, ...], "Strs"]
Index: TypeAlias = Annotated[tuple[Any, ...], "Index"]
Number: TypeAlias = Annotated[Scalar, "Scalar"]
Subgraph: TypeAlias = Annotated[Any, "Graph"]
"""A graph. Array code gets it as a function of arrays, and an op's other rules as a program."""
Internal: TypeAlias = Annotated[Any, "Internal"]
"""An attribute that only the compiler can give."""

REQUIRED: Any = inspect.Parameter.empty
TENSOR_TYPES = ("Tensor", "Tensors", "Header", "Host", "Mutable", "NoGrad", "Sizing")


def _exactly(*accepted: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) not in accepted:
            raise InvalidType("")
        return value

    return check


_int, _list = _exactly(int, Length), _exactly(list, tuple)


def _ints(value: Any) -> tuple[int, ...]:
    return tuple(map(_int, _list(value)))


def _int_or_ints(value: Any) -> tuple[int, ...]:
    return (value,) if type(value) in (int, Length) else _ints(value)


def _scalar(value: Any) -> Any:
    return _exactly(*PYTHON_NUMBERS)(
        NON_FINITE.get(value, value) if isinstance(value, str) else value
    )


def _tensor(value: Any) -> Any:
    """Numbers, alone or in lists, bind as weak tensors."""
    if isinstance(value, str) and "/" in value:
        raise InvalidType('In a graph, a value is written {"ref": "node/out"}.')
    return value if isinstance(value, Value | list | tuple) else _scalar(value)


def _region(value: Any) -> Any:
    """Array code, which stands for a graph, or the program that it became."""
    if not (isinstance(value, Region) or callable(value)):
        raise InvalidType('A graph is written {"graph": {"nodes": [...]}}.')
    return value


def _index_item(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, Length, slice):
        return item
    if item == "...":
        return Ellipsis
    if isinstance(item, list) and len(item) == 3 and all(isinstance(n, int | None) for n in item):
        return slice(*item)
    raise InvalidIndex('Each item is an integer, null, "..." or integers [start, stop, step].')


_COERCIONS: dict[str, Callable[[Any], Any]] = {
    "Tensor": _tensor,
    "Header": _tensor,
    "Host": _tensor,
    "Mutable": _tensor,
    "NoGrad": _tensor,
    "Sizing": _tensor,
    "Tensors": lambda value: [_tensor(each) for each in _list(value)],
    "Bool": _exactly(bool),
    "Int": _int,
    "Axis": lambda value: int(_int(value)),
    "Float": decode_float,
    "Scalar": _scalar,
    "Str": _exactly(str),
    "DType": as_dtype,
    "Ints": _ints,
    "Axes": lambda value: fixed(_int_or_ints(value)),
    "Shape": _int_or_ints,
    "Floats": lambda value: tuple(map(decode_float, _list(value))),
    "Scalars": lambda value: tuple(map(_scalar, _list(value))),
    "Strs": lambda value: tuple(map(_exactly(str), _list(value))),
    "Graph": _region,
    "Index": lambda value: tuple(map(_index_item, _list(value))),
    "Internal": _exactly(),
}
_PLAIN_TYPES: dict[Any, str] = {
    Spec: "Tensor",
    NDArray: "Tensor",
    Strided: "Tensor",
    list[Spec]: "Tensors",
    list[Array]: "Tensors",
    bool: "Bool",
    int: "Int",
    float: "Float",
    str: "Str",
    DType: "DType",
}


@dataclass(frozen=True)
class Parameter:
    """An input or an attribute."""  # Python 3.11.2 fails to make up a docstring for this class

    name: str
    type: str
    optional: bool = False
    """Whether None is one of its values."""
    default: Any = REQUIRED

    @property
    def spelled_type(self) -> str:
        return f"{self.type}{'?' if self.optional else ''}"

    def coerce(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        try:
            return _COERCIONS[self.type](value)
        except Error as error:
            found = f"the tensor {value.spec}" if isinstance(value, Value) else reprlib.repr(value)
            why = f"{self.name} must be {self.spelled_type}, not {found}. {error}".strip()
            raise InvalidType(why) from None


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], *, any_order: bool = False) -> "Signature":
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        signature = cls(tuple(map(_parameter, parameters)))
        if not any_order and signature.parameters != signature.inputs + signature.attributes:
            raise Rejected("Inputs come before attributes.")
        return signature

    @functools.cached_property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.type in TENSOR_TYPES)

    @functools.cached_property
    def attributes(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.type not in TENSOR_TYPES)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.parameters)

    def __str__(self) -> str:
        return f"({', '.join(each.spelled_type for each in self.parameters)})"

    def declaration(self) -> str:
        """With names and defaults, for people."""
        spelled = (
            f"{p.name}: {p.spelled_type}{'' if p.default is REQUIRED else f' = {p.default!r}'}"
            for p in self.parameters
        )
        return f"({', '.join(spelled)})"

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        as_attribute: Callable[[Any], Any] = lambda value: value,
    ) -> dict[str, Any]:
        """Every parameter's checked value, in order. An `InvalidCall` says why they don't bind."""
        if len(args) > len(self.parameters):
            raise InvalidType(f"It takes {len(self.parameters)} arguments, not {len(args)}.")
        given = dict(zip(self.names, args, strict=False))
        for name, value in kwargs.items():
            if name not in self.names:
                raise InvalidType(f"It has no parameter {reprlib.repr(name)}.")
            if name in given:
                raise InvalidType(f"{name} is given twice.")
            given[name] = value
        bound = {}
        for parameter in self.parameters:
            value = given.get(parameter.name, parameter.default)
            if value is REQUIRED:
                raise InvalidType(f"{parameter.name} is missing.")
            is_tensor = parameter.type in TENSOR_TYPES
            bound[parameter.name] = parameter.coerce(value if is_tensor else as_attribute(value))
        return bound


def _parameter(declared: inspect.Parameter) -> Parameter:
    annotation, optional = declared.annotation, False
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        members = [each for each in typing.get_args(annotation) if each is not type(None)]
        annotation, optional = members[0] if len(members) == 1 else annotation, True
    if typing.get_origin(annotation) is Annotated:
        name = annotation.__metadata__[0]
    elif isinstance(annotation, type) and issubclass(annotation, Symbol):
        name = "Tensor"
    else:
        name = _PLAIN_TYPES.get(annotation)
    if name not in _COERCIONS or declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
        raise Rejected(f"The parameter `{declared}` is neither a tensor nor a typed attribute.")
    if declared.kind == (
        declared.KEYWORD_ONLY if name in TENSOR_TYPES else declared.POSITIONAL_ONLY
    ):
        raise Rejected(f"`{declared.name}`: inputs are passed by position, and attributes by name.")
    return Parameter(declared.name, name, optional, declared.default)
