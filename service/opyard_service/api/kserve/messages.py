"""What the routes take and give, and the protocol's names for dtypes."""

import contextlib
import reprlib
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, RootModel, WithJsonSchema

from opyard._core.errors import Error, InvalidType, within
from opyard._core.limits import require_rank
from opyard._core.spec import Spec
from opyard_service.api.requests import ListOf, Message
from opyard_service.publishing.served import DATATYPES

HEADER_LENGTH = "Inference-Header-Content-Length"
NO_SHARED_MEMORY = "Shared memory is not offered. Send tensors as binary data."

_DTYPES = {datatype: name for name, datatype in DATATYPES.items()}
_VALUE: dict[str, Any] = {"type": ["number", "boolean", "string", "array", "null"]}

Count = Annotated[int, Field(ge=0, lt=2**64)]


@contextlib.contextmanager
def blaming(kind: str, name: str) -> Iterator[None]:
    """Errors in the block name this input, output or parameter."""
    try:
        yield
    except Error as error:
        within(f"The {kind} {name[:200]!r}", error)
        raise


def spec_of(datatype: str, shape: list[int]) -> Spec:
    if datatype not in _DTYPES:
        raise InvalidType(
            f"The datatype {reprlib.repr(datatype)} is not offered. "
            f"Use one of {', '.join(_DTYPES)}."
        )
    require_rank(len(shape))
    return Spec(shape, _DTYPES[datatype])


class Query(Message):
    """Triton's clients may add any query string, for a proxy to read."""

    model_config = ConfigDict(extra="ignore")


class IndexRequest(Message):
    ready: bool = Field(default=False, description="List only the models that are ready.")


class LoadRequest(Message):
    parameters: dict[str, Any] | None = Field(default=None, description="Not config, or a file.")


class TensorParameters(Message):
    """Any other key, such as content_type, is ignored."""

    model_config = ConfigDict(extra="ignore")

    shared_memory_region: str | None = Field(default=None, description="Not offered.")
    shared_memory_byte_size: int | None = Field(default=None, description="Not offered.")
    shared_memory_offset: int | None = Field(default=None, description="Not offered.")


class InputParameters(TensorParameters):
    binary_data_size: Count | None = Field(
        default=None, description="Its bytes follow the JSON, in place of data."
    )


class OutputParameters(TensorParameters):
    binary_data: bool | None = None
    classification: Count = Field(default=0, description="Give this many of its largest values.")


class RequestInput(Message):
    name: str
    datatype: Annotated[str, Field(examples=list(_DTYPES))]
    shape: ListOf[int]
    data: Annotated[Any, WithJsonSchema({"description": "Numbers, flat or nested."})] = None
    parameters: InputParameters | None = None

    @property
    def spec(self) -> Spec:
        return spec_of(self.datatype, self.shape)

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        return blaming("input", self.name)


class RequestOutput(Message):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(Message):
    """Any other key is an attribute of the op. A model has none, and ignores it."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": _VALUE})

    binary_data_output: bool = False
    timeout: Count = Field(default=0, description="Microseconds, after which it won't start.")
    priority: Count = Field(default=0, description="No effect: there is one level.")
    sequence_id: Count | str = Field(default=0, description="Refused: no op holds state.")
    sequence_start: bool = False
    sequence_end: bool = False


class InferenceRequest(Message):
    id: str | None = Field(default=None, description="The reply repeats it.")
    model_name: str | None = Field(default=None, description="Unused: the path names the model.")
    inputs: ListOf[RequestInput]
    outputs: ListOf[RequestOutput] | None = Field(default=None, description="By default, all.")
    parameters: RequestParameters | None = None


class Failure(BaseModel):
    error: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelReady(BaseModel):
    name: str
    ready: bool


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(description="ANY, if the op fixes none.")
    shape: list[int] = Field(description="-1 is any length.")
    parameters: dict[str, bool] | None = Field(
        None, description="Those of any_rank, optional and variadic that hold."
    )


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str = Field(description="TYPE_INVALID, if the op fixes none.")
    dims: list[int]
    reshape: dict[str, list[int]] | None = Field(None, description="The model's own shape.")


class InputConfig(TensorConfig):
    format: str
    optional: bool


class OutputConfig(TensorConfig):
    label_filename: str | None = None


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int = Field(description="If it is not 0, dims leaves out the first axis.")
    input: list[InputConfig]
    output: list[OutputConfig]


class IndexEntry(BaseModel):
    name: str
    version: str | None = None
    state: str
    reason: str | None = None


class RepositoryIndex(RootModel[list[IndexEntry]]):
    pass


class Duration(BaseModel):
    count: int
    ns: int


class ModelStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since the epoch.")
    inference_count: int = Field(description="Each row of a batch counts.")
    execution_count: int = Field(description="Calls that merged count once.")
    inference_stats: dict[str, Duration]
    batch_stats: list[Any] = Field(description="Always empty.")


class AllStatistics(BaseModel):
    model_stats: list[ModelStatistics]


class ResponseOutput(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[float | bool | str] | None = Field(None, description="Flat.")
    parameters: dict[str, int] | None = Field(None, description="binary_data_size, if no data.")


class InferenceResponse(BaseModel):
    id: str | None = None
    model_name: str
    model_version: str
    outputs: list[ResponseOutput]
