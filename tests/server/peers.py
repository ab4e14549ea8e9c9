"""Peers that misbehave, and what a server shows of them."""

import contextlib
import socket
import threading

import httpx
from prometheus_client.parser import text_string_to_metric_families

from server.doors import FRAMES, UPGRADE, connect, frame, head, read_response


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
