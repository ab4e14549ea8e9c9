"""What each route answers, for the OpenAPI document. Tests hold real replies to these."""

from typing import Any

from pydantic import BaseModel, Field


class Problem(BaseModel):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    code: str = Field(description="Stable, and one for each of the client's error classes.")
    kind: str | None = Field(None, description="Of an invalid call: type, value, index, ...")
    node: str | None = Field(None, description="The node of the graph at fault.")
    array: str | None = Field(None, description="The resident tensor that was lost.")
    graph: str | None = Field(None, description="The graph that must be sent again.")
    op: str | None = Field(None, description="The op whose version is not what the graph assumes.")
    request_id: str | None = Field(None, description="Finds the request in the server's log.")


class Empty(BaseModel):
    pass


class Memory(BaseModel):
    limit: int
    used: int
    resident_quota: int
    resident: int


class Device(BaseModel):
    name: str
    threads: int
    waiting: int = Field(description="The calls in its queue.")
    memory: Memory
    model: str | None = Field(None, description="Of a GPU, as are the keys that follow.")
    compute_capability: str | None = None
    total_memory: int | None = None
    graph_launches: int | None = Field(None, description="Replays of a CUDA graph so far.")


class Compiler(BaseModel):
    language: str
    available: bool
    detail: str
    compiles: int = Field(description="Kernels compiled since the start; not those from the cache.")


class Plugin(BaseModel):
    name: str
    error: str | None = Field(description="Why it was left out, if it was.")


class Worker(BaseModel):
    id: int
    address: str
    pid: int
    device: str
    threads: int
    memory_limit: int


class Cluster(BaseModel):
    scheduler: str
    refused: dict[str, str] = Field(description="By address, why each unused worker is.")


class Server(BaseModel):
    version: str
    boot_id: str
    devices: list[Device]
    default_device: str
    compilers: list[Compiler]
    plugins: list[Plugin]
    native_kernels: bool
    grpc_port: int | None
    limits: dict[str, float | None]
    cached_plans: int
    cluster: Cluster | None = None
    workers: list[Worker] = Field(default_factory=list)


class Operand(BaseModel):
    name: str
    arity: str
    header_only: bool
    host_memory: bool
    mutable: bool
    no_grad: bool
    dtype: str | None
    shape: list[int | str | None] | None
    alias: str | None
    static: bool


class Attribute(BaseModel):
    name: str
    type: str
    required: bool
    default: Any


class Op(BaseModel):
    name: str
    doc: str
    inputs: list[Operand]
    outputs: list[Operand]
    attributes: list[Attribute]
    flags: list[str]
    version: int | None
    devices: list[str] = Field(description="Where it runs, by a kernel or by its expander.")


class Ops(BaseModel):
    ops: list[Op]


class Function(BaseModel):
    name: str
    signature: str
    declaration: str


class Expander(BaseModel):
    op: str
    name: str
    when: str


class Adaptation(BaseModel):
    op: str
    target: str
    device: str | None
    dynamic: bool | None
    stage: str
    when: str
    constants: dict[str, str | None]


class Version(BaseModel):
    version: int
    author: str
    created: str
    current: bool


class Event(BaseModel):
    at: str
    author: str
    action: str
    kind: str
    kernel: str
    version: int


class OpDetails(Op):
    versions: list[Version]
    history: list[Event] = Field(description="The latest writes to it and to its kernels.")
    short_name_owner: str = Field(description="The op that the name's last part means to KServe.")
    overloads: list[Function]
    expander: Expander | None
    adaptations: list[Adaptation]


class Carried(BaseModel):
    name: str
    version: int | None = Field(description="Of its copy. Null if the new version can have none.")
    reason: str | None = Field(description="Why it gets no calls. Null if it was carried over.")


class RegisteredOp(OpDetails):
    kernels: list[Carried] = Field(description="Those of the version that this write replaced.")


class Model(BaseModel):
    op: RegisteredOp | None


class Functions(BaseModel):
    functions: list[Function]


class Expanders(BaseModel):
    expanders: list[Expander]


class Adaptations(BaseModel):
    adaptations: list[Adaptation]


class Kernel(BaseModel):
    name: str
    device: str
    when: str
    priority: int
    available: bool
    reason: str | None = Field(description="Why it is not available.")
    version: int | None
    measured: bool = Field(description="It takes only the calls on which it is faster.")
    notes: list[str] = Field(description="The calls that it has lost by a wrong result.")


class Usage(BaseModel):
    """Since this server started."""

    calls: int
    saved_seconds: float = Field(description="An estimate, from its timings.")
    checks: int = Field(description="The calls that also ran without it.")
    mismatches: int
    ops: list[str]
    models: list[str]
    tokens: list[str]


class KernelVersion(Version):
    usage: Usage


class KernelDetails(Kernel):
    versions: list[KernelVersion]
    source: str | None = Field(None, description="Only a client's kernel has this, and the rest.")
    language: str | None = None
    scratch: str | None = None
    grid: str | None = None
    block: str | None = None
    shared: str | None = None


class Timed(BaseModel):
    call: str
    alone: bool = Field(description="If not, it was between two ops, which a baseline may fuse.")
    seconds: float
    baseline: str | None
    baseline_seconds: float | None
    takes: bool = Field(description="Whether the kernel gets such calls.")


class Report(BaseModel):
    op: str
    kernel: str
    version: int | None = Field(description="Null after a dry run.")
    trials: int
    max_error: float
    timed_on: str
    seconds: float
    baseline: str | None = Field(description="What ran that call before.")
    baseline_seconds: float | None
    speedup: float | None
    shadowed_by: list[str]
    notes: list[str]
    timings: list[Timed] = []


class Kernels(BaseModel):
    kernels: list[Kernel]
    runnable: bool = Field(description="Whether some such call could run, by an expander too.")


class Spec(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    weak: bool = False


class Output(Spec):
    """It has `data`, or else it is resident."""

    data: list[Any] | None = None
    id: str | None = None
    device: str | None = None
    ttl: float | None = None
    sbp: str | None = None
    placement: list[int] | None = None
    pending: bool = Field(False, description="Its kernels may not have run yet.")


class Candidate(BaseModel):
    kernel: str
    chosen: bool
    reason: str


class Step(BaseModel):
    op: str
    ops: list[str]
    kernel: str
    kernel_version: int | None
    device: str
    inputs: list[str]
    outputs: list[str]
    depth: int | None = Field(None, description="In how many loops and branches it lies, if any.")
    region: str | None = Field(None, description="Its part of the innermost, such as `body`.")
    seconds: float | None = None
    batch_size: int | None = Field(None, description="The calls that shared this step's run.")
    workers: list[int] | None = Field(None, description="On a cluster, those that run it.")
    bytes_moved: int | None = Field(None, description="Of a step whose op is boxing.")
    candidates: list[Candidate] | None = None
    source: str | None = None
    same_source_as: int | None = Field(
        None, description="In a very long plan, the index of the step that has this one's source."
    )


class Result(BaseModel):
    op: str | None = None
    devices: list[str]
    outputs: list[Output]
    steps: list[Step] | None = None
    may_queue: bool = Field(False, description="It is short, and no data could make it fail.")


class Inferred(BaseModel):
    name: str
    dtype: str
    shape: list[int | str | list[Any] | None] = Field(
        description="Each is a number, an expression of the symbols, or null if data decides it."
    )
    weak: bool = False


class Inference(BaseModel):
    outputs: list[Inferred]


class Guard(BaseModel):
    length: str | list[Any]
    min: int | None = None
    max: int | None = None
    excluded: list[int]


class GraphInference(Inference):
    nodes: dict[str, list[Inferred]]
    guards: list[Guard] | None = Field(
        None, description="The reply holds for all values of the symbols that meet these."
    )


class Batching(BaseModel):
    max_size: int = Field(description="The most queued calls that run as one. 1 if none merge.")
    node: str | None = Field(description="The node that prevents merging, if one does.")
    note: str


class Plan(BaseModel):
    steps: list[Step]
    notes: list[str]
    guards: list[str] = Field(description="What a call's lengths must meet for this plan to run.")
    peak_bytes: int
    runnable: bool = Field(description="False for a GPU's plan on a server that has none.")
    batching: Batching
    sbp: dict[str, str] | None = Field(None, description="On a cluster, of each value.")
    tasks: int | None = Field(None, description="On a cluster, how many the workers run in all.")


class Graph(BaseModel):
    id: str


class Resident(BaseModel):
    id: str
    dtype: str
    shape: list[int]
    device: str
    ttl: float
    sbp: str | None = Field(None, description="Of one on the cluster, as is `placement`.")
    placement: list[int] | None = None
    pending: bool = Field(False, description="Its kernels may not have run yet.")
    digest: str | None = Field(None, description="Of the stored array that it was just made from.")


class OwnedResident(Resident):
    owner: str


class Residents(BaseModel):
    tensors: list[OwnedResident]


class Tensor(Resident):
    data: list[Any]


class Data(BaseModel):
    dtype: str
    shape: list[int]
    data: list[Any]


class Batch(BaseModel):
    done: int = Field(description="How many of the calls have run.")
    read: Data | None = Field(None, description="If all have, and it can be read.")


class StoredArray(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    author: str
    created: str


class StoredArrays(BaseModel):
    arrays: list[StoredArray]


class NewToken(BaseModel):
    name: str
    token: str = Field(description="It is shown only here.")
    admin_token: str | None = Field(
        description="For a caller with no token who has made the first. It is shown only here."
    )
    is_needed: bool = Field(description="False if this server also answers callers with none.")


class Token(BaseModel):
    name: str
    scopes: list[str]
    namespaces: list[str] | None
    read_namespaces: list[str] | None
    author: str
    created: str
    revoked: str | None


class Tokens(BaseModel):
    tokens: list[Token]


class Export(BaseModel):
    records: list[dict[str, Any]]
    arrays: dict[str, dict[str, Any]] = Field(description="The spec for each digest.")
    reserved: list[str] = Field(
        description="Ops in the order in which they took their short names, if records hide that."
    )


class Imported(BaseModel):
    added: int
