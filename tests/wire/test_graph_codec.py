"""Graphs survive the wire, and their hash means what it says."""

import json

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opyard._core.cache import Cache
from opyard._core.errors import InvalidCall, LimitExceeded
from opyard._core.graph import INPUT, OUTPUT, AttributeRef, Graph, Node, Ref, substitute
from opyard._core.limits import LIMITS, WIDEST
from opyard._core.wire.graphs import decode_graph, encode_graph
from opyard._core.wire.unpacking import unpack
from opyard_service.api.formats.json_parsing import decode_json

CODECS = {
    "json": lambda document: decode_json(json.dumps(document).encode()),
    "msgpack": lambda document: unpack(msgpack.packb(document)),
}


def calling(*args, op="f", **kwargs):
    call = Node("call", op, list(args), kwargs)
    return Graph(
        (Node("x", INPUT, []), Node("y", INPUT, []), call, Node("r", OUTPUT, [Ref("call")]))
    )


literals = st.one_of(
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.sampled_from([None, True, False, "", "NaN", "é", float("nan")]),
    st.sampled_from([AttributeRef("p"), calling(Ref("y"), 1.0)]),
)


@st.composite
def graphs(draw):
    nodes = [Node("x", INPUT, [])]
    for index in range(draw(st.integers(0, 3))):
        value = st.sampled_from([Ref(node.name) for node in nodes]) | literals
        value |= st.lists(value, max_size=2)
        kwargs = draw(st.dictionaries(st.sampled_from("ab"), value, max_size=2))
        nodes.append(Node(f"n{index}", "f", draw(st.lists(value, max_size=2)), kwargs))
    results = draw(st.lists(st.sampled_from(nodes), max_size=2))
    return Graph((*nodes, *(Node(f"r{i}", OUTPUT, [Ref(n.name)]) for i, n in enumerate(results))))


@settings(max_examples=60)
@given(graphs())
def test_a_graph_survives_the_wire(graph):
    for codec in CODECS.values():
        back = decode_graph(codec(encode_graph(graph)))
        assert repr(back) == repr(graph)
        assert back.digest == graph.digest


@settings(max_examples=40)
@given(graphs(), st.randoms(use_true_random=False))
def test_nodes_in_any_order_are_sorted_by_dependency(graph, random):
    nodes = encode_graph(graph)["nodes"]
    random.shuffle(nodes)
    back, seen = decode_graph({"nodes": nodes}), set()
    for node in back.nodes:
        assert {ref.node for ref in node.refs()} <= seen
        seen.add(node.name)
    assert len(seen) == len(nodes)
    assert [n.name for n in back.outputs] == [n["name"] for n in nodes if n["op"] == OUTPUT]


def test_inputs_keep_their_order_wherever_they_stand():
    nodes = encode_graph(calling(Ref("y")))["nodes"]
    graph = decode_graph({"nodes": [nodes[2], nodes[0], nodes[3], nodes[1]]})
    assert [node.name for node in graph.inputs] == ["x", "y"]


@settings(max_examples=40)
@given(graphs())
def test_the_hash_ignores_names_and_the_order_of_keywords(graph):
    def renamed(value):
        return substitute(value, lambda r: Ref(f"{r.node}_", r.output) if type(r) is Ref else r)

    nodes = (
        Node(
            f"{node.name}_",
            node.op,
            renamed(node.args),
            {key: renamed(value) for key, value in reversed(node.kwargs.items())},
        )
        for node in graph.nodes
    )
    assert Graph(tuple(nodes)).digest == graph.digest


def test_the_hash_tells_different_calls_apart():
    values = [
        1,
        1.0,
        True,
        1 + 0j,
        "1",
        [1],
        [1.0],
        0,
        0.0,
        -0.0,
        False,
        None,
        0j,
        complex(0, -0.0),
    ]
    values += [Ref("x"), Ref("y"), Ref("x", "other"), [0, "out"], AttributeRef("x"), "x"]
    values += [calling(1), calling(1.0)]
    different = [calling(1, op="g"), calling(b=1), *map(calling, values)]
    different += [calling(a=value) for value in values]
    for codec in CODECS.values():
        digests = {decode_graph(codec(encode_graph(each))).digest for each in different}
        assert len(digests) == len(different)


@pytest.mark.parametrize("limits", [LIMITS, WIDEST])
def test_graphs_nest_up_to_their_limit(limits):
    graph = calling()
    for _ in range(limits.graph_nesting):
        for _ in range(limits.list_nesting - 1):
            graph = [graph]
        graph = calling(graph)
    assert decode_graph(encode_graph(graph), limits).digest == graph.digest
    with pytest.raises(LimitExceeded, match="nest at most"):
        decode_graph(encode_graph(calling(graph)), limits)


def test_known_nodes_are_shared_but_never_mistaken():
    known = Cache(2**12)
    graphs = [calling(Ref("x"), number) for number in (1, 1.0, True, 0.0, -0.0, "1", [1], 1)]
    decoded = [decode_graph(encode_graph(each), known=known) for each in graphs]
    assert list(map(repr, decoded)) == list(map(repr, graphs))
    assert decoded[0].calls[0] is decoded[-1].calls[0]
    assert decoded[0].inputs[0] is decoded[1].inputs[0]


def test_a_known_node_is_still_checked_against_its_graph():
    known, document = Cache(2**12), encode_graph(calling(Ref("x")))
    decode_graph(document, known=known)
    with pytest.raises(InvalidCall, match="no node produces"):
        decode_graph({"nodes": document["nodes"][1:]}, known=known)
    with pytest.raises(InvalidCall, match="Two nodes"):
        decode_graph({"nodes": document["nodes"] * 2}, known=known)


def test_only_so_many_nodes_are_known_and_no_long_one():
    known = Cache(2**12)
    for number in range(1000):
        decode_graph(encode_graph(calling(number)), known=known)
    assert len(known) < 2**12 / 32
    long = encode_graph(calling(list(range(1000))))
    first, second = (decode_graph(long, known=known).calls[0] for _ in range(2))
    assert first is not second
