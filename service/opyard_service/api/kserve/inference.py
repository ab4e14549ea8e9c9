"""The route that runs a model, by putting its request in the terms of POST /v1/ops/{op}/run."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray, kind_of, name_of, widened
from opyard._core.errors import InvalidType, InvalidValue, LimitExceeded
from opyard._core.schema import Operand, Schema
from opyard._core.spec import Shape
from opyard._core.wire.literals import decode_literal
from opyard._core.wire.tensors import decode_tensor
from opyard_service.api.formats.json_parsing import decode_json
from opyard_service.api.kserve.messages import (
    DATATYPES,
    HEADER_LENGTH,
    NO_SHARED_MEMORY,
    InferenceRequest,
    InferenceResponse,
    OutputParameters,
    RequestInput,
    RequestOutput,
    RequestParameters,
    TensorParameters,
    blaming,
)
from opyard_service.api.kserve.models import model_route, version_of
from opyard_service.api.routes import calls
from opyard_service.api.routing import Answer, Context, Outcome, Prepared, Reply, Routes
from opyard_service.devices.memory.pool import Reservation
from opyard_service.registry.op import Op

MAX_CLASSES = 2**20
_CLASS_BYTES = 256  # as Python's numbers and strings

_RUN = next(route for route in calls.routes if route.path == "/v1/ops/{op}/run")
_NO_PARAMETERS, _NO_OUTPUT_PARAMETERS = RequestParameters(), OutputParameters()

routes = Routes()


@model_route(routes, "POST /infer", InferenceRequest, InferenceResponse, "run")
def model_infer(context: Context, request: InferenceRequest, op: Op) -> Prepared:
    """Run it."""
    schema, parameters = op.schema, request.parameters or _NO_PARAMETERS
    for tensor in (*request.inputs, *(request.outputs or ())):
        _refuse_shared_memory(tensor.parameters)
    options = {"timeout": parameters.timeout / 1e6} if parameters.timeout else None
    arguments, arrays = _arguments(context, schema, request.inputs, parameters.model_extra or {})
    run = _RUN.begin(context, {"kwargs": arguments, "options": options}, {"op": op.key})
    assert isinstance(run, Prepared)
    places = {id(arrays[each.name]): at for at, each in enumerate(request.inputs)}
    inputs = [(places[id(array)], array.shape) for array in run.arrays]
    inference = _Inference(
        schema, run.answer, inputs, request.id, request.outputs, parameters.binary_data_output
    )
    # Binary data is given as the very arrays that came, by which the call may be remembered.
    given = [x.data if isinstance(x.data, np.ndarray) else arrays[x.name] for x in request.inputs]
    return Prepared(inference.answer, given, takes_any_arrays=False)


class _Inference(NamedTuple):
    """What a request asks for, less its tensors."""

    schema: Schema
    run: Answer
    inputs: list[tuple[int, Shape]]
    """For each of the op's, its place in the request and the shape in which the op takes it."""
    id: str | None
    outputs: list[RequestOutput] | None
    is_binary: bool

    def answer(self, context: Context, arrays: Sequence[NDArray]) -> Reply:
        schema = self.schema
        computed = _results(self.run(context, [arrays[at].reshape(to) for at, to in self.inputs]))
        names = schema.output_labels(len(computed))
        results = dict(zip(names, computed, strict=True))
        outputs = []
        for name, wishes in _wanted(schema, names, self.outputs).items():
            if wishes.classification:
                operand = next((each for each in schema.outputs if each.label == name), None)
                with blaming("output", name):
                    output = _classes(context, results[name], wishes.classification, operand)
            else:
                output = _tensor(name, results[name])
            if self.is_binary if wishes.binary_data is None else wishes.binary_data:
                output["binary_data"] = output.pop("data")
            outputs.append({"name": name, **output})
        return {
            **({} if self.id is None else {"id": self.id}),
            "model_name": schema.name,
            "model_version": version_of(schema),
            "outputs": outputs,
        }


def _results(outcome: Outcome) -> Sequence[NDArray]:
    if isinstance(outcome, tuple):
        return outcome[1]
    return [output["data"] for output in outcome["outputs"]]


def _refuse_shared_memory(parameters: TensorParameters | None) -> None:
    if parameters and parameters.model_fields_set & TensorParameters.model_fields.keys():
        raise InvalidValue(NO_SHARED_MEMORY)


def _arguments(
    context: Context, schema: Schema, inputs: list[RequestInput], parameters: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, NDArray]]:
    """In one order whatever the request's, so that equal calls share a plan and a batch. And the
    arrays among them, by their names in the request."""
    given: dict[str, RequestInput] = {}
    for each in inputs:
        if given.setdefault(each.name, each) is not each:
            raise InvalidValue(f"The input {each.name[:200]!r} is given twice.")
    arguments: dict[str, Any] = {}
    arrays: dict[str, NDArray] = {}
    missing = []
    for operand in schema.inputs:
        if operand.arity == "variadic":
            members: list[NDArray] = []
            while member := given.pop(f"{operand.name}_{len(members)}", None):
                arrays[member.name] = _array(context, member, operand)
                members.append(arrays[member.name])
            arguments[operand.name] = members
        elif single := given.pop(operand.label, None):
            arguments[operand.name] = arrays[single.name] = _array(context, single, operand)
        elif operand.arity == "single" and operand.name not in parameters:
            missing.append(operand.label)
    if given or missing:
        fault = f"has no input {min(given)[:200]!a}" if given else f"needs {missing[0]!r}"
        takes = ", ".join(map(_spelled, schema.inputs)) or "none"
        raise InvalidValue(f"{schema.name} {fault}. Its inputs are: {takes}.")

    texts = {each.name for each in schema.attributes if each.type.rstrip("?") == "Str"}
    for name, value in sorted(parameters.items()):
        with blaming("parameter", name):
            if name in arguments:
                raise InvalidValue("It is also given as an input.")
            # Triton's clients promise to carry only numbers, booleans and strings.
            is_list = isinstance(value, str) and value.lstrip()[:1] == "[" and name not in texts
            arguments[name] = decode_json(value.encode(errors="replace")) if is_list else value
            decode_literal(arguments[name])
    return arguments, arrays


def _spelled(operand: Operand) -> str:
    if operand.arity == "variadic":
        return f"{operand.name}_0, {operand.name}_1 and so on, with no gap"
    return f"{operand.label} (optional)" if operand.arity == "optional" else operand.label


def _array(context: Context, tensor: RequestInput, operand: Operand) -> NDArray:
    with tensor.blamed():
        spec = tensor.spec
        is_binary = tensor.parameters and tensor.parameters.binary_data_size is not None
        if is_binary and not isinstance(tensor.data, np.ndarray):
            raise InvalidValue(f"It has a binary_data_size, but there is no {HEADER_LENGTH}.")
        if tensor.data is None:
            raise InvalidValue("It has neither data nor a binary_data_size.")
        written = {"dtype": name_of(spec.dtype), "shape": tensor.shape, "data": tensor.data}
        array = decode_tensor(written, context.engine.host_pool.empty)
    assert isinstance(array, np.ndarray)
    # Triton has no 0-d inputs, so its callers send a model's scalar as [1].
    is_scalar = operand.shape is not None and not operand.shape
    return array.reshape(()) if is_scalar and spec.shape == (1,) else array


def _wanted(
    schema: Schema, names: list[str], requested: list[RequestOutput] | None
) -> dict[str, OutputParameters]:
    wanted: dict[str, OutputParameters] = {}
    for each in requested or ():
        if each.name not in names:
            raise InvalidValue(
                f"{schema.name} has no output {each.name[:200]!a}, only {', '.join(names)[:1000]}."
            )
        if each.name in wanted:
            raise InvalidValue(f"The output {each.name!r} is requested twice.")
        wanted[each.name] = each.parameters or _NO_OUTPUT_PARAMETERS
    return wanted or dict.fromkeys(names, _NO_OUTPUT_PARAMETERS)


def _tensor(name: str, array: NDArray) -> Reply:
    if (dtype := name_of(array.dtype)) not in DATATYPES:
        with blaming("output", name):
            raise InvalidType(f"It is {dtype}, for which the protocol has no datatype. Use /v1.")
    return {"datatype": DATATYPES[dtype], "shape": array.shape, "data": array}


def _classes(context: Context, scores: NDArray, count: int, operand: Operand | None) -> Reply:
    """The largest values as "value:index". As on Triton, a first axis of any length is a batch."""
    is_fixed = operand and operand.shape and isinstance(operand.shape[0], int)
    batch = () if is_fixed or scores.ndim < 2 else scores.shape[:1]
    rows = scores.reshape(*batch, math.prod(scores.shape[len(batch) :]))
    count = min(count, rows.shape[-1])
    if count * math.prod(batch) > MAX_CLASSES:
        raise LimitExceeded(f"A classification has at most {MAX_CLASSES:,} entries.")
    values, indices = _results(_RUN.answer(context, {"args": [rows, count]}, {"op": "topk"}))
    with Reservation(context.engine.host_pool) as room:
        room.grow(_CLASS_BYTES * values.size)
        pairs = zip(_digits(values.ravel()), indices.ravel().tolist(), strict=True)
        texts = [f"{value}:{index}" for value, index in pairs]
    return {"datatype": "BYTES", "shape": values.shape, "data": texts}


def _digits(values: NDArray) -> Iterator[str]:
    """A float has Triton's six decimals, and more where those would not give it back."""
    if kind_of(values.dtype) != "f":
        return (f"{value:d}" for value in values.tolist())
    return (
        np.format_float_positional(x, min_digits=6) for x in values.astype(widened(values.dtype))
    )
