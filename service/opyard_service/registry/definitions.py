"""Ops as clients define them: by a gufunc signature, by a body, or by both."""

import functools
import itertools
import re
import reprlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opyard._core.dtypes import FLOAT32, INT64, DType, result_type
from opyard._core.errors import CALLER_ERRORS, InvalidValue, LimitExceeded, Rejected
from opyard._core.graph import Graph
from opyard._core.limits import LIMITS, WIDEST, Limits, set_by
from opyard._core.spec import Spec, promotable
from opyard_service.ir.measures import DependsOnData
from opyard_service.registry.body import Body
from opyard_service.registry.declarations import Expander, Function, Import
from opyard_service.registry.gufunc import Gufunc
from opyard_service.registry.interface import Interface
from opyard_service.registry.op import Call, Op, Sample, Samples
from opyard_service.registry.signatures import Parameter, Signature
from opyard_service.registry.snapshot import Snapshot

MAX_PARAMETERS = 64
MAX_MODEL_TENSORS = 1024
MAX_NAME_LENGTH = 259  # in all, so that with a version it fits a route and an id
ORIGIN = "a client"

_NAME = re.compile(r"[A-Za-z][\w-]*(\.\w[\w-]*)+", re.ASCII)
_ATTRIBUTE_TYPES = {bool: "Bool", int: "Int", float: "Float", str: "Str"}
_MOST_SAMPLES = 24


@dataclass(frozen=True)
class OpDefinition:
    signature: str | None = None
    inputs: Sequence[str] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    doc: str = ""
    body: Graph | None = None
    weights: Mapping[str, Spec] = field(default_factory=dict)
    interface: Interface | None = None
    """Only a model has one."""
    no_grad: bool = False
    counts_streams: bool = False
    """Each draw of its body has its own stream. One that was stored without this shares one."""

    @property
    def uses(self) -> list[str]:
        calls = self.body.all_calls() if self.body else ()
        return sorted({node.op.partition("(")[0] for node in calls})


def check_name(name: str, what: str, limits: Limits = LIMITS) -> None:
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise InvalidValue(
            f"{reprlib.repr(name)} cannot name {what}. Write namespace.name, such as team.dist, "
            f"in up to {MAX_NAME_LENGTH} letters, digits, dots, _ and -."
        )
    if max(map(len, name.split("."))) > limits.name_length:
        raise InvalidValue(
            f"{reprlib.repr(name)} cannot name {what}, since a part has over "
            f"{limits.name_length} characters. {set_by('name_length')}"
        )


def check_parameters(count: int, *, is_model: bool) -> None:
    if count > (most := MAX_MODEL_TENSORS if is_model else MAX_PARAMETERS):
        raise LimitExceeded(f"An op has at most {most} inputs, outputs and attributes.")


def define(
    name: str, version: int, definition: OpDefinition, base: Snapshot, callees: Iterable[Op]
) -> tuple[Op, Expander | None]:
    """`callees` are the ops that its body calls, beyond those of `base`."""
    check_name(name, "an op", WIDEST)
    gufunc = None if definition.signature is None else Gufunc.parse(definition.signature)
    graph, interface = definition.body, definition.interface
    scope = _scope(base, callees)
    # One with no draws of its own may still call a model that has some.
    counts = definition.counts_streams or not draws(definition, scope)
    body = Body(graph, definition.weights, bool(interface), counts, scope) if graph else None
    source = interface or gufunc or body
    if source is None:
        raise InvalidValue("An op needs a body, a signature, or both.")
    inputs, outputs = _names(definition, gufunc)
    check_parameters(len(inputs) + len(definition.attrs) + len(outputs), is_model=bool(interface))
    parameters = [Parameter(each, "Tensor") for each in inputs]
    parameters += [_attribute(key, default) for key, default in definition.attrs.items()]
    calls = list(graph.all_calls()) if graph else []
    op = Op(
        name,
        functools.partial(_infer, gufunc, body),
        origin=ORIGIN,
        doc=definition.doc,
        outputs=outputs,
        no_grad=definition.no_grad,
        draws=draws(definition, scope),
        declared_signature=Signature(tuple(parameters)),
        version=version,
        takes_lengths=True,
        uses=definition.uses if body else None,
        size=max(sum(getattr(scope.ops.get(node.op), "size", 1) for node in calls), 1),
        calls_control_flow=any(_is_control_flow(node.op, scope, base) for node in calls),
        has_effect=any(getattr(scope.ops.get(node.op), "has_effect", False) for node in calls),
        # In a body, a number stays a number, as it would in a call of the Python function.
        promote=(lambda call: [None] * len(call.inputs)) if body else _typed_inputs_stay,
    )
    op.sample_rule = _remembered(functools.partial(_samples, op, source.guesses))
    op.why_inlined = functools.partial(_why_inlined, op, source.guesses)
    if interface:
        op.infer, op.promote = interface.around(op.infer), interface.promote
        op.described = {each.name: each for each in (*interface.inputs, *interface.outputs)}
    if gufunc:
        named = {each for core in gufunc.inputs for each in core if not each.isdigit()}
        op.dimensions = {n: lambda call, n=n: gufunc.lengths(call.given)[n] for n in named}
        op.axis_rule, op.core_ranks = gufunc.axes, list(map(len, gufunc.inputs))
    try:
        key = op.key
    except Rejected as error:  # from its schema
        raise InvalidValue(f"{name}: {error}") from None
    return op, Expander(op=key, origin=ORIGIN, body=body.body) if body else None


def draws(definition: OpDefinition, snapshot: Snapshot) -> bool:
    """Whether its body draws random numbers."""
    callees = filter(None, map(snapshot.ops.get, definition.uses))
    return any(each.has_stream or each.draws for each in callees)


def _is_control_flow(name: str, scope: Snapshot, base: Snapshot) -> bool:
    foreign = base.adaptations.get((name, None, None))
    op = scope.ops.get(foreign.target if isinstance(foreign, Import) else name)
    return op is not None and bool(op.region_rule or op.calls_control_flow)


def _scope(base: Snapshot, callees: Iterable[Op]) -> Snapshot:
    ops = {op.key: op for op in callees}
    functions: Any = {key: [Function(key, op.origin, op)] for key, op in ops.items()}
    return Snapshot(
        ops=ChainMap(ops, base.ops),  # type: ignore[arg-type]
        functions=ChainMap(functions, base.functions),  # type: ignore[arg-type]
        expanders=base.expanders,
    )


def _names(
    definition: OpDefinition, gufunc: Gufunc | None
) -> tuple[Sequence[str], tuple[str, ...]]:
    interface = definition.interface
    sides = {"signature": gufunc or interface, "body": definition.body}
    counts = {what: (len(x.inputs), len(x.outputs)) for what, x in sides.items() if x}
    (what, (inputs, outputs)), *others = counts.items()
    if others and others[0][1] != (inputs, outputs):
        raise InvalidValue(
            f"The signature has {inputs} inputs and {outputs} outputs, "
            "and the body has {} and {}.".format(*others[0][1])
        )
    if definition.inputs is not None and len(definition.inputs) != inputs:
        raise InvalidValue(f"The {what} has {inputs} inputs, not {len(definition.inputs)}.")
    if interface:
        return [x.name for x in interface.inputs], tuple(x.name for x in interface.outputs)
    return definition.inputs or _numbered("x", inputs), _numbered("out", outputs)


def _infer(gufunc: Gufunc | None, body: Body | None, /, *inputs: Spec, **attrs: Any) -> list[Spec]:
    """With both, the dtypes are the body's, and the shapes must agree."""
    declared = gufunc(*inputs) if gufunc else []
    found = body.infer(*inputs, **attrs) if body else declared
    if declared and [each.shape for each in found] != [each.shape for each in declared]:
        gives, says = (", ".join(str(x.shape) for x in each) for each in (found, declared))
        raise InvalidValue(f"The body gives the shape {gives}, and the signature says {says}.")
    return found


def _why_inlined(op: Op, guesses: Callable[[DType], Iterator[list[Spec]]]) -> str | None:
    """The first guess that the op does not refuse tells."""
    attrs = {each.name: each.default for each in op.signature.attributes}
    for specs in itertools.chain(guesses(FLOAT32), guesses(INT64)):
        try:
            op.infer(*specs, **attrs)
        except DependsOnData as error:
            return error.detail
        except CALLER_ERRORS:
            continue
        break
    return None


def _remembered(search: Callable[[DType], Iterator[Sample]]) -> Samples:
    """Most questions need only the first sample, so the search goes on only for one that asks."""
    first = functools.cache(lambda dtype: list(itertools.islice(search(dtype), 1)))
    others = functools.cache(lambda dtype: list(itertools.islice(search(dtype), 1, _MOST_SAMPLES)))

    def samples(dtype: DType) -> Iterator[Sample]:
        if first(dtype):
            yield from first(dtype)
            yield from others(dtype)

    return samples


def _samples(
    op: Op, guesses: Callable[[DType], Iterator[list[Spec]]], dtype: DType
) -> Iterator[Sample]:
    """The guesses that the op takes. Those of mixed dtypes count only if there are no others."""
    attrs = {each.name: each.default for each in op.signature.attributes}
    tried: set[tuple[Spec, ...]] = set()
    refused: set[tuple[DType, ...]] = set()
    has_found = False
    for wants_mixed in (False, True):
        for specs in map(tuple, guesses(dtype)):
            dtypes = tuple(spec.dtype for spec in specs)
            if (len(set(dtypes)) > 1) != wants_mixed or dtypes in refused or specs in tried:
                continue
            tried.add(specs)
            try:
                is_valid = bool(op.infer(*specs, **attrs))
            except DependsOnData:
                is_valid = bool(op.described)  # a model has said what it takes
            except CALLER_ERRORS as error:
                if isinstance(error, TypeError):  # no other shapes would mend it
                    refused.add(dtypes)
                continue
            if is_valid:
                has_found = True
                yield Sample(specs, {})
        if has_found:
            return


def _typed_inputs_stay(call: Call) -> list[DType | None]:
    common = result_type(*map(promotable, call.given))
    return [common if spec.weak else spec.dtype for spec in call.given]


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
