"""How a client reaches its server, seen from a proxy in between."""

import socket
import ssl
import threading
from pathlib import Path

import numpy as np
import pytest
import trustme

import opyard
from client.proxies import answer
from support.servers import server_thread

X = np.arange(6.0)


def assert_calls_work(yard):
    assert yard.ops.add(X, X).tolist() == (2 * X).tolist()
    assert yard.jit(np.negative)(yard.put(X)).tolist() == (-X).tolist()


def test_calls_use_the_stream_after_catalog_queries_too(proxy):
    with opyard.connect(proxy.url) as yard:
        for _ in range(2):
            assert yard.has_kernel("add") and yard.kernels("add") and "add" in yard.ops
            proxy.sent.clear()
            yard.ops.add(X, X)
            assert X.tobytes() in proxy.sent
            assert b"HTTP/1.1" not in proxy.sent
        assert_calls_work(yard)
        assert b"/run HTTP/1.1" not in proxy.sent
        assert yard.transport == "stream"


def test_the_http_transport_never_upgrades(proxy):
    with opyard.connect(proxy.url, transport="http") as yard:
        assert_calls_work(yard)
    assert b"POST /v1/ops/add/run HTTP/1.1" in proxy.sent
    assert b"/v1/stream" not in proxy.sent


@pytest.mark.parametrize("refusal", ["strips the header", "hangs up", 400, 403, 502])
def test_auto_falls_back_to_http_behind_a_proxy_that_passes_no_upgrade(proxy, refusal):
    if refusal == "strips the header":
        proxy.edit_request = lambda data: data.replace(b"\r\nUpgrade:", b"\r\nX-Dropped:")
    else:
        reply = b"" if refusal == "hangs up" else answer(refusal)
        proxy.intercept = lambda data: reply if b"\r\nUpgrade:" in data else None
    with opyard.connect(proxy.url) as yard:
        assert_calls_work(yard)
        assert yard.transport == "http"
    assert b"POST /v1/ops/add/run HTTP/1.1" in proxy.sent
    with pytest.raises((opyard.Unavailable, opyard.Unauthorized)):
        opyard.connect(proxy.url, transport="stream")


def test_tls_carries_the_stream_and_checks_the_certificate(proxy):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    proxy.secured = lambda client: context.wrap_socket(client, server_side=True)
    url = proxy.url.replace("http:", "https:")
    with pytest.raises(opyard.Unavailable, match="certificate"):
        opyard.connect(url)
    with pytest.raises(opyard.InvalidCall, match=r"absent\.pem"):
        opyard.connect(url, verify="absent.pem")
    with authority.cert_pem.tempfile() as trusted:
        for verify in (trusted, Path(trusted), ssl.create_default_context(cafile=trusted), False):
            with opyard.connect(url, verify=verify) as yard:
                assert_calls_work(yard)
                assert yard.transport == "stream"


def test_a_proxy_may_add_a_charset(proxy):
    proxy.edit_reply = lambda data: data.replace(b"json\r\n", b"json; charset=utf-8\r\n")
    with opyard.connect(proxy.url, transport="http") as yard:
        assert_calls_work(yard)


@pytest.mark.parametrize(
    "reply",
    [
        answer(200, b"<html>"),
        answer(404),
        *(answer(200, body, "application/json") for body in (b'{"a": 1}', b"[1]", b"{")),
    ],
)
def test_something_other_than_an_opyard_server_is_named_as_such(proxy, reply):
    proxy.intercept = lambda _: reply
    with pytest.raises(opyard.Unavailable, match="not as an opyard server does"):
        opyard.connect(proxy.url)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_a_call_times_out_and_its_late_answer_reaches_no_other_call(proxy, transport):
    released = threading.Event()
    with opyard.connect(proxy.url, transport=transport) as yard:
        proxy.edit_reply = lambda data: released.wait(30) and data
        with pytest.raises(opyard.Timeout, match=r"0\.05 s"):
            yard.using(timeout=0.05).ops.negative(X)
        with pytest.raises(opyard.Timeout):
            opyard.connect(proxy.url, timeout=0.05)
        released.set()
        assert_calls_work(yard)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_a_put_whose_answer_is_lost_makes_one_array(proxy, rest, transport):
    def lose_one_answer(_):
        proxy.edit_reply = lambda data: data
        raise ConnectionResetError

    with opyard.connect(proxy.url, transport=transport) as yard:
        proxy.edit_reply = lose_one_answer
        array = yard.put(np.ones((1, 1, 1, 1, 1, 1, 7)))
        assert proxy.edit_reply is not lose_one_answer
        listing = rest.get("/v1/tensors").json()["tensors"]
        assert [each["id"] for each in listing if each["shape"] == [*array.shape]] == [array.id]


def test_a_port_where_nothing_listens_is_unavailable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(opyard.Unavailable, match=f"{url}.*opyard serve"):
            opyard.connect(url)


@pytest.mark.parametrize(
    "options",
    [
        {"transport": "ws"},
        {"timeout": 0},
        {"timeout": "1"},
        {"token": "a\nb"},
        {"retry_seconds": -1},
    ],
)
def test_bad_options_are_refused(server, options):
    with pytest.raises(opyard.InvalidCall, match=next(iter(options))):
        opyard.connect(server.url, **options)


def test_the_url_and_the_token_default_to_the_environment(data_dir, monkeypatch):
    with server_thread(data_dir, token="a-test-token") as (url, _):
        monkeypatch.setenv("OPYARD_URL", url.removeprefix("http://") + "/")
        with pytest.raises(opyard.Unauthorized):
            opyard.connect()
        monkeypatch.setenv("OPYARD_TOKEN", "a-test-token\n")
        with opyard.connect() as yard:
            assert (yard.url, yard.transport) == (url, "stream")
            assert_calls_work(yard)
        with pytest.raises(opyard.Unauthorized):
            opyard.connect(token="another")


def test_a_closed_client_says_so(server):
    with opyard.connect(server.url) as yard:
        array = yard.put(X)
    yard.close()
    for call in (array.numpy, lambda: yard.ops.exp(X)):
        with pytest.raises(opyard.Unavailable, match="closed"):
            call()


def test_an_error_from_the_server_names_its_request(any_yard):
    def request_id(failing, *args, **kwargs):
        with pytest.raises(opyard.Error) as raised:
            failing(*args, **kwargs)
        return raised.value.request_id

    ids = [
        request_id(any_yard.ops.add, X, X[:2]),
        request_id(getattr, any_yard.ops, "absent"),
        request_id(any_yard.jit(lambda x: (x @ x[:2]).shape), X),
        request_id(any_yard.jit(lambda x: x + x[:2]), X),
        request_id(any_yard.get, "absent.array"),
    ]
    assert all(ids) and len(set(ids)) == len(ids)
    assert request_id(any_yard.using, timeout=0) is None
