"""Bare ways to reach a route, with none of the client's checks in the way."""

import contextlib
import http.client
import json
import socket
import time
import urllib.parse

import httpx
import msgpack
import numpy as np
import pytest

import opyard
from opyard._core.errors import from_problem
from opyard._core.wire import frames
from opyard._core.wire.channel import Channel
from opyard._core.wire.chunked import Assembler
from support.waiting import PATIENCE

JSON, MSGPACK, FRAMES = "application/json", "application/msgpack", frames.MEDIA_TYPE
UPGRADE = {"Connection": "Upgrade", "Upgrade": frames.UPGRADE}


def frame(message):
    return b"".join(frames.encode(message)[0])


def unframe(data):
    assembler = Assembler(np.empty)
    assembler.feed(data)
    return assembler.finish()


ENCODE = {JSON: json.dumps, MSGPACK: msgpack.packb, FRAMES: frame}
DECODE = {JSON: json.loads, MSGPACK: msgpack.unpackb, FRAMES: unframe}


def answer_in(response):
    """The decoded reply. An error must be a well-formed problem, and is raised."""
    if response.is_success:
        return DECODE[response.headers["Content-Type"]](response.content)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    raise from_problem(response.json())


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=PATIENCE)


def head(line, headers):
    fields = "".join(f"{k}: {v}\r\n" for k, v in {"Host": "localhost", **headers}.items())
    return f"{line} HTTP/1.1\r\n{fields}\r\n".encode()


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


class Http:
    def __init__(self, url, media_type=JSON, headers=None):
        self.url, self.media_type = url, media_type
        self.client = httpx.Client(
            base_url=url,
            timeout=PATIENCE,
            trust_env=False,
            verify=False,
            headers={"Content-Type": media_type, **(headers or {})},
        )
        self.close = self.client.close

    def __call__(self, route, **body):
        method, path = route.split(" ")
        if method in ("GET", "DELETE"):
            path += f"?{urllib.parse.urlencode(body)}" if body else ""
            return answer_in(self.client.request(method, path))
        return self.raw(ENCODE[self.media_type](body), route)

    def raw(self, content, route="POST /v1/ops/add/run"):
        return answer_in(self.client.request(*route.split(" "), content=content))

    @contextlib.contextmanager
    def abandoning(self, route, **body):
        """Send a request, and hang up at the end of the block."""
        content = json.dumps(body).encode()
        with connect(self.url) as connection:
            connection.sendall(head(route, {"Content-Length": len(content)}) + content)
            yield


class Stream:
    def __init__(self, url, headers=None):
        self.url, self.socket = url, connect(url)
        self.socket.sendall(head("GET /v1/stream", {**UPGRADE, **(headers or {})}))
        response = read_response(self.socket)
        if response.status_code != 101:
            self.socket.close()
            answer_in(response)
        self._channel = Channel(self.socket)
        self.close = self._channel.close

    def __call__(self, route, **body):
        return self.raw(frame({"route": route, **body}))

    def raw(self, content):
        self._channel.set_deadline(time.monotonic() + PATIENCE)
        self.socket.sendall(content)
        reply, _ = self._channel.receive(np.empty)
        if "error" in reply:
            raise from_problem(reply["error"])
        return reply

    @contextlib.contextmanager
    def abandoning(self, route, **body):
        with contextlib.closing(Stream(self.url)) as other:
            other.socket.sendall(frame({"route": route, **body}))
            yield


def open_door(name, url, headers=None):
    if name == "stream":
        return contextlib.closing(Stream(url, headers))
    media_type = {"json": JSON, "msgpack": MSGPACK, "frames": FRAMES}[name]
    return contextlib.closing(Http(url, media_type, headers))


def run(door, op, *args, **body):
    """The first output of a call, as the reply describes it."""
    return door(f"POST /v1/ops/{op}/run", args=list(args), **body)["outputs"][0]


def tensor(dtype, data, shape=None):
    return {"dtype": dtype, "shape": list(np.shape(data) if shape is None else shape), "data": data}


def array_of(described):
    data, dtype = described["data"], described["dtype"]
    array = np.frombuffer(data, dtype) if isinstance(data, bytes) else np.asarray(data, dtype)
    return array.reshape(described["shape"])


def ref(node):
    return {"ref": f"{node}/out"}


def graph_of(op, *args, inputs=("x",), **kwargs):
    """The nodes of a graph with one call, named `call`."""
    return [
        *({"name": name, "op": "input"} for name in inputs),
        {"name": "call", "op": op, "args": list(args), "kwargs": kwargs},
        {"name": "result", "op": "output", "args": [ref("call")]},
    ]


def memory(door):
    return door("GET /v1/server")["devices"][0]["memory"]


@contextlib.contextmanager
def refused(status, cause, kind=opyard.Error):
    with pytest.raises(kind, match=cause) as caught:
        yield caught
    assert caught.value.status == status, caught.value


def nested(value, depth):
    return nested([value], depth - 1) if depth else value
