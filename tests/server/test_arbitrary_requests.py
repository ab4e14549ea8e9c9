"""No request, however odd, gets a 500."""

import math
import re
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opyard
from opyard._core.dtypes import NAMES
from opyard._core.wire.ids import id_prefix
from opyard_service.api.server import ROUTES
from opyard_service.ops import BUILTINS
from opyard_service.registry.op import Op
from server.doors import open_door, ref, run
from support.servers import server_thread

OPS = {each.name: each for each in BUILTINS if isinstance(each, Op) and not each.internal}
KEYS = ["dtype", "shape", "data", "id", "complex", "ref", "weak", "graph", "nodes", "attribute"]
WORDS = [*NAMES, *KEYS, "", "NaN", "-Infinity", "...", "tanh", "none", "x/out", "é", "\0", "a/*"]
EDGES = [2**31, 2**40, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, -0.0, 1e-320, 1e308, math.inf, math.nan]

small = st.integers(-3, 4)
numbers = small | st.booleans() | st.sampled_from(EDGES)
scalars = numbers | st.none() | st.sampled_from(WORDS)
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=5,
)


def filled(dtype, shape, value):
    cell = [value, 0] if dtype.startswith("complex") else value
    return {"dtype": dtype, "shape": shape, "data": [cell] * math.prod(shape)}


shapes = st.lists(st.integers(0, 3), max_size=3)
tensors = st.builds(filled, st.sampled_from(NAMES), shapes, st.integers(0, 1))
complexes = st.builds(lambda *parts: {"complex": list(parts)}, numbers, numbers)
number_lists = st.lists(numbers, max_size=3)
operands = st.one_of(tensors, tensors.map(dict), number_lists, numbers, complexes)
PLAUSIBLE = {
    "Tensor": operands,
    "Header": operands,
    "Tensors": st.lists(operands, max_size=3),
    "Bool": st.booleans(),
    "DType": st.sampled_from(NAMES),
    "Str": st.sampled_from(WORDS),
    "Scalar": st.one_of(numbers, complexes),
    "Index": st.lists(scalars | st.lists(numbers | st.none(), min_size=3, max_size=3), max_size=3),
    **dict.fromkeys(
        ["Ints", "Axes", "Shape"], st.one_of(number_lists, st.lists(small, max_size=3))
    ),
}


def arguments(draw, op, tensor=lambda strategy: strategy):
    """Mostly of the types that the op declares, since others never get past its signature."""
    args, kwargs = [], {}
    for index, parameter in enumerate(OPS[op].signature.parameters):
        how = draw(st.integers(0, 11))
        strategy = PLAUSIBLE.get(parameter.type, numbers) if how < 11 else anything
        if index < len(OPS[op].signature.inputs):
            args.append(draw(tensor(strategy)))
        elif how != 10:
            kwargs[parameter.name] = draw(strategy)
    return args, kwargs


@pytest.fixture(scope="module")
def doors(data_dir):
    """With no compiler, a new graph costs no time. The limit keeps odd shapes small."""
    with (
        server_thread(data_dir, compiler="false", memory_limit=2**24) as (url, _),
        open_door("json", url) as http,
        open_door("stream", url) as stream,
    ):
        yield [http, stream]
        run(http, "add", 1, 2), run(stream, "add", 1, 2)


def attempt(door, route, **body):
    try:
        return door(route, **body)
    except opyard.Error as error:
        assert 400 <= error.status < 500, error
        assert type(error) is not opyard.Error


@pytest.mark.slow
@settings(max_examples=1000)
@given(data=st.data(), op=st.sampled_from(sorted(OPS)), way=st.integers(0, 1))
def test_any_arguments_of_any_op(doors, data, op, way):
    args, kwargs = arguments(data.draw, op)
    action = data.draw(st.sampled_from(["run", "run", "explain"]))
    options = {"keep": data.draw(st.booleans())}
    body = {"args": args, "kwargs": kwargs, "options": options, "ttl": 0.01}
    attempt(doors[way], f"POST /v1/ops/{op}/{action}", **body)


@pytest.mark.heavy
@settings(max_examples=300)
@given(data=st.data(), op=st.sampled_from(["slice", *sorted(OPS)]), way=st.integers(0, 1))
def test_any_batch(doors, data, op, way):
    args, kwargs = arguments(data.draw, op, lambda strategy: st.just({}) | strategy)
    form = {"op": op, "args": args, "kwargs": kwargs, "options": {"keep": True}}
    if data.draw(st.integers(0, 3)) == 3:
        form[data.draw(st.sampled_from([*form, "graph"]))] = data.draw(anything)
    lease = uuid.uuid4().hex
    ids = [f"{id_prefix(lease)}{number}" for number in range(3)]
    given = operands | st.just({"id": ids[0]}) | anything
    tensors_of_call = [data.draw(given) for each in args if each == {}]
    calls = [
        {"form": 0, "args": [data.draw(tensors)], "ids": ids[:1]},
        {"form": 1, "args": tensors_of_call, "ids": ids[1:]},
    ]
    forms = [{"op": "copy", "args": [{}], "options": {"keep": True}}, form]
    for at, call in enumerate(calls):
        body = {"lease": lease, "request_id": at, "forms": forms, "read": ids[1]}
        attempt(doors[way], "POST /v1/calls", calls=[call], **body)
    doors[way](f"DELETE /v1/leases/{lease}")


@settings(max_examples=200)
@given(data=st.data(), args=st.lists(operands, min_size=2, max_size=2), way=st.integers(0, 1))
def test_any_graph(doors, data, args, way):
    nodes = [{"name": name, "op": "input"} for name in "xy"]
    for name in "abc"[: data.draw(st.integers(1, 3))]:
        refs = st.sampled_from([ref(node["name"]) for node in nodes])
        op = data.draw(st.sampled_from(sorted(OPS)))
        given, named = arguments(data.draw, op, lambda _, refs=refs: refs | number_lists)
        nodes.append({"name": name, "op": op, "args": given, "kwargs": named})
    nodes.append({"name": "result", "op": "output", "args": [{"ref": f"{name}/*"}]})
    if data.draw(st.integers(0, 3)) == 3:
        key = data.draw(st.sampled_from(["name", "op", "args", "kwargs"]))
        data.draw(st.sampled_from(nodes))[key] = data.draw(anything)
    attempt(doors[way], "POST /v1/infer", graph={"nodes": nodes}, args=args)
    if graph := attempt(doors[way], "POST /v1/graphs", nodes=nodes):
        attempt(doors[way], f"POST /v1/graphs/{graph['id']}/run", args=args)


names = st.sampled_from([*WORDS, "x", "y", "out", "self", "class", "size", "n", "1", "a b"])
cores = st.lists(st.sampled_from(["m", "n", "0", "3", "007", "size", "m?"]), max_size=2)
sides = st.lists(cores.map(lambda core: f"({','.join(core)})"), min_size=1, max_size=2).map(
    ",".join
)
declarations = st.fixed_dictionaries(
    {"signature": st.builds("{}->{}".format, sides, sides)},
    optional={
        "inputs": st.lists(names, max_size=2),
        "attrs": st.dictionaries(names, st.one_of(scalars, anything), max_size=2),
        "doc": st.sampled_from(WORDS),
    },
)


@settings(max_examples=150)
@given(
    number=st.integers(0, 10**6),
    declaration=declarations,
    args=st.lists(operands, min_size=1, max_size=2),
    way=st.integers(0, 1),
)
def test_any_declaration(doors, number, declaration, args, way):
    path = f"/v1/ops/team.op{number}"
    if attempt(doors[way], f"PUT {path}", **declaration):
        attempt(doors[way], f"GET {path}/kernels", dtype="float32")
        for action in ("infer", "run"):
            attempt(doors[way], f"POST {path}/{action}", args=args)


FIELDS = [*KEYS, "args", "kwargs", "options", "free", "lease", "ttl", "request_id", "signature"]
WRITES = ["POST /v1/tensors", "POST /v1/graphs", "POST /v1/infer", "POST /v1/leases/any"]


@settings(max_examples=200)
@given(
    route=st.sampled_from([*WRITES, "POST /v1/ops/add/run", "PUT /v1/ops/team.any"]),
    body=st.one_of(
        st.dictionaries(st.sampled_from(FIELDS), anything, max_size=2),
        st.fixed_dictionaries({"dtype": st.sampled_from(NAMES), "data": anything}),
    ),
    way=st.integers(0, 1),
)
def test_any_body(doors, route, body, way):
    attempt(doors[way], route, **body)


@settings(max_examples=100)
@given(
    route=st.sampled_from([route for route in ROUTES if route.has_body]),
    name=st.sampled_from(["add", "team.any", "team.any@1", "@", "%00", "a%20b"]),
    values=st.lists(anything, min_size=3, max_size=3),
    shuffler=st.randoms(use_true_random=False),
)
def test_any_values_for_the_keys_of_any_route(doors, route, name, values, shuffler):
    keys = list(route.takes.model_fields)
    body = dict(zip(shuffler.sample(keys, min(len(keys), 3)), values, strict=False))
    attempt(doors[0], f"{route.method} {re.sub('{[a-z]+}', name, route.path)}", **body)
