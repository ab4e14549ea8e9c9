"""The route that runs a model, by putting its request in the terms of POST /v1/ops/{op}/run."""

import functools
import math
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray, kind_of, name_of, widened
from opyard._core.errors import InvalidType, InvalidValue, LimitExceeded
from opyard._core.schema import Operand
from opyard._core.spec import Shape
from opyard._core.wire.frames import Template
from opyard._core.wire.literals import decode_literal
from opyard._core.wire.tensors import decode_tensor
from opyard_service.api.formats.json_parsing import decode_json
from opyard_service.api.kserve.lookup import Model
from opyard_service.api.kserve.messages import (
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
from opyard_service.api.kserve.models import model_route
from opyard_service.api.routes import calls
from opyard_service.api.routing import Answer, Context, Outcome, Prepared, Reply, Routes, Run
from opyard_service.devices.memory.pool import Reservation
from opyard_service.publishing.served import DATATYPES, Statistics
from opyard_service.publishing.warming import declares_batch, is_model
from opyard_service.registry.op import Op

MAX_CLASSES = 2**20
_CLASS_BYTES = 256  # as Python's numbers and strings

_RUN = next(route for route in calls.routes if route.path == "/v1/ops/{op}/run")
_NO_PARAMETERS, _NO_OUTPUT_PARAMETERS = RequestParameters(), OutputParameters()

routes = Routes()


@model_route(routes, "POST /infer", InferenceRequest, InferenceResponse, "run")
def model_infer(context: Context, request: InferenceRequest, model: Model) -> Prepared:
    """Run it."""
    counts, started = context.catalog.served.statistics_of(model.op), time.monotonic()
    try:
        return _prepared(context, request, model, counts)
    except Exception:
        counts.count_failure(started)
        raise


def _prepared(
    context: Context, request: InferenceRequest, model: Model, counts: Statistics
) -> Prepared:
    op, parameters = model.op, request.parameters or _NO_PARAMETERS
    for tensor in (*request.inputs, *(request.outputs or ())):
        _refuse_shared_memory(tensor.parameters)
    if parameters.sequence_id or parameters.sequence_start or parameters.sequence_end:
        raise InvalidValue("Sequences are not offered, since no state is kept between calls.")
    options = {"timeout": parameters.timeout / 1e6} if parameters.timeout else None
    arguments, arrays = _arguments(context, model, request.inputs, _attributes(op, parameters))
    rows, is_reshaped = _rows(model, [*arrays.values()]), False
    if model.layout:
        model.layout.require_dims(arrays)
        if (reshaped := model.layout.for_model(arrays)) is not None:
            arrays, is_reshaped = reshaped, True
    for operand in op.schema.inputs:
        if operand.label in arrays:
            arguments[operand.name] = arrays[operand.label] = _for(operand, arrays[operand.label])
    call = _RUN.checked(context, {"kwargs": arguments, "options": options}, {"op": op.key})
    run = _RUN.handler(context, call, op=op.key)
    assert isinstance(run, Prepared)
    places = {id(arrays[each.name]): at for at, each in enumerate(request.inputs)}
    inputs = [(places[id(array)], array.shape) for array in run.tensors]
    inference = _Inference(
        model,
        run.answer,
        inputs,
        request.id,
        request.outputs,
        parameters.binary_data_output,
        is_reshaped,
        rows,
        counts,
        weakref.WeakKeyDictionary(),
    )
    # Binary data is given as the very arrays that came, by which the call may be remembered.
    given = [x.data if isinstance(x.data, np.ndarray) else arrays[x.name] for x in request.inputs]
    return Prepared(inference.answer, given, takes_any_tensors=False)


class _Inference(NamedTuple):
    """What a request asks for, less its tensors."""

    model: Model
    run: Answer
    inputs: list[tuple[int, Shape]]
    """For each of the op's, its place in the request and the shape in which the op takes it."""
    id: str | None
    outputs: list[RequestOutput] | None
    is_binary: bool
    is_reshaped: bool
    """Its inputs had the config's shapes, so its outputs get those too."""
    rows: int
    counts: Statistics
    templates: weakref.WeakKeyDictionary[Template, tuple[Template, list[int]]]
    """By that of the op's own reply: ours, and the results that it takes, in order."""

    def answer(self, context: Context, arrays: Sequence[NDArray]) -> Outcome:
        started, runs = time.monotonic(), list[Run]()
        try:
            given = [arrays[at].reshape(to) for at, to in self.inputs]
            ran = self.run(Context(*context[:-1], runs), given)
            ended = time.monotonic()
            reply = self._outcome(context, ran)
        except Exception:
            self.counts.count_failure(started)
            raise
        self.counts.count_success(self.rows, started, ended, *runs[0])
        return reply

    def _outcome(self, context: Context, ran: Outcome) -> Outcome:
        """A reply whose outputs are all binary tensors has the same JSON each time."""
        if type(ran) is tuple and (known := self.templates.get(ran[0])):
            return known[0], [ran[1][at] for at in known[1]]
        reply = self._reply(context, computed := _results(ran))
        outputs = reply["outputs"]
        if type(ran) is tuple and all(type(x.get("binary_data")) is np.ndarray for x in outputs):
            names = self.model.op.schema.output_labels(len(computed))
            places = {name: at for at, name in enumerate(names)}
            blank = {**reply, "outputs": [{**each, "binary_data": None} for each in outputs]}
            template = Template(functools.partial(_filled, blank))
            self.templates[ran[0]] = template, [places[each["name"]] for each in outputs]
        return reply

    def _reply(self, context: Context, computed: Sequence[NDArray]) -> Reply:
        model, layout = self.model, self.model.layout
        names = model.op.schema.output_labels(len(computed))
        results = dict(zip(names, computed, strict=True))
        outputs = []
        for name, wishes in _wanted(model, names, self.outputs).items():
            array = results[name]
            if layout and self.is_reshaped:
                array = layout.for_caller(name, array)
            if wishes.classification:
                with blaming("output", name):
                    output = _classes(context, model, name, array, wishes.classification)
            else:
                output = _tensor(name, array)
            if self.is_binary if wishes.binary_data is None else wishes.binary_data:
                output["binary_data"] = output.pop("data")
            outputs.append({"name": name, **output})
        return {
            **({} if self.id is None else {"id": self.id}),
            "model_name": model.name,
            "model_version": model.version,
            "outputs": outputs,
        }


def _filled(blank: Reply, arrays: Sequence[NDArray]) -> Reply:
    pairs = zip(blank["outputs"], arrays, strict=True)
    return {**blank, "outputs": [{**output, "binary_data": array} for output, array in pairs]}


def _rows(model: Model, arrays: Sequence[NDArray]) -> int:
    """The size of a call's batch. Only a model of the repository is held to its config."""
    if model.layout:
        return model.layout.rows_of(arrays)
    return len(arrays[0]) if arrays and arrays[0].ndim and declares_batch(model.op) else 1


def _attributes(op: Op, parameters: RequestParameters) -> dict[str, Any]:
    """The map is open, and proxies and clients add to it. An op's attribute could be misspelt."""
    given = parameters.model_extra or {}
    if is_model(op):
        return {each.name: given[each.name] for each in op.schema.inputs if each.name in given}
    return {name: value for name, value in given.items() if not name.startswith("triton_")}


def _results(outcome: Outcome) -> Sequence[NDArray]:
    if isinstance(outcome, tuple):
        return outcome[1]
    return [output["data"] for output in outcome["outputs"]]


def _refuse_shared_memory(parameters: TensorParameters | None) -> None:
    if parameters and parameters.model_fields_set & TensorParameters.model_fields.keys():
        raise InvalidValue(NO_SHARED_MEMORY)


def _arguments(
    context: Context, model: Model, inputs: list[RequestInput], parameters: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, NDArray]]:
    """In one order whatever the request's, so that equal calls share a plan and a batch. And the
    arrays among them, by their names in the request."""
    schema = model.op.schema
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
                arrays[member.name] = _array(context, member)
                members.append(arrays[member.name])
            arguments[operand.name] = members
        elif single := given.pop(operand.label, None):
            arguments[operand.name] = arrays[single.name] = _array(context, single)
        elif operand.arity == "single" and operand.name not in parameters:
            missing.append(operand.label)
    if given or missing:
        fault = f"has no input {min(given)[:200]!a}" if given else f"needs {missing[0]!r}"
        takes = ", ".join(map(_spelled, schema.inputs)) or "none"
        raise InvalidValue(f"{model.name} {fault}. Its inputs are: {takes}.")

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


def _array(context: Context, tensor: RequestInput) -> NDArray:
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
    return array


def _for(operand: Operand, array: NDArray) -> NDArray:
    """Triton has no 0-d inputs, so its callers send a model's scalar as [1]."""
    is_scalar = operand.shape is not None and not operand.shape
    return array.reshape(()) if is_scalar and array.shape == (1,) else array


def _wanted(
    model: Model, names: list[str], requested: list[RequestOutput] | None
) -> dict[str, OutputParameters]:
    wanted: dict[str, OutputParameters] = {}
    for each in requested or ():
        if each.name not in names:
            raise InvalidValue(
                f"{model.name} has no output {each.name[:200]!a}, only {', '.join(names)[:1000]}."
            )
        if each.name in wanted:
            raise InvalidValue(f"The output {each.name!r} is requested twice.")
        wanted[each.name] = each.parameters or _NO_OUTPUT_PARAMETERS
    return wanted or dict.fromkeys(
        model.layout.outputs if model.layout else names, _NO_OUTPUT_PARAMETERS
    )


def _tensor(name: str, array: NDArray) -> Reply:
    if (dtype := name_of(array.dtype)) not in DATATYPES:
        with blaming("output", name):
            raise InvalidType(f"It is {dtype}, for which the protocol has no datatype. Use /v1.")
    return {"datatype": DATATYPES[dtype], "shape": array.shape, "data": array}


def _classes(context: Context, model: Model, name: str, scores: NDArray, count: int) -> Reply:
    """The largest values as "value:index", and then any label, for each row of a batch."""
    port = model.layout and model.layout.outputs.get(name)
    labels = port.labels if port else ()
    batch = scores.shape[:1] if _has_batch(model, name, scores) else ()
    rows = scores.reshape(*batch, math.prod(scores.shape[len(batch) :]))
    count = min(count, rows.shape[-1])
    if count * math.prod(batch) > MAX_CLASSES:
        raise LimitExceeded(f"A classification has at most {MAX_CLASSES:,} entries.")
    values, indices = _results(_RUN.answer(context, {"args": [rows, count]}, {"op": "topk"}))
    with Reservation(context.engine.host_pool) as room:
        room.grow(_CLASS_BYTES * values.size)
        pairs = zip(_digits(values.ravel()), indices.ravel().tolist(), strict=True)
        texts = [":".join([value, str(at), *labels[at : at + 1]]) for value, at in pairs]
    return {"datatype": "BYTES", "shape": values.shape, "data": texts}


def _has_batch(model: Model, name: str, output: NDArray) -> bool:
    """With no config to say, a first axis of any length is one."""
    if model.layout:
        return model.layout.max_batch_size > 0
    shape = next((each.shape for each in model.op.schema.outputs if each.label == name), None)
    return output.ndim > 1 and not (shape and isinstance(shape[0], int))


def _digits(values: NDArray) -> Iterator[str]:
    """A float has Triton's six decimals, and more where those would not give it back."""
    if kind_of(values.dtype) != "f":
        return (f"{value:d}" for value in values.tolist())
    return (
        np.format_float_positional(x, min_digits=6) for x in values.astype(widened(values.dtype))
    )
