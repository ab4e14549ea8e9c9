"""Peers that misbehave, and what a server shows of them."""

import contextlib
import http.client
import io
import json
import socket
import threading
from typing import NamedTuple

import httpx
import msgpack
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from server.doors import (
    FRAMES,
    JSON,
    MSGPACK,
    UPGRADE,
    answer_in,
    array_of,
    connect,
    frame,
    head,
    read_response,
)

FORMATS = ("json", "msgpack", "frames", "kserve")


def figure(url, name, **labels):
    """The sum of a metric's samples that have those labels."""
    text = httpx.get(f"{url}/metrics", trust_env=False, verify=False).raise_for_status().text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def opened(way, url):
    """A bare socket, on which the next thing to send is a message."""
    connection = connect(url)
    if way == "stream":
        connection.sendall(head("GET /v1/stream", UPGRADE))
        assert read_response(connection).status_code == 101
    return connection


def message(way, route, **body):
    if way == "stream":
        return frame({"route": route, **body})
    content = frame(body)
    return head(route, {"Content-Type": FRAMES, "Content-Length": len(content)}) + content


class Negation(NamedTuple):
    """A call over HTTP, as bytes."""

    route: str
    headers: dict
    body: bytes

    def head(self, headers):
        return head(self.route, self.headers | headers)

    def whole(self):
        return self.head({"Content-Length": len(self.body)}) + self.body

    def result(self, response):
        if "/v1/" in self.route:
            return array_of(answer_in(response)["outputs"][0])
        start = int(response.headers["Inference-Header-Content-Length"])
        return np.frombuffer(response.content[start:], "float32")


def negation(format, x):
    """Of a vector of float32, in one of `FORMATS`."""
    if format == "kserve":
        sizes = {"shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        inputs = [{"name": "x", "datatype": "FP32", **sizes}]
        text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        headers = {"Inference-Header-Content-Length": len(text)}
        return Negation("POST /v2/models/negative/infer", headers, text + x.tobytes())
    media_type, encode, data = {
        "json": (JSON, lambda message: json.dumps(message).encode(), x.tolist),
        "msgpack": (MSGPACK, msgpack.packb, x.tobytes),
        "frames": (FRAMES, frame, x.copy),
    }[format]
    body = encode({"args": [{"dtype": "float32", "shape": x.shape, "data": data()}]})
    return Negation("POST /v1/ops/negative/run", {"Content-Type": media_type}, body)


def in_chunks(body, size, extension=b"", trailers=b""):
    chunks = (body[at : at + size] for at in range(0, len(body), size))
    framed = b"".join(b"%x%b\r\n%b\r\n" % (len(each), extension, each) for each in chunks)
    return framed + b"0\r\n%b\r\n" % trailers


class _Recording(io.BytesIO):
    """Stands for a socket, and for the file that Python's HTTP client makes of one."""

    def makefile(self, _):
        return self

    def close(self):
        """The next reply is still to be read."""


def replies_in(data):
    """The whole ones, as Python's own client reads them."""
    recording, replies = _Recording(data), []
    with contextlib.suppress(http.client.HTTPException):
        while recording.tell() < len(data):
            replies.append(read_response(recording))
    return replies


def rest_of(connection):
    """All that comes before the server hangs up."""
    pieces = []
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            pieces.append(piece)
    return b"".join(pieces)


@contextlib.contextmanager
def trickling(connection, byte=b"a"):
    """Sends a byte every 20 ms, for as long as the block lasts and the server listens."""
    ended = threading.Event()

    def trickle():
        with contextlib.suppress(OSError):
            while not ended.wait(0.02):
                connection.send(byte, socket.MSG_NOSIGNAL)

    thread = threading.Thread(target=trickle)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
