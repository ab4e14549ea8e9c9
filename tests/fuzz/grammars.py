"""Random valid inputs of the languages that the server parses, and the pieces to spoil them."""

from fuzz.mutations import MARK, MARKED, anything
from opyard_service.registry.conditions import MAX_LENGTH
from server.doors import ref

CONDITION_PIECES = [
    *("(", ")", "[", "]", "[0]", "[::2]", ",", ".", "-", "not ", " in ", " is ", "**", "<<", "/"),
    *("*", "%", "//0", "'", '"', "\\", "'\\d'", "\n", "#", "\0", "\ud800", "é", "1if 1else ", "1j"),
    *("9" * 90, "1e999", "0x", "f'{x}'", "f'{x!r:{", "b''", "...", "None", "lambda:", ":=", "{}"),
    *(".__class__", "min(", "max()", "[x for x in x]", "await ", "yield ", "floats", "x.shape"),
]
_CLOSING = {"(": ")", "[": "]", "{": "}", "'": "'"}
SIGNATURE_PIECES = [*"(),->?|. \t\n0٣é", "->", "()", "(n)", "n,", "9" * 9, "size", *MARKED]


def number(rng, depth=3):
    if not depth or rng.random() < 0.3:
        names = ["size", "ndim", "inputs", "x.size", "x.shape[-1]", "x.shape[2]", "out.ndim"]
        return rng.choice([*names, "0", "1", "2", "7", "64", "2147483648", str(2**70)])
    a, b = number(rng, depth - 1), number(rng, depth - 1)
    forms = [f"({a} {sign} {b})" for sign in ("+", "-", "*", "//", "%")]
    return rng.choice([*forms, f"-{a}", f"min({a}, {b})", f"max({a}, {b})", f"({a}, {b})[1]"])


def condition(rng, depth=2):
    if depth and rng.random() < 0.6:
        a, b = condition(rng, depth - 1), condition(rng, depth - 1)
        return rng.choice([f"{a} and {b}", f"{a} or {b}", f"not ({a})", f"({a}) and {b}"])
    a, b, c = (number(rng, 2) for _ in range(3))
    first, second = rng.choices(["==", "!=", "<", "<=", ">", ">="], k=2)
    dtypes = ["dtype in floats", "x.dtype not in integers", "dtype == 'float32'"]
    forms = [f"{a} {first} {b}", f"{a} {first} {b} {second} {c}", f"{a} in ({b}, {c})"]
    return rng.choice([*forms, *forms, *dtypes, "x.value is None", f"x.shape == ({a}, {b})"])


def pumped(rng, source):
    """Within one wrapping, many times over, which shows work that doubles at each level."""
    sides = ["", "0<", "1+", "-", "not ", "1,", "1 or ", "min(", "(", "[", "{", "x[", "n*", "f'{"]
    before = rng.choice(sides) + rng.choice(["", "("])
    closing = "".join(_CLOSING.get(each, "") for each in reversed(before))
    after = closing + rng.choice(["", "", "<1", "+1", ",", " and 1", "[0]", ":", " x"])
    times = (MAX_LENGTH - len(source)) // (len(before + after) or 1) // rng.choice([1, 1, 4])
    return before * times + source + after * times


def signature(rng):
    def side(names):
        return [rng.choices(names, k=rng.randrange(3)) for _ in range(rng.randint(1, 3))]

    inputs = side(["m", "n", MARK, "x", "dtype", "0", "1", "3", "03", "999999999"])
    outputs = side([*(name for core in inputs for name in core), "2"])
    space = rng.choice(["", "", " "])
    sides = (f",{space}".join(f"({','.join(core)})" for core in each) for each in (inputs, outputs))
    return f"{space}->{space}".join(sides)


def graph(rng, depth=1):
    """Its structure is valid, in any order. Its calls need not be."""
    nodes = [{"name": "x", "op": "input"}, {"name": "w", "op": "variable", "kwargs": {"id": "a"}}]

    def argument():
        read = rng.choice(nodes)["name"]
        hinted = {"ref": f"{read}/out{rng.choice([':S(0)', ':B', '|disable-boxing'])}"}
        inner = {"graph": graph(rng, depth - 1)} if depth else None
        literal = rng.choice([1, -0.0, "a", {"complex": [1, "NaN"]}, {"attribute": "p"}, inner])
        return rng.choice([ref(read), ref(read), [ref(read), [ref("x")]], hinted, literal])

    for at in range(rng.randrange(4)):
        args, kwargs = [argument() for _ in range(rng.randrange(3))], {"axis": argument()}
        nodes.append({"name": f"n{at}", "op": "add", "args": args, "kwargs": kwargs})
    nodes.append({"name": "result", "op": "output", "args": [ref(nodes[-1]["name"])]})
    return {"version": 1, "nodes": rng.sample(nodes, len(nodes))}


def message(rng):
    return {"route": "POST /v1/ops/add/run", "args": [anything(rng) for _ in range(2)]}
