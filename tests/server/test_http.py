"""The server's own HTTP/1.1: where each request and reply ends, however it is sent."""

import contextlib
import json
import socket

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opyard._core.limits import LIMITS
from server.doors import answer_in, connect, head, read_response
from server.peers import FORMATS, in_chunks, negation, replies_in, rest_of

X = np.arange(6, dtype="float32")
CHUNKED = {"Transfer-Encoding": "chunked"}
CLOSING = head("GET /healthz", {"Connection": "close"})
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

each_format = pytest.mark.parametrize("format", FORMATS)


def replies_to(server, data, *, then_ends=False):
    with connect(server.url) as connection:
        connection.sendall(data)
        if then_ends:
            connection.shutdown(socket.SHUT_WR)
        return replies_in(rest_of(connection))


@each_format
def test_requests_may_come_all_at_once_and_in_chunks(server, format):
    arrays = [X, X + 1, X + 2, np.arange(20_000, dtype="float32"), X + 3]
    calls = [negation(format, x) for x in arrays]
    sent = [
        calls[0].whole(),
        calls[1].whole(),
        calls[2].head(CHUNKED) + in_chunks(calls[2].body, 1),
        calls[3].head(CHUNKED) + in_chunks(calls[3].body, 30_000, b";a=b", b"Trailer: 1\r\n"),
        calls[4].whole(),
    ]
    *replies, _ = replies_to(server, b"".join(sent) + CLOSING)
    for call, reply, x in zip(calls, replies, arrays, strict=True):
        assert_array_equal(call.result(reply), -x)


@each_format
def test_the_body_of_a_refused_request_is_never_taken_for_a_request(server, format):
    call, inner = negation(format, X), head("GET /v1/ops/add", {})
    sent = [
        call._replace(body=inner).whole(),
        call._replace(body=call.body + inner).whole(),
        call._replace(route="POST /nowhere", body=inner).whole(),
        call.head({**CHUNKED, "Origin": "http://elsewhere"}) + in_chunks(inner, 9),
        call.whole(),
    ]
    replies = replies_to(server, b"".join(sent) + CLOSING)
    assert [each.status_code for each in replies] == [400, 400, 404, 403, 200, 200]


@pytest.mark.parametrize(
    "fields",
    [
        b"Content-Length: 5\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: chunked\r\nContent-Length: 5",
        b"Content-Length: 5\r\nContent-Length: 6",
        b"Content-Length: +5",
        b"Content-Length : 5",
        b"Transfer-Encoding: gzip, chunked",
        b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        b"Cookie: a\nContent-Length: 5",
        b"Cookie: a\r\n Content-Length: 5",
    ],
)
@pytest.mark.parametrize("offer", [b"", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
def test_a_length_that_a_proxy_might_read_otherwise_ends_the_connection(server, fields, offer):
    request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n%b%b\r\n\r\n0\r\n\r\n" % (offer, fields)
    assert [x.status_code for x in replies_to(server, request + CLOSING, then_ends=True)] == [400]


def test_a_refusal_outlasts_a_bad_chunk_in_the_body_that_is_skipped(server):
    request = head("POST /nowhere", CHUNKED) + b"zz\r\n" + bytes(2**23)
    assert [x.status_code for x in replies_to(server, request, then_ends=True)] == [404]


@each_format
def test_a_body_is_asked_for_only_once_its_head_has_passed(server, format):
    call = negation(format, X)
    waiting = {"Expect": "100-continue", "Content-Length": len(call.body)}
    with connect(server.url) as connection:
        for _ in range(2):
            connection.sendall(call.head(waiting))
            assert connection.recv(len(CONTINUE)) == CONTINUE
            connection.sendall(call.body)
            assert_array_equal(call.result(read_response(connection)), -X)
        connection.sendall(call.head({**waiting, "Origin": "http://elsewhere"}))
        assert rest_of(connection).startswith(b"HTTP/1.1 403 ")


@each_format
def test_a_body_that_ends_early_runs_nothing(server, format):
    call = negation(format, X)
    assert replies_to(server, call.whole() + CLOSING)[0].is_success  # so it has been prepared
    for whole in (call.whole(), call.head(CHUNKED) + in_chunks(call.body, 50)):
        (reply,) = replies_to(server, whole[:-9], then_ends=True)
        assert (reply.status_code, reply.headers["Connection"]) == (400, "close")


@pytest.mark.parametrize(
    ("format", "limit"), [("json", LIMITS.json_bytes), ("msgpack", LIMITS.msgpack_bytes)]
)
def test_a_chunk_past_the_limit_is_refused_before_it_is_sent(server, format, limit):
    with connect(server.url) as connection:
        connection.sendall(negation(format, X).head(CHUNKED) + b"1\r\n[\r\n%x\r\n" % limit)
        assert read_response(connection).status_code == 413


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_long_reply_ends_as_the_callers_version_allows(server, version):
    body = json.dumps({"args": [300_000]}).encode()
    request = head("POST /v1/ops/arange/run", {"Content-Length": len(body), "Connection": "close"})
    (reply,) = replies_to(server, request.replace(b"1.1", version) + body)
    assert ("Transfer-Encoding" in reply.headers) == (version == b"1.1")
    assert answer_in(reply)["outputs"][0]["data"] == list(range(300_000))


def test_head_gives_the_length_and_no_body(server):
    with contextlib.closing(connect(server.url)) as connection:
        connection.sendall(head("HEAD /v1/ops/add", {}) + head("GET /v1/ops/add", {}) + CLOSING)
        first, _, others = rest_of(connection).partition(b"\r\n\r\n")
    reply = replies_in(others)[0]
    assert b"Content-Length: %d" % len(reply.content) in first
    assert reply.headers["Vary"] == "Accept"
