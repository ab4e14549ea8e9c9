"""What each route takes. A key that is not here is refused by name."""

import reprlib
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema

from opyard._core.dtypes import NAMES
from opyard._core.errors import InvalidValue
from opyard._core.graph import FORMAT_VERSION
from opyard._core.spec import MAX_RANK
from opyard._core.wire.ids import CHOSEN_ID
from opyard_service.compiler.transforms.micro_batches import MAX_MICRO_BATCHES
from opyard_service.registry import gufunc
from opyard_service.registry.declarations import Precision

MAX_TTL_SECONDS = 30 * 86_400
MAX_SYMBOLS = 1024
MAX_BATCH_CALLS = 4096
_TEXT = frozenset({str})


def _documented(description: str, **schema: Any) -> Any:
    """The decoders in `opyard._core.wire` check these values, which may hold a tensor's bytes."""
    return WithJsonSchema({"description": description, **schema})


_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_DTYPE = {"type": "string", "examples": list(NAMES)}
_DATA = "Numbers, flat or nested. In msgpack, a bin in little-endian C order."
_BODY = 'A graph. It reads an attribute as {"attribute": name}, and its variables are stored.'
_TENSOR = {
    "type": "object",
    "required": ["dtype"],
    "properties": {"dtype": _DTYPE, "shape": _SHAPE, "data": {"description": _DATA}},
}
_RESIDENT = {"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}}}
_COMPLEX = {"type": "object", "required": ["complex"]}
_LITERAL = {"type": ["array", "number", "boolean", "string", "null"]}
_NODE = {
    "type": "object",
    "required": ["name", "op"],
    "additionalProperties": False,
    "properties": {
        "name": {"type": "string"},
        "op": {"type": "string", "description": "A function, or input, variable or output."},
        "args": {"type": "array", "items": {}, "description": 'A value is {"ref": "node/out"}.'},
        "kwargs": {"type": "object"},
    },
}

Argument = Annotated[
    Any,
    _documented(
        "A tensor, a resident tensor, a bare list, a number or an attribute. "
        "For infer and explain, a tensor needs no data.",
        anyOf=[_TENSOR, _RESIDENT, _COMPLEX, _LITERAL],
    ),
]
T = TypeVar("T")
ListOf = Annotated[list[T], Field(fail_fast=True)]
"""An error for each of a million bad items would take far more memory than the request."""
Name = Annotated[str, Field(min_length=1, max_length=256)]
Priority = Literal["measured", "fallback", "default", "optimized", "experimental"]
Printable = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]
Device = Annotated[Name, Field(examples=["cpu", "cuda:0"])]
Sbp = Annotated[str, Field(max_length=16, examples=["S(0)", "B"])]
Placement = Annotated[list[int], Field(max_length=4096, description="Some workers' ids.")]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Envelope(Message):
    free: ListOf[str] | None = Field(default=None, description="Resident tensors to free first.")

    @property
    def is_replayable(self) -> bool:
        """Whether a repeat of its id gets the first answer, rather than a second effect."""
        return False


class Repeatable(Envelope):
    request_id: int | Name | None = Field(
        default=None,
        description="A repeat with the same id and lease gets the first one's answer. "
        "Callers with no lease share their ids, and so should use UUIDs.",
    )

    @property
    def is_replayable(self) -> bool:
        return True


ENVELOPE = frozenset(Repeatable.model_fields)
"""The keys that differ from one request to the next of the same call."""


def has_plain_envelope(body: dict[str, Any]) -> bool:
    """Whether those are as our client writes them, and so need no validator."""
    free = body.get("free", [])
    is_list_of_ids = type(free) is list and _TEXT.issuperset(map(type, free))
    return is_list_of_ids and type(body.get("request_id", 0)) is int


class Keeping(Repeatable):
    """A request that may leave tensors on the server."""

    lease: Name | None = Field(default=None, description="Keeps them for as long as it is renewed.")
    ttl: float | None = Field(
        default=None,
        gt=0,
        le=MAX_TTL_SECONDS,
        description="With no lease, the seconds that each stays after its last use.",
    )


class Options(Message):
    device: Device | None = None
    kernel: Name | None = Field(
        default=None, description="Pins every op that has a kernel of this name."
    )
    fuse: bool = True
    batch: bool = Field(default=True, description="False forbids merging this call with another.")
    experimental: bool = False
    precision: Precision = Field(
        default="exact", description="What float32 products may round their factors to."
    )
    timeout: float | None = Field(
        default=None, gt=0, description="Seconds, after which it is stopped between steps."
    )
    keep: bool = Field(default=False, description="The results stay resident.")
    wait: bool = Field(
        default=True, description="False allows a reply before resident results are computed."
    )
    profile: bool = Field(default=False, description="The reply lists its steps, with their times.")
    suppose: bool = Field(default=False, description="Explain may plan for a GPU that is absent.")
    micro_batches: int = Field(
        default=1, ge=1, le=MAX_MICRO_BATCHES, description="The batch runs in this many pieces."
    )
    batch_inputs: ListOf[int] = Field(
        default_factory=list, description="The positions of the tensors whose axis 0 is the batch."
    )
    sbp: Sbp | None = Field(default=None, description="How the results lie on the cluster.")
    placement: Placement | None = None


class GraphCall(Keeping):
    args: list[Argument] = Field(default_factory=list)
    kwargs: dict[str, Argument] | None = Field(default=None, description="A graph takes none.")
    options: Options | None = None

    @property
    def is_replayable(self) -> bool:
        return self.options is not None and self.options.keep


class OpCall(GraphCall):
    model_config = ConfigDict(json_schema_extra={"examples": [{"args": [[1, 2], [3, 4]]}]})
    kwargs: dict[str, Argument] | None = None


class CallForm(Message):
    """A call less its tensors: an op's, with {} in the place of each, or a graph's."""

    op: Name | None = None
    args: list[Argument] = Field(default_factory=list)
    kwargs: dict[str, Argument] = Field(default_factory=dict)
    graph: Annotated[Any, _documented("As for POST /v1/graphs.", type="object")] = None
    options: Options | None = None


class QueuedCall(Message):
    form: int = Field(ge=0, description="Its position in `forms`.")
    args: list[Argument] = Field(default_factory=list, description="The form's tensors.")
    ids: ListOf[Annotated[str, Field(pattern=CHOSEN_ID)]] = Field(
        default_factory=list, description="For its first outputs. Any others are not kept."
    )
    free: ListOf[str] = Field(default_factory=list, description="Resident tensors to free first.")


class Batch(Message):
    lease: Name = Field(description="Keeps the results, and decides how their ids start.")
    request_id: int | Name = Field(description="A repeat gets the first one's count.")
    forms: list[
        Annotated[Any, _documented("An op with args and kwargs, or a graph.", type="object")]
    ] = Field(max_length=MAX_BATCH_CALLS, description="What calls share, with their options.")
    calls: ListOf[QueuedCall] = Field(min_length=1, max_length=MAX_BATCH_CALLS)
    read: Name | None = Field(default=None, description="A tensor to send once all have run.")


Nodes = Annotated[Any, _documented("In any order.", type="array", items=_NODE)]


class GraphUpload(Envelope):
    version: int = FORMAT_VERSION
    nodes: Nodes
    assumes: dict[Name, Annotated[int, Field(ge=1, lt=2**30)]] = Field(
        default_factory=dict,
        description="A version for each of these ops. Under any other, the graph is refused.",
    )
    open_axes: list[list[Annotated[int, Field(ge=0, lt=MAX_RANK)]]] = Field(
        default_factory=list,
        description="For each input, the axes whose lengths will differ from call to call.",
    )


class GraphQuestion(Envelope):
    graph: Annotated[Any, _documented("As for POST /v1/graphs.", type="object")]
    args: list[Argument] = Field(
        default_factory=list,
        description='A shape may hold expressions and nulls, and {"length": ...} is an integer.',
    )
    symbols: dict[Name, Annotated[int, Field(gt=-(2**63), lt=2**63)]] = Field(
        default_factory=dict,
        max_length=MAX_SYMBOLS,
        description="The names that expressions use, each with the value that it has in this call.",
    )


class GivenTensor(Message):
    """A tensor, the id of a resident one, or the name of a stored one as its id."""

    # A plain default would be documented as null, which these may not be.
    dtype: Annotated[Any, WithJsonSchema(_DTYPE)] = Field(default_factory=str)
    shape: Annotated[Any, WithJsonSchema(_SHAPE)] = Field(default_factory=list)
    data: Annotated[Any, _documented(_DATA)] = None
    id: Annotated[str, Field(min_length=1, max_length=300)] | None = None

    @property
    def written(self) -> Any:
        fields = self.model_fields_set & {"dtype", "shape", "data", "id"}
        return self.data if fields == {"data"} else {name: getattr(self, name) for name in fields}


class TensorUpload(GivenTensor, Keeping):
    device: Device | None = None
    sbp: Sbp | None = Field(default=None, description="Puts it on the cluster.")
    placement: Placement | None = None
    shards: list[Name] | None = Field(
        default=None,
        max_length=4096,
        description="In place of data: the ids of its shards, each of which is on one worker.",
    )


class ArrayUpload(GivenTensor, Envelope):
    replace: bool = False


class OpDeclaration(Envelope):
    signature: str | None = Field(
        default=None, max_length=gufunc.MAX_LENGTH, examples=["(m,d),(n,d)->(m,n)"]
    )
    body: Annotated[Any, _documented(_BODY, type=["object", "null"])] = None
    inputs: ListOf[Name] | None = None
    attrs: dict[Name, Any] = Field(default_factory=dict, description="Names and their defaults.")
    doc: str = Field(default="", max_length=16_384)
    no_grad: bool = Field(default=False, description="Gradients treat its results as constants.")
    replace: bool = Field(default=False, description="Add a version, if the name is taken.")


class ModelUpload(Envelope):
    model: Annotated[
        Any, _documented("The ONNX file: in base64, as a bin, or as a tensor of uint8.")
    ]
    tensors: dict[str, Argument] = Field(
        default_factory=dict, description="For each external tensor, by its location."
    )
    replace: bool = Field(default=False, description="Add a version, if the name is taken.")
    dry_run: bool = Field(default=False, description="Only check it. This needs no tensors.")


class Rollback(Repeatable):
    to: int | None = Field(default=None, description="By default, the version before the current.")


class Case(Message):
    args: list[Argument] = Field(default_factory=list)
    kwargs: dict[str, Argument] = Field(default_factory=dict)
    expected: list[Argument] = Field(description="A tensor for each output.")


Count = Annotated[int, Field(ge=0, lt=2**62)] | Annotated[str, Field(max_length=500)]
"""A number, or an expression in the language of conditions."""
Counts = Count | Annotated[list[Count], Field(min_length=1, max_length=3)]


class KernelUpload(Envelope):
    source: str
    language: Literal["c", "cuda"] = "c"
    when: str = Field(default="True", examples=["dtype == 'float32'"])
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] | Priority = "measured"
    scratch: Count | None = Field(default=None, description="In bytes.")
    grid: Counts | None = None
    block: Counts | None = None
    shared: Count | None = Field(default=None, description="In bytes, for each block.")
    cases: ListOf[Case] = Field(default_factory=list)
    replace: bool = Field(default=False, description="Add a version, if the name is taken.")
    dry_run: bool = Field(default=False, description="Verify and time it, and publish nothing.")


class TokenRequest(Envelope):
    name: Name
    scopes: list[Name] = Field(max_length=16, examples=[["read", "run"]])
    namespaces: list[Name] | None = Field(
        default=None,
        max_length=64,
        description="Where it may write. By default, where it may read.",
    )
    read_namespaces: list[Name] | None = Field(
        default=None, max_length=64, description="What else it may read and call. By default, all."
    )


class ExportedRecord(Message):
    name: Annotated[str, Field(min_length=1, max_length=300)]
    kind: Literal["op", "kernel", "array"]
    kernel: str = Field(max_length=64)
    version: int = Field(ge=1, lt=2**30)
    op_version: int = Field(ge=0, lt=2**30)
    definition: str
    is_current: bool
    disabled: Printable | None
    author: Printable
    created: Printable


class Import(Envelope):
    records: ListOf[ExportedRecord]
    arrays: list[Argument] = Field(default_factory=list, description="Those that the records use.")
    reserved: ListOf[str] = Field(default_factory=list, description="As the export gives it.")


class KernelQuery(Message):
    device: Device | None = None
    dtype: Name | None = None


class OpQuery(KernelQuery):
    q: str | None = Field(
        default=None, max_length=256, description="Text to find in names and docs."
    )


M = TypeVar("M", bound=Message)


def _message_in(annotation: Any) -> type[Message] | None:
    if get_args(annotation):
        return next(filter(None, map(_message_in, get_args(annotation))), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Message) else None


def parse(model: type[M], body: Any) -> M:
    try:
        # model_validate spends as long on its own options as on a small request.
        request: M = model.__pydantic_validator__.validate_python(body)
        return request
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
    place = ".".join(map(str, first["loc"]))[:200]
    if first["type"] in ("extra_forbidden", "invalid_key"):
        within: type[Message] = model
        for key in first["loc"][:-1]:
            if field := within.model_fields.get(str(key)):
                within = _message_in(field.annotation) or within
        known = ", ".join(within.model_fields) or "none"
        raise InvalidValue(f"The request has the unknown key {place!r}. The keys are: {known}.")
    if first["type"] == "missing":
        raise InvalidValue(f"The request lacks the key {place!r}.")
    reason = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    raise InvalidValue(f"{place or 'The request'}: {reason}, not {reprlib.repr(first['input'])}.")
