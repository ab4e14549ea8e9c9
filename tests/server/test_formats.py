"""How JSON, msgpack and frames are chosen, and how each writes a tensor."""

import json

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from server.doors import (
    DECODE,
    ENCODE,
    FRAMES,
    JSON,
    MSGPACK,
    answer_in,
    array_of,
    connect,
    head,
    read_response,
    refused,
    run,
    tensor,
)

ADD, CALL = "/v1/ops/add/run", {"args": [[1, 2], [3, 4]]}


@pytest.mark.parametrize(
    ("sent", "accept", "expected"),
    [
        (JSON, "*/*", JSON),
        (MSGPACK, "*/*", MSGPACK),
        (FRAMES, "", FRAMES),
        (MSGPACK, "text/html", MSGPACK),
        (JSON, MSGPACK, MSGPACK),
        (FRAMES, "Application/JSON; charset=utf-8", JSON),
        (JSON, f"{JSON};q=0.2, {FRAMES}; q=0.9", FRAMES),
        (JSON, f"{JSON};q=0.2;x=1, {FRAMES};Q=0.5, {MSGPACK};q=0.7", MSGPACK),
        (MSGPACK, f"{JSON}, {MSGPACK}", MSGPACK),
        (JSON, f"{MSGPACK};q=0", JSON),
        (JSON, f"{MSGPACK};q=high", MSGPACK),
    ],
)
def test_a_reply_has_the_requests_format_unless_accept_says_otherwise(rest, sent, accept, expected):
    headers = {"Content-Type": sent, "Accept": accept}
    response = rest.post(ADD, content=ENCODE[sent](CALL), headers=headers)
    assert response.headers["Content-Type"] == expected
    assert array_of(DECODE[expected](response.content)["outputs"][0]).tolist() == [4, 6]


@pytest.mark.parametrize("content_type", ["", "text/plain", "application/x-www-form-urlencoded"])
def test_any_other_content_type_is_read_as_json(rest, content_type):
    response = rest.post(ADD, content=json.dumps(CALL), headers={"Content-Type": content_type})
    assert response.json()["outputs"][0]["data"] == [4, 6]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_read(by_json, encoding):
    body = json.dumps(CALL, indent=2).replace("\n", "\r\n").encode(encoding)
    assert by_json.raw(body)["outputs"][0]["data"] == [4, 6]


def test_an_offer_of_http_2_does_not_lose_the_body(server):
    """Java's HttpClient makes this offer by default, and so does curl --http2."""
    body = json.dumps(CALL).encode()
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with connect(server.url) as connection:
        for _ in range(2):
            connection.sendall(head(f"POST {ADD}", {**offer, "Content-Length": len(body)}) + body)
            assert answer_in(read_response(connection))["outputs"][0]["data"] == [4, 6]


@pytest.mark.parametrize(
    ("written", "data"),
    [
        (tensor("int8", [[1, 2], [3, 4]]), [1, 2, 3, 4]),
        (tensor("int8", [1, 2, 3, 4], [2, 2]), [1, 2, 3, 4]),
        (tensor("int8", [2.0, True]), [2, 1]),
        (tensor("bool", [0, True]), [False, True]),
        (tensor("int64", [2**53 + 1, 1.0]), [2**53 + 1, 1]),
        (tensor("uint64", [2**64 - 1, 0]), [2**64 - 1, 0]),
        (tensor("float32", 3), [3.0]),
        (tensor("float32", [], [0, 3]), []),
        (tensor("bfloat16", [1.005859375]), [1.0078125]),
        (tensor("float16", ["NaN", "Infinity", "-Infinity"]), ["NaN", "Infinity", "-Infinity"]),
        (tensor("complex64", [[1, "NaN"], [-0.0, 2]], [2]), [[1.0, "NaN"], [-0.0, 2.0]]),
        (tensor("complex128", [1, 2], []), [[1.0, 2.0]]),
        # JavaScript and Go write the float 1e20 with all of its digits.
        (tensor("float64", [10**20]), [1e20]),
        (tensor("complex128", [[10**20, 0]], [1]), [[1e20, 0.0]]),
    ],
)
def test_json_data_comes_back_flat_and_exact(by_json, written, data):
    out = run(by_json, "copy", written)
    assert repr(out) == repr({"name": "out", **written, "data": data})


def test_non_finite_words_are_numbers_anywhere(by_json):
    assert run(by_json, "softmax", ["-Infinity", 0])["data"] == [0, 1]
    assert run(by_json, "add", [1], "Infinity")["data"] == ["Infinity"]
    assert run(by_json, "full", [1], "NaN")["data"] == ["NaN"]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", 128),
        ("uint8", -1),
        ("uint64", -1),
        ("int64", 2**63),
        ("int64", 2.0**63),
        ("int32", 1.5),
        ("int32", "NaN"),
        ("int64", "Infinity"),
        ("bool", 2),
        ("float16", 65520),
        ("bfloat16", 1e39),
        ("float32", -1e39),
    ],
)
def test_a_value_that_does_not_fit_is_refused(door, dtype, value):
    with refused(422, f"does not fit in {dtype}", OverflowError):
        run(door, "copy", tensor(dtype, [0, value]))


@pytest.mark.parametrize("number", ["1e999", "-1" + "0" * 400])
def test_a_json_number_beyond_float64_does_not_become_infinite(by_json, number):
    with refused(422, "does not fit in float64", OverflowError):
        by_json.raw(f'{{"dtype": "float64", "data": [{number}]}}', "POST /v1/tensors")


def test_a_long_reply_is_whole(door):
    assert_array_equal(array_of(run(door, "arange", 300_000)), np.arange(300_000))


def by_msgpack(rest, op, *args):
    body = msgpack.packb({"args": args}, default=msgpack_numpy.encode)
    response = rest.post(f"/v1/ops/{op}/run", content=body, headers={"Content-Type": MSGPACK})
    return answer_in(response)["outputs"][0]


def test_msgpack_data_is_a_little_endian_bin_in_c_order(rest):
    out = by_msgpack(rest, "permute_dims", tensor("int16", b"\1\0\2\0\3\0\0\1", [2, 2]), [1, 0])
    assert out["data"] == b"\1\0\3\0\2\0\0\1"


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype="float32").reshape(2, 3).T,
        np.array([1, 258], ">i2"),
        np.array([1 + 2j], ">c8"),
        np.array([True, False]),
        np.empty((0, 3), "uint8"),
        np.array(2.5, "float16"),
        np.float32(3),
        np.complex64(1 - 1j),
    ],
    ids=repr,
)
def test_the_layout_of_msgpack_numpy_is_accepted(rest, array):
    expected = np.asarray(array, array.dtype.name)
    assert_array_equal(array_of(by_msgpack(rest, "copy", array)), expected, strict=True)


@pytest.mark.parametrize(
    ("array", "name"),
    [
        (np.array([None]), "object"),
        (np.zeros(1, [("a", "f4")]), "structured"),
        (np.array(["a"]), "string"),
    ],
)
def test_other_msgpack_numpy_dtypes_are_refused_by_name(rest, array, name):
    with refused(422, name, TypeError):
        by_msgpack(rest, "copy", array)


def test_any_byte_but_zero_is_true(rest):
    assert by_msgpack(rest, "copy", tensor("bool", b"\0\2\xff", [3]))["data"] == b"\0\1\1"
