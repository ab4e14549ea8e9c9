"""Each limit is a flag, takes what is at its edge, and refuses what is past it at little cost."""

import base64
import contextlib
import dataclasses
import gzip
import itertools
import json
from pathlib import Path

import msgpack
import numpy as np
import onnx.parser
import pytest

import opyard
from opyard._core.limits import LIMITS, WIDEST, Limits
from opyard._core.wire import frames
from opyard_service.ir.bodies import MAX_INLINED_BYTES
from server.doors import (
    FRAMES,
    JSON,
    MSGPACK,
    answer_in,
    array_of,
    graph_of,
    nested,
    open_door,
    ref,
    refused,
    run,
    tensor,
)
from support.native import DOUBLE, SMALL, c_kernel
from support.processes import peak_bytes
from support.servers import ONE_ARENA, ServerProcess, cap_memory, fresh_database

pytestmark = pytest.mark.heavy

MIB = 2**20
HEADROOM = 128 * MIB
DEFAULTS = Limits()
LOW = Limits(
    json_bytes=5000,
    json_containers=200,
    msgpack_bytes=6000,
    msgpack_list_length=300,
    msgpack_items=1000,
    frame_header_bytes=7000,
    kserve_bytes=8000,
    rank=3,
    graph_nodes=10,
    graph_nesting=2,
    list_nesting=5,
    function_nesting=4,
    name_length=12,
    node_name_length=20,
    source_length=400,
    kernel_cases=6,
)
ADD, GRAPHS, INFER = "POST /v1/ops/add/run", "POST /v1/graphs", "/v2/models/copy/infer"
DOORS = ("json", "msgpack", "frames", "stream")
ONE = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
LENGTH = "Inference-Header-Content-Length"
OWN = '<domain: "own", opset_import: ["": 17, "own": 1]>'
LONG_LIST = b"\xdd" + (2**20).to_bytes(4, "big")
CLAIMS = b"\xdc\xff\xff" * 1000
"""The library makes room for each list as soon as it reads the length."""

_numbers = itertools.count()


def flag(name):
    return f"--max-{name.replace('_', '-')}"


def flags_of(limits):
    return [f"{flag(name)}={value}" for name, value in vars(limits).items()]


@contextlib.contextmanager
def capped_server(data_dir, limits):
    flags = ["--threads=1", *flags_of(limits)]
    with ServerProcess(data_dir, *flags, env={**ONE_ARENA, "CC": "false"}) as it:
        cap_memory(it, HEADROOM)
        yield it


@pytest.fixture(scope="module")
def low(data_dir):
    with capped_server(data_dir, LOW) as server:
        yield server


@pytest.fixture(scope="module")
def usual(data_dir):
    with capped_server(data_dir, DEFAULTS) as server:
        yield server


@contextlib.contextmanager
def reaching(cause):
    """The request passes the limits, and fails on a check that comes after them."""
    with pytest.raises(opyard.Error) as caught:
        yield
    if cause not in caught.value.detail:
        raise caught.value


def json_of(length, **document):
    return json.dumps(document or {"args": [1, 2]}).encode().ljust(length)


def msgpack_of(length, door):
    """A call that frees an id of whatever length is needed."""
    call = {"args": [1, 2], **({"route": ADD} if door.way == "stream" else {})}
    packed = msgpack.packb({**call, "free": ["x" * 256]})
    return msgpack.packb({**call, "free": ["x" * (256 + length - len(packed))]})


def send_packed(door, packed):
    prefix = frames.PREFIX.pack(frames.MAGIC, len(packed), 0)
    return door.raw(packed if door.way == "msgpack" else prefix + packed)


def send_items(door, count):
    """The message, its args and the four rows count 8 each beyond their lengths."""
    rest = count - 8 * 6 - (door.way == "stream") - 1 - 4
    rows = [[1] * (rest // 4 + (at < rest % 4)) for at in range(4)]
    with reaching("takes 2 arguments"):
        door(ADD, args=rows)


def kserve(door, content, **headers):
    response = door.client.post(INFER, content=content, headers=headers)
    if not response.is_success:
        raise opyard.Error(response.json()["error"], status=response.status_code)


def gzipped(door, content, **headers):
    kserve(door, gzip.compress(content, 1), **{"Content-Encoding": "gzip"}, **headers)


def send_held(door, length):
    """A gzip member that is stored, and so is 23 bytes longer than what it holds."""
    binary = {"name": "x", "datatype": "UINT8", "shape": [length - 1023]}
    text = json_of(1000, inputs=[{**binary, "parameters": {"binary_data_size": length - 1023}}])
    body = gzip.compress(text + bytes(length - 1023), 0)
    assert len(body) == length
    kserve(door, iter([body]), **{"Content-Encoding": "gzip", LENGTH: "1000"})


def inputs(count):
    return [{"name": f"x{at}", "op": "input"} for at in range(count)]


def graphs_within(depth, lists=0):
    inner = [nested({"graph": {"nodes": graphs_within(depth - 1, lists)}}, lists)] if depth else []
    return graph_of("negative", *inner or [ref("x")])


def load(door, body, functions=""):
    head = (
        '<ir_version: 8, opset_import: ["": 17, "own": 1]> g (float[n] x, bool c) => (float[n] y)'
    )
    send_model(door, onnx.parser.parse_model(f"{head} {{ {body} }} {functions}"))


def send_model(door, model):
    written = base64.b64encode(model.SerializeToString()).decode()
    door("PUT /v1/models/team.model", model=written, dry_run=True)


def chain(count, op="Relu"):
    names = ["x", *(f"t{at}" for at in range(count - 1)), "y"]
    return " ".join(f"{out} = {op}({given})" for given, out in itertools.pairwise(names))


def ifs(depth, out="y"):
    if not depth:
        return f"{out} = Relu(x)"
    then = f"a{depth} () => (float[n] a{depth}) {{ {ifs(depth - 1, f'a{depth}')} }}"
    other = f"b{depth} () => (float[n] b{depth}) {{ b{depth} = Neg(x) }}"
    return f"{out} = If <then_branch = {then}, else_branch = {other}> (c)"


def load_functions(door, depth):
    callees = ["Relu", *(f"own.F{at}" for at in range(depth))]
    texts = (f"{OWN} F{at} (x) => (y) {{ y = {callees[at]}(x) }}" for at in range(depth))
    load(door, f"y = {callees[-1]}(x)", " ".join(texts))


def send_kernel(door, **upload):
    with reaching("--allow-native-kernels"):
        door("PUT /v1/ops/negative/kernels/mine", **{"source": "", **upload})


def calls_of(ops):
    reads = ["x", *(f"t{at}" for at in range(len(ops)))]
    calls = [{"name": f"t{at}", "op": op, "args": [ref(reads[at])]} for at, op in enumerate(ops)]
    first, _, last = graph_of("f")
    return [first, *calls, {**last, "args": [ref(reads[-1])]}]


def register_calls(door, count):
    """Neither body is near the limit by itself."""
    for name, ops in (("five", ["exp"] * 5), (f"n{count}", ["team.five", *["exp"] * (count - 5)])):
        door(f"PUT /v1/ops/team.{name}", body={"nodes": calls_of(ops)})


def name_of(length):
    return f"team.{f'n{next(_numbers)}':x<{length}}"


# Each sends something of the size `n`, through each of some doors.
EDGES = [
    ("json_bytes", ["json"], lambda door, n: door.raw(json_of(n))),
    ("json_bytes", ["json"], lambda door, n: door.raw(iter([json_of(n - 1), b" "]))),
    ("json_bytes", ["json"], lambda door, n: kserve(door, json_of(n, inputs=[ONE]))),
    ("json_bytes", ["json"], lambda door, n: gzipped(door, json_of(n, inputs=[ONE]))),
    (
        "json_bytes",
        ["json"],
        lambda door, n: gzipped(door, json_of(n, inputs=[ONE]), **{LENGTH: str(n)}),
    ),
    ("json_containers", ["json"], lambda door, n: run(door, "copy", [[]] * (n - 3))),
    ("msgpack_bytes", ["msgpack"], lambda door, n: send_packed(door, msgpack_of(n, door))),
    ("msgpack_list_length", DOORS[1:], lambda door, n: run(door, "copy", [0] * n)),
    ("msgpack_items", DOORS[1:], send_items),
    ("frame_header_bytes", DOORS[2:], lambda door, n: send_packed(door, msgpack_of(n, door))),
    ("kserve_bytes", ["json"], send_held),
    ("rank", DOORS, lambda door, n: run(door, "copy", nested(1, n))),
    ("rank", DOORS, lambda door, n: run(door, "copy", tensor("int8", [1], [1] * n))),
    ("rank", ["json"], lambda door, n: run(door, "copy", {"dtype": "int8", "data": nested(1, n)})),
    ("rank", DOORS[2:], lambda door, n: run(door, "copy", np.ones([1] * n))),
    (
        "rank",
        ["msgpack"],
        lambda door, n: run(
            door, "copy", {b"nd": True, b"type": "u1", b"shape": [1] * n, b"data": b"1"}
        ),
    ),
    ("rank", ["json"], lambda door, n: kserve(door, json_of(0, inputs=[ONE | {"shape": [1] * n}]))),
    ("graph_nodes", DOORS, lambda door, n: door(GRAPHS, nodes=inputs(n))),
    ("graph_nodes", ["json"], register_calls),
    ("graph_nesting", DOORS, lambda door, n: door(GRAPHS, nodes=graphs_within(n))),
    ("list_nesting", DOORS, lambda door, n: door(GRAPHS, nodes=graph_of("f", key=nested(1, n)))),
    (
        "name_length",
        ["json"],
        lambda door, n: door(f"PUT /v1/ops/{name_of(n)}", signature="()->()"),
    ),
    ("name_length", ["stream"], lambda door, n: door(f"PUT /v1/arrays/{name_of(n)}", data=[1])),
    (
        "node_name_length",
        DOORS,
        lambda door, n: door(GRAPHS, nodes=[{"name": "x" * n, "op": "input"}]),
    ),
    ("source_length", ["stream"], lambda door, n: send_kernel(door, source="é" * n)),
    ("kernel_cases", ["json"], lambda door, n: send_kernel(door, cases=[case(1)] * n)),
    ("graph_nodes", ["json"], lambda door, n: load(door, chain(n))),
    ("graph_nesting", ["json"], lambda door, n: load(door, ifs(n))),
    ("function_nesting", ["json"], load_functions),
]


def case(x):
    return {"args": [[x]], "expected": [[-x]]}


@contextlib.contextmanager
def door_to(server, way):
    with open_door(way, server.url) as door:
        door.way = way
        yield door
        assert array_of(run(door, "add", 1, 2)) == 3


def test_every_limit_is_listed_documented_and_tried(low):
    with door_to(low, "json") as door:
        assert vars(LOW).items() <= door("GET /v1/server")["limits"].items()
    assert {name for name, *_ in EDGES} == vars(DEFAULTS).keys()
    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    for name, value in vars(DEFAULTS).items():
        shown = f"{value // MIB:,} MiB" if name.endswith("bytes") else f"{value:,}"
        assert f"| `{flag(name)}` | `OPYARD_MAX_{name.upper()}` | {shown} |" in page


def test_the_cap_is_real(low):
    with door_to(low, "json") as door, refused(413, "The system would not give them"):
        run(door, "zeros", [HEADROOM], "int8")


@pytest.mark.parametrize(
    ("name", "way", "send"),
    [(name, way, send) for name, ways, send in EDGES for way in ways],
)
def test_a_limit_takes_its_edge_and_refuses_one_more_by_its_flag(low, name, way, send):
    with door_to(low, way) as door:
        send(door, getattr(LOW, name))
        with pytest.raises(opyard.Error, match=f"{flag(name)} sets this limit"):
            send(door, getattr(LOW, name) + 1)


def zeros(length):
    return itertools.chain(itertools.repeat(bytes(MIB), length // MIB), [bytes(length % MIB)])


def post(door, media_type, length, pieces):
    headers = {"Content-Type": media_type, "Content-Length": str(length)}
    answer_in(door.client.post("/v1/ops/add/run", content=pieces, headers=headers))


def send_header(door, length):
    pieces = itertools.chain([frames.PREFIX.pack(frames.MAGIC, length, 0)], zeros(length))
    if door.way == "stream":
        door.raw(b"".join(pieces))
    post(door, FRAMES, frames.PREFIX.size + length, pieces)


def send_inflating(door, length):
    body = gzip.compress(bytes(MIB)) * (length // MIB) + gzip.compress(bytes(length % MIB))
    kserve(door, body, **{"Content-Encoding": "gzip"})


def send_open_lists(door, count):
    """Each is the last item of the one before, so none ends until all have been read."""
    send_packed(door, (LONG_LIST + b"\xe0" * (2**20 - 1)) * (count // 2**20 + 1) + b"\0")


@pytest.mark.parametrize(
    ("name", "way", "send"),
    [
        ("json_bytes", "json", lambda door, n: post(door, JSON, n, zeros(n))),
        ("json_bytes", "json", send_inflating),
        ("json_bytes", "json", lambda door, n: send_inflating(door, 64 * n)),
        ("json_containers", "json", lambda door, n: door.raw(b"[" + b"[]," * (n - 2) + b"[]]")),
        ("msgpack_bytes", "json", lambda door, n: post(door, MSGPACK, n, zeros(n))),
        ("msgpack_list_length", "stream", lambda door, n: run(door, "copy", [0] * n)),
        ("msgpack_items", "stream", send_open_lists),
        ("msgpack_items", "msgpack", lambda door, n: send_packed(door, CLAIMS.ljust(2**16, b"0"))),
        ("frame_header_bytes", "frames", send_header),
        ("frame_header_bytes", "stream", send_header),
        (
            "kserve_bytes",
            "json",
            lambda door, n: kserve(
                door, zeros(n), **{"Content-Encoding": "gzip", "Content-Length": str(n)}
            ),
        ),
        ("graph_nodes", "stream", lambda door, n: door(GRAPHS, nodes=[0] * n)),
        ("source_length", "json", lambda door, n: send_kernel(door, source=" " * n)),
    ],
)
def test_what_is_past_a_default_is_refused_before_memory_is_spent(usual, name, way, send):
    with door_to(usual, way) as door:
        before = peak_bytes(usual.process.pid)
        with pytest.raises(opyard.Error, match=f"{flag(name)} sets this limit"):
            send(door, getattr(DEFAULTS, name) + 1)
        assert peak_bytes(usual.process.pid) - before < 24 * MIB


@pytest.mark.parametrize("way", DOORS[2:])
def test_what_is_within_the_limits_but_not_the_cap_is_refused_too(usual, way):
    """Each -32 becomes an object of 32 bytes."""
    with door_to(usual, way) as door, refused(413, "more memory than there is"):
        send_packed(door, b"\x96" + (LONG_LIST + b"\xe0" * 2**20) * 6)


def test_a_large_body_counts_each_time_that_it_is_inlined(usual):
    """Each is nearly 1 MiB, in a request that is little more."""
    large, copies = "i".ljust(MIB - 1000), MAX_INLINED_BYTES // MIB
    exp = {"nodes": calls_of(["exp"])}

    def explain(door, count):
        door("PUT /v1/ops/team.noted", attrs={"note": ""}, body=exp)
        door("PUT /v1/ops/team.large", body={"nodes": graph_of("team.noted", ref("x"), large)})
        graph = door(GRAPHS, nodes=calls_of(["team.large"] * count))
        door(f"{GRAPHS}/{graph['id']}/explain", args=[tensor("float32", [1])])

    def call_a_function(door, count):
        head = OWN.replace(">", f', doc_string: "{large}">')
        # Its first copy came with the request.
        load(door, chain(count + 1, "own.F"), f"{head} F (x) => (y) {{ y = Relu(x) }}")

    def pass_an_attribute(door, count):
        reads = f"{OWN} F <e> (x) => (y) {{ {chain(count, 'own.G <e: string = @e>')} }}"
        ignores = f"{OWN} G <e> (x) => (y) {{ y = Relu(x) }}"
        load(door, f'y = own.F <e = "{large}"> (x)', f"{reads} {ignores}")

    with door_to(usual, "json") as door:
        for send in (explain, call_a_function, pass_an_attribute):
            send(door, copies)
            with refused(413, "a copy for each call"):
                send(door, copies + 1)


def test_a_recurrent_layer_is_inferred_without_visiting_its_steps(usual):
    nodes = graph_of("onnx.RNN", *map(ref, "xww"), inputs="xw", hidden_size=1, opset=14)
    with door_to(usual, "json") as door:

        def infer(steps):
            args = [{"dtype": "float32", "shape": [n, 1, 1]} for n in (steps, 1)]
            return door("POST /v1/infer", graph={"nodes": nodes}, args=args)

        for steps in (3, 2**31):
            assert infer(steps)["outputs"][0]["shape"] == [steps, 1, 1, 1]


def test_a_models_tensors_are_counted_before_they_are_named(usual):
    """Naming those that clash takes cubic time."""
    model = onnx.parser.parse_model('<opset_import: ["": 17]> g (float x) => (float x) {}')
    model.graph.input.extend(model.graph.input[:] * 50_000)
    with door_to(usual, "json") as door, refused(413, "at most 1024 inputs"):
        send_model(door, model)


def test_what_raised_limits_took_reaches_a_client_and_outlives_them(data_dir, monkeypatch):
    high = dataclasses.replace(
        DEFAULTS,
        msgpack_list_length=2**21,
        graph_nesting=WIDEST.graph_nesting,
        name_length=250,
        node_name_length=1000,
        source_length=2**21,
    )
    store = {"OPYARD_DATABASE": fresh_database(data_dir)}

    def serving(limits):
        return ServerProcess(data_dir, "--allow-native-kernels", *flags_of(limits), env=store)

    # The client's process has limits too, which must play no part.
    for name, value in vars(LOW).items():
        monkeypatch.setattr(LIMITS, name, value)
    op, array = name_of(high.name_length), name_of(high.name_length)
    source = c_kernel(DOUBLE, before=" " * DEFAULTS.source_length)
    x, cube = np.arange(3, dtype=np.float32), np.ones((1, 2, 3, 4, 5))
    with serving(high) as server, opyard.connect(server.url) as yard, door_to(server, "json") as by:
        yard.register_op(op, lambda x: x + x)
        yard.register_op("team.long", lambda x: sum([x] * 2 * LOW.graph_nodes))
        yard.register_kernel(op, "mine", source, when=SMALL, cases=[((x,), 2 * x)] * 7)
        yard.put(cube, name=array)
        assert yard.jit(lambda x: sum([x] * 400))(cube).min() == 400
        with door_to(server, "stream") as door:
            many = DEFAULTS.msgpack_list_length + 1
            assert run(door, "copy", [0] * many)["shape"] == [many]
        deepest = graphs_within(high.graph_nesting, high.list_nesting - 1)
        with refused(422, "is not a number"):
            by("POST /v1/infer", graph={"nodes": deepest}, args=[1])
    with serving(LOW) as server, opyard.connect(server.url) as yard:
        assert yard.using(kernel="mine").ops[op](x).tolist() == [0, 2, 4]
        assert yard.ops["team.long"](x).tolist() == (2 * LOW.graph_nodes * x).tolist()
        assert (yard.get(array) + 1).numpy().tolist() == (cube + 1).tolist()
        with door_to(server, "stream") as door:
            assert door(f"GET /v1/ops/{op}/kernels/mine")["source"] == source
