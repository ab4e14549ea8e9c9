"""Graphs of loops and branches, with a few changes that leave their structure nearly right."""

from control.programs import SHAPES, random_program
from fuzz.mutations import INTEGERS, mutated
from server.doors import ref

_OPS = ["while_loop", "cond", "scan", "length", "zeros", "arange", "nonzero", "slice", "assign"]
_OPS += ["reshape", "broadcast_to", "gradient", "random_uniform", "max", "argmax", "squeeze"]


def graphs_in(document):
    yield document
    for node in document["nodes"]:
        for each in node["args"]:
            if isinstance(each, dict) and "graph" in each:
                yield from graphs_in(each["graph"])


def spoiled_program(rng):
    is_smooth = rng.random() < 0.2
    made = random_program(rng.getrandbits(32), smooth=is_smooth, depth=2, size=1)
    document = made[1] if is_smooth else made
    graphs = list(graphs_in(document))
    for graph in rng.sample(graphs, min(len(graphs), rng.choice([0, 1, 1, 1, 2]))):
        _spoil(rng, graph["nodes"])
    return document, is_smooth


def _spoil(rng, nodes):
    calls = [at for at, node in enumerate(nodes) if node["op"] != "input"]
    at, how = rng.choice(calls), rng.random()
    node, earlier = nodes[at], ref(rng.choice(nodes[:at])["name"])
    if how < 0.15:
        nodes[at] = mutated(rng, node)
    elif how < 0.25:
        del nodes[rng.choice([0, at, -1])]
    elif how < 0.35:
        nodes.append({"name": "more", "op": "output", "args": [earlier]})
    elif how < 0.5:
        args = rng.choice([node["args"], [earlier], [[earlier]], [*node["args"][:1], [earlier]]])
        nodes[at] = {**node, "op": rng.choice(_OPS), "args": args}
    else:
        holder, key = rng.choice(list(_leaves(node["args"])))
        holder[key] = rng.choice([earlier, earlier, rng.choice(INTEGERS)])


def _leaves(items):
    for at, each in enumerate(items):
        yield items, at
        if isinstance(each, list):
            yield from _leaves(each)


def expression(rng, depth=3):
    """Of a length, as the infer route takes one."""
    if not depth or rng.random() < 0.4:
        return rng.choice(["n", "m", "n", "m", rng.choice(INTEGERS)])
    operands = [expression(rng, depth - 1) for _ in range(rng.randint(2, 3))]
    return [rng.choice(["+", "*", "*", "//", "min", "max"]), *operands]


def symbolic_question(rng):
    """The fields beside `graph`, for a random program's arguments."""
    lengths = {"n": expression(rng), "m": rng.choice([None, "m", expression(rng)]), 3: 3}
    specs = [{"dtype": "float32", "shape": [lengths[each] for each in x]} for x in SHAPES]
    symbols = {name: rng.choice([2, 5, 5, *rng.choices(INTEGERS, k=2)]) for name in "nm"}
    return {"args": [*specs, {"length": expression(rng)}], "symbols": symbols}
