"""Ops that are declared by metadata: a NumPy gufunc signature gives their shapes and axis rule."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opyard._dtypes import DType, result_type
from opyard._errors import InvalidValue, LimitExceeded
from opyard._spec import MAX_RANK, Shape, Spec, promotable
from opyard_service.registry.call import Call
from opyard_service.registry.op import Op
from opyard_service.registry.rules import MIXED, AxisRule, broadcast_fates
from opyard_service.registry.signatures import Parameter, Signature

Core: TypeAlias = tuple[str, ...]
"""The names of a tensor's last axes. A name that is a number is a fixed length."""

MAX_PARAMETERS = 64

_NAME = re.compile(r"[A-Za-z][\w-]{0,63}(\.[A-Za-z_][\w-]{0,63}){1,3}", re.ASCII)
_DIMENSION = r"(?:[A-Za-z_]\w*|\d{1,9})"
_CORE = rf"\((?:{_DIMENSION}(?:,{_DIMENSION})*)?\)"
_SIGNATURE = re.compile(rf"{_CORE}(?:,{_CORE})*->{_CORE}(?:,{_CORE})*", re.ASCII)
_ATTRIBUTE_TYPES = {bool: "Bool", int: "Int", float: "Float", str: "Str"}


@dataclass(frozen=True)
class Gufunc:
    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]

    @classmethod
    def parse(cls, text: str) -> "Gufunc":
        compact = re.sub(r"\s*([(),]|->)\s*", r"\1", text)
        if not _SIGNATURE.fullmatch(compact):
            raise InvalidValue(
                f"{reprlib.repr(text)} is not a signature like '(m,d),(n,d)->(m,n)'."
            )
        inputs, outputs = (
            tuple(tuple(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", side))
            for side in compact.split("->")
        )
        if max(map(len, inputs + outputs)) > MAX_RANK:
            raise LimitExceeded(f"A tensor has at most {MAX_RANK} axes.")
        known = {name for core in inputs for name in core}
        for name in (name for core in outputs for name in core):
            if name not in known and not name.isdigit():
                raise InvalidValue(f"The output dimension {name!r} is on no input.")
        return cls(inputs, outputs)

    def __call__(self, /, *inputs: Spec, **_: Any) -> list[Spec]:
        lengths, loop = self.lengths(inputs), self._loop_shape(inputs)
        shapes = [[lengths[n] if n in lengths else int(n) for n in core] for core in self.outputs]
        return [Spec((*loop, *shape), result_type(*(x.dtype for x in inputs))) for shape in shapes]

    def lengths(self, inputs: Sequence[Spec]) -> dict[str, int]:
        lengths: dict[str, int] = {}
        for spec, core in zip(inputs, self.inputs, strict=True):
            if spec.ndim < len(core):
                raise InvalidValue(f"{spec} has too few axes for ({','.join(core)}).")
            for name, length in zip(core, spec.shape[spec.ndim - len(core) :], strict=True):
                expected = lengths.setdefault(name, int(name) if name.isdigit() else length)
                if expected != length:
                    raise InvalidValue(
                        f"The dimension {name} is {expected}, but {length} in {spec}."
                    )
        return lengths

    def _loop_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        pairs = zip(inputs, self.inputs, strict=True)
        return [Spec(spec.shape[: spec.ndim - len(core)], spec.dtype) for spec, core in pairs]

    def _loop_shape(self, inputs: Sequence[Spec]) -> Shape:
        return np.broadcast_shapes(*(spec.shape for spec in self._loop_specs(inputs)))

    def axes(self, call: Call) -> AxisRule:
        shape = self._loop_shape(call.given)
        pairs = zip(self._loop_specs(call.given), self.inputs, strict=True)
        return AxisRule(tuple(broadcast_fates(s, shape) + (MIXED,) * len(c) for s, c in pairs))


def _typed_inputs_stay(call: Call) -> list[DType | None]:
    common = result_type(*map(promotable, call.given))
    return [common if spec.weak else spec.dtype for spec in call.given]


def op_from_metadata(
    name: str, *, signature: str, inputs: Sequence[str] | None, attrs: Mapping[str, Any], doc: str
) -> Op:
    if not _NAME.fullmatch(name):
        raise InvalidValue(
            f"{reprlib.repr(name)} cannot name an op. Write namespace.name, such as team.dist, "
            "in letters, digits, _ and -."
        )
    gufunc = Gufunc.parse(signature)
    inputs = _numbered("x", len(gufunc.inputs)) if inputs is None else inputs
    if len(inputs) != len(gufunc.inputs):
        raise InvalidValue(f"The signature has {len(gufunc.inputs)} inputs, not {len(inputs)}.")
    if len(inputs) + len(attrs) + len(gufunc.outputs) > MAX_PARAMETERS:
        raise LimitExceeded(f"An op has at most {MAX_PARAMETERS} inputs, outputs and attributes.")
    parameters = [Parameter(each, "Tensor") for each in inputs]
    parameters += [_attribute(key, default) for key, default in attrs.items()]
    dimensions = {each for core in gufunc.inputs for each in core if not each.isdigit()}
    return Op(
        name,
        gufunc,
        origin="a client",
        doc=doc,
        outputs=_numbered("out", len(gufunc.outputs)),
        promote=_typed_inputs_stay,
        dimensions={n: lambda call, n=n: gufunc.lengths(call.given)[n] for n in dimensions},
        declared_signature=Signature(tuple(parameters)),
        axis_rule=gufunc.axes,
    )


def same_metadata(a: Op, b: Op) -> bool:
    return a.infer == b.infer and repr(a.schema) == repr(b.schema)


def _numbered(stem: str, count: int) -> tuple[str, ...]:
    return (stem,) if count == 1 else tuple(f"{stem}{index}" for index in range(1, count + 1))


def _attribute(name: str, default: Any) -> Parameter:
    if type(default) in _ATTRIBUTE_TYPES:
        return Parameter(name, _ATTRIBUTE_TYPES[type(default)], default=default)
    if isinstance(default, list) and {type(each) for each in default} <= {int, float}:
        is_whole = all(type(each) is int for each in default)
        return Parameter(name, "Ints" if is_whole else "Floats", default=default)
    raise InvalidValue(
        f"The attribute {name!r} takes its type from its default, which must be a bool, an int, "
        f"a float, a string or a list of numbers, not {reprlib.repr(default)}."
    )
