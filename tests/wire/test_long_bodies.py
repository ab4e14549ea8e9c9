"""Long bodies are parsed in pieces, which must change nothing about what they mean."""

import io
import json
import random
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opyard import LimitExceeded
from opyard._core.dtypes import NAMES, as_dtype
from opyard._core.errors import InvalidCall, Malformed, OutOfRange
from opyard._core.wire import unpacking
from opyard._core.wire.tensors import decode_tensor, from_numbers, to_numbers
from opyard._core.wire.unpacking import unpack, unpack_from
from opyard_service.api.formats import json_parsing
from opyard_service.api.formats.documents import encode_json
from opyard_service.api.formats.json_parsing import decode_json

TEXTS = st.text('ab,:[]{}"\\\né😀', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
)
MANY = 70_000


def streamed(body, reserve=lambda _: None, allocate=np.empty):
    return unpack_from(io.BytesIO(body).readinto, len(body), reserve, allocate)


def outcome(parse, text):
    try:
        return parse(text)
    except (Malformed, OutOfRange):
        return "refused"


@given(VALUES, st.integers(2, 24), st.booleans(), st.integers(0, 2**32))
def test_json_means_the_same_wherever_it_is_cut(value, piece_bytes, is_ascii, seed):
    text, rng = json.dumps(value, ensure_ascii=is_ascii).encode(), random.Random(seed)
    places = [rng.randrange(len(text)) for _ in range(10)]
    damage = [b"", b",", b"[", b"]", b"{", b"}", b'"', b"\\", b":", b"\xff", b"e999"]
    damaged = [text[:at] + rng.choice(damage) + text[at + rng.randrange(2) :] for at in places]
    expected = [outcome(decode_json, each) for each in damaged]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parsing, "PIECE_BYTES", piece_bytes)
        assert repr(decode_json(text)) == repr(json.loads(text))
        assert [outcome(decode_json, each) for each in damaged] == expected


@pytest.mark.parametrize("ending", ["1,,2]}", "1 2]}", '1], "a": tru}', "1]}, 2", "1", '1, "a'])
def test_an_error_in_long_json_has_its_place_in_the_whole(ending):
    text = '{"data": [' + "0.5,\n" * MANY + ending
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text)
    with pytest.raises(Malformed) as caught:
        decode_json(text.encode())
    assert str(expected.value) in str(caught.value)


def test_long_json_keeps_every_other_rule():
    many = "1," * MANY
    with pytest.raises(Malformed, match="'a' is given twice"):
        decode_json(f'{{"a": [{many}1], "a": 2}}'.encode())
    with pytest.raises(OutOfRange, match="1e999"):
        decode_json(f"[{many}1e999]".encode())
    with pytest.raises(Malformed, match="deep"):
        decode_json(b"[" * MANY + b"]" * MANY)
    with pytest.raises(LimitExceeded, match="keys"):
        decode_json(json.dumps(dict.fromkeys(range(2**17 + 1))).encode())
    for encoding in ("utf-8-sig", "utf-16"):
        assert decode_json(f'[{many}"é"]'.encode(encoding)) == [1] * MANY + ["é"]


@pytest.mark.parametrize("before", [0, 9], ids=["short", "long"])
@pytest.mark.parametrize("after", [0, 9], ids=["last", "within"])
def test_the_quick_parser_changes_no_value_and_hides_no_repeated_key(before, after, monkeypatch):
    def among_fractions(item):
        return f"[{'0.125,' * 8 * before}{item}{',0.125' * 8 * after}]".encode()

    monkeypatch.setattr(json_parsing, "PIECE_BYTES", 128)
    numbers = [2**63, 2**64, -(2**63) - 1, 10**30, "-0", "-0.0", "1e-400", "NaN", "0." + "3" * 40]
    for item in [*numbers, r'"\ud800"', '{"a:": ":"}', r'{"\u003a": [{"b": 1}]}']:
        text = among_fractions(item)
        assert repr(decode_json(text)) == repr(json.loads(text))
    for item in ('{"a": 1, "a": 1}', r'{"a": ":", "\u0061": {}}', '[[{"b": {"a": {}, "a": 1}}]]'):
        with pytest.raises(Malformed, match="'a' is given twice"):
            decode_json(among_fractions(item))


@pytest.mark.parametrize("dtype", NAMES)
def test_long_json_has_the_numbers_that_pythons_own_would(dtype):
    """Random bits, so a later piece of floats has some that are not finite."""
    bits = np.random.default_rng(0).bytes(9000 * as_dtype(dtype).itemsize)
    array = np.frombuffer(bits, "uint8") > 127 if dtype == "bool" else np.frombuffer(bits, dtype)
    with np.errstate(invalid="ignore"):
        array = np.concatenate([array[np.isfinite(array)], array[::-9]])
        expected = json.dumps(to_numbers(array))
    assert json.dumps(json.loads(b"".join(encode_json(array)))) == expected


DOCUMENTS = {
    "digits": lambda: [1] * MANY,
    "integers": lambda: list(range(-MANY, MANY)),
    "floats": lambda: [0.5] * MANY,
    "rows": lambda: [[0.5]] * MANY,
    "objects": lambda: [{f"k{at}": "ab"} for at in range(MANY)],
    "empties": lambda: [{}, []] * MANY,
    "words": lambda: ["é😀"] * MANY,
    "wide-text": lambda: ["a" * 10 * MANY + "😀"],
}


@pytest.mark.parametrize("kind", DOCUMENTS)
@pytest.mark.parametrize("format", ["json", "msgpack", "msgpack as it comes"])
@pytest.mark.slow
def test_a_parser_reserves_what_it_takes_before_it_takes_it(format, kind):
    document, reserved = DOCUMENTS[kind](), []
    body = json.dumps(document).encode() if format == "json" else msgpack.packb(document)

    def reserve(nbytes):
        assert tracemalloc.get_traced_memory()[0] < sum(reserved) + 2**17
        reserved.append(nbytes)
        tracemalloc.reset_peak()

    tracemalloc.start()
    try:
        parsed = {"json": decode_json, "msgpack": unpack}.get(format, streamed)(
            body, reserve=reserve
        )
        taken = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert parsed == document
    assert taken <= sum(reserved) + 2**20 < 12 * taken


def test_a_long_bin_becomes_a_tensor_with_no_copy():
    x, arrays = np.arange(MANY, dtype="float32"), []

    def allocate(shape, dtype):
        arrays.append(np.empty(shape, dtype))
        return arrays[-1]

    tensor = {"dtype": "float32", "shape": [MANY], "data": x.tobytes()}
    flags = {"dtype": "bool", "shape": [MANY], "data": b"\x07" * MANY}
    body = msgpack.packb([tensor, msgpack.ExtType(0, bytes(16)), flags])
    tensor, extension, flags = streamed(body, allocate=allocate)
    assert extension == msgpack.ExtType(0, bytes(16))
    assert np.array_equal(found := decode_tensor(tensor, allocate), x)
    assert decode_tensor(flags, allocate).tobytes() == b"\x01" * MANY
    assert len(arrays) == 2
    assert np.shares_memory(found, arrays[0])


@given(
    st.lists(VALUES | st.binary(min_size=30, max_size=300), max_size=4),
    st.integers(1, 99),
    st.integers(0),
)
def test_msgpack_means_the_same_wherever_it_is_cut(value, step, seed):
    whole = msgpack.packb(value, default=str)
    bodies = [whole, whole[: 1 + seed % len(whole)], whole + b"\0"]
    expected = [outcome(unpack, each) for each in bodies]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unpacking, "_STEP", step)
        patch.setattr(unpacking, "SHORT_BYTES", 40)
        assert [outcome(streamed, each) for each in bodies] == expected


@pytest.mark.parametrize("last", [True, -1, 0.5, 2**63, 1j])
def test_the_last_of_many_numbers_decides_their_dtype(last):
    rows = [[True, False]] * MANY + [[True, last]]
    found, expected = from_numbers(rows), np.array(rows)
    assert found.dtype == expected.dtype
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("last", [[1], [1, 300], [1, None], [1, 0.5]])
def test_the_last_of_many_rows_is_checked(last):
    with pytest.raises(InvalidCall):
        decode_tensor({"dtype": "uint8", "data": [[1, 2]] * MANY + [last]}, np.empty)
