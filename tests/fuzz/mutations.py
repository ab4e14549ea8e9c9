"""Small random changes to bytes, to text and to documents. Most leave an input nearly right."""

import math

import msgpack
import numpy as np

from opyard._core.wire.tensors import to_numbers
from support.ops_values import DTYPES, edges, kind, leaves, mapped, ordinary

MARK = "zqx"
"""It is in no text of ours, so it shows where a caller's has gone."""

SMALL = [-3, -2, -1, 0, 1, 2, 3, 4, 5, 8, 33]
INTEGERS = [*SMALL * 3, 255, 2**16, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.0, -0.0, 0.5, -1.0, 2.0, 1e-320, 1e30, 1e308, math.inf, -math.inf, math.nan]
MARKED = [
    *(MARK, f"_{MARK}", f"{MARK}.{MARK}", f"*/{MARK}/*", f'"{MARK}\\', f"\n#error {MARK}\n"),
    *(f"{{{MARK}}}", f"%s{MARK}%n", f"{MARK}\0", f"é{MARK}", f"../{MARK}", f"');{MARK}--"),
]
WORDS = [
    *("", " ", "\0", "\ud800", "²", "٣", "@", "@0", "@" + "9" * 30, "(", "*", "...", "x" * 300),
    *("NaN", "-Infinity", "x/out", "x/*", "x/out:S(0)", "cuda", "cpu:9", "cluster", "S(1)", "P"),
    *("self", "size", "dtype", "shape", "data", "id", "ref", "complex", "graph", "attribute"),
    *("input", "output", "variable", "fused", "gradient", "onnx.If", "expansion", "numpy"),
    *(">f4", "O", "f4,f4", "(2,)f4", "a", "M8[s]", "?", *(each.name for each in DTYPES)),
]
_OTHERS = [None, None, True, False, 10**30, 10**400, b"", b"\xff" * 4, msgpack.Timestamp(1)]
# msgpack's headers of each kind, and the ends of each range
_BYTES = bytes([0, 1, 0x7F, 0x80, 0x8F, 0x90, 0x91, 0x9F, 0xA0, 0xBF, *range(0xC0, 0xE1), 0xFF])


def spliced(rng, sequence, pieces):
    """Bytes or text, with a part cut, repeated or overwritten, or one of `pieces` put in."""
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randint(0, len(sequence))
        end = start + rng.choice([0, 1, 1, 2, 4, 16])
        part, piece = sequence[start:end], rng.choice(pieces)
        repeated = (part or piece) * rng.choice([2, 3, 45, 200, 1100])
        middle = rng.choice([piece, piece, piece + part, part[:0], part[::-1], repeated])
        sequence = sequence[:start] + middle + (sequence[end:] if rng.random() < 0.95 else part[:0])
    return sequence


def mutated_bytes(rng, data):
    pieces = [bytes([rng.choice(_BYTES)]), rng.randbytes(1), bytes([rng.choice(_BYTES), 255, 255])]
    return spliced(rng, data, pieces)


def text(rng):
    return rng.choice(rng.choice([MARKED, WORDS]))


def array(rng, shape=None, dtype=None):
    shape = rng.choices([0, 1, 1, 2, 2, 3, 4], k=rng.randrange(5)) if shape is None else shape
    dtype, numbers = dtype or rng.choice(DTYPES), np.random.default_rng(rng.getrandbits(32))
    if kind(dtype) != "c" and rng.random() < 0.3:
        return np.asarray(numbers.choice(edges(dtype), shape), dtype)
    return ordinary(numbers, shape, dtype)


def written(document, binary=False):
    """With each array as JSON or plain msgpack has it."""

    def tensor(x):
        data = x.tobytes() if binary else to_numbers(x.ravel())
        return {"dtype": x.dtype.name, "shape": list(x.shape), "data": data}

    return mapped(tensor, document)


def anything(rng, depth=2):
    makers = [
        lambda: rng.choice(INTEGERS),
        lambda: rng.choice([*FLOATS, *_OTHERS]),
        lambda: text(rng),
        lambda: array(rng),
        lambda: {"complex": rng.choices(FLOATS, k=2)},
        lambda: [anything(rng, depth - 1) for _ in range(rng.randrange(4))],
        lambda: {text(rng): anything(rng, depth - 1) for _ in range(rng.randrange(3))},
    ]
    return rng.choice(makers if depth else makers[:3])()


def _similar(rng, value):
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value - 1, value + 1, -value, *rng.choices(INTEGERS, k=3)])
        case float():
            return rng.choice(FLOATS)
        case str():
            return rng.choice([text(rng), value + text(rng), spliced(rng, value, [*value, "-"])])
        case bytes():
            return mutated_bytes(rng, value)
        case np.ndarray():
            shape = [min(n, 4) for n in _similar(rng, list(value.shape))[:4] if type(n) is int]
            same = array(rng, list(map(abs, np.clip(shape, -4, 4).astype(int))), value.dtype)
            return rng.choice([same, array(rng, value.shape), array(rng, value.shape, value.dtype)])
        case list():
            at = rng.randint(0, len(value))
            extra = rng.choice([*value, 0, 1])
            longer = [*value[:at], extra, *value[at:]]
            return rng.choice([longer, value[:at] + value[at + 1 :], value[::-1], [], value * 40])
        case dict() if value:
            rest = dict(value)
            moved = rest.pop(rng.choice(list(rest)))
            return rng.choice([rest, {**rest, text(rng): moved}, {**value, text(rng): moved}])
    return anything(rng)


def stretched(rng, document):
    """With a length made huge, in each array or on one axis. So they are specs, or are empty."""
    lengths = [n for each in leaves(document) for n in each.shape] or [1]
    huge = rng.choice([70_000, 2**20, 2**31 - 1, 2**31, 2**40, 2**56])
    changes = {rng.choice([*lengths, -1]): 0, rng.choice(lengths): huge}
    axis = rng.choice([None, None, None, 0, 0, 1, 2, 3])

    def tensor(x):
        shape = [changes.get(n, n) if axis in (None, at) else n for at, n in enumerate(x.shape)]
        spec = {"dtype": x.dtype.name, "shape": shape}
        return {**spec, "data": []} if 0 in shape else x if shape == [*x.shape] else spec

    return mapped(tensor, document)


def _paths(value, path=()):
    yield path
    if isinstance(value, dict | list) and len(path) < 12:
        for key in value if isinstance(value, dict) else range(min(len(value), 12)):
            yield from _paths(value[key], (*path, key))


def _changed(value, path, change):
    if not path:
        return change(value)
    copy = value.copy()
    copy[path[0]] = _changed(value[path[0]], path[1:], change)
    return copy


def mutated(rng, document):
    """A copy of an object or a list, in which a few values within are changed."""

    def change(value):
        if (how := rng.random()) < 0.7:
            return _similar(rng, value)
        if how < 0.95:
            return anything(rng)
        for _ in range(rng.choice([1, 1, 33, 41, 70, 200])):
            value = [value]
        return value

    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if paths := list(_paths(document))[1:]:
            document = _changed(document, rng.choice(paths), change)
    return document
