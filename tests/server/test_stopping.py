"""SIGTERM fails the readiness routes, refuses new work, finishes what is running, and exits."""

import contextlib
import json
import signal
import socket
import subprocess

import numpy as np
import pytest

import opyard
from opyard._core.wire.channel import Channel
from server.doors import answer_in, open_door, read_response, refused, run
from server.peers import message, opened
from support.servers import ServerProcess
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.heavy

X = np.arange(2**25, dtype=np.uint8)  # more than the sockets' own buffers hold


def begin_call(way, server):
    """It is under way until its reply is read."""
    connection = opened(way, server.url)
    connection.sendall(message(way, "POST /v1/ops/negative/run", args=[X]))
    connection.recv(1, socket.MSG_PEEK)
    return connection


def stop(server, probe):
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: probe.client.get("/readyz").status_code == 503)


def test_running_calls_finish_and_new_ones_are_refused(data_dir):
    with (
        ServerProcess(data_dir) as server,
        open_door("json", server.url) as probe,
        open_door("json", server.url) as old_http,
        open_door("stream", server.url) as old_stream,
        begin_call("http", server) as http,
        begin_call("stream", server) as stream,
        opened("http", server.url) as uploading,
    ):
        run(old_http, "add", 1, 2)
        upload = message("http", "POST /v1/ops/max/run", args=[X])
        uploading.sendall(upload[:-1])
        stop(server, probe)

        for path in ("/readyz", "/v2/health/ready"):
            response = probe.client.get(path)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        for path in ("/healthz", "/v2/health/live", "/metrics"):
            assert probe.client.get(path).status_code == 200
        for door in (probe, old_http, old_stream):
            with refused(503, "stopping", opyard.Unavailable):
                run(door, "add", 1, 2)
        with refused(503, "stopping"):
            open_door("stream", server.url)

        uploading.sendall(upload[-1:])
        assert answer_in(read_response(uploading))["outputs"][0]["data"] == 255
        for reply in (answer_in(read_response(http)), Channel(stream).receive(np.empty)[0]):
            np.testing.assert_array_equal(reply["outputs"][0]["data"], -X)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("way", ["drain-seconds", "second Ctrl-C"])
def test_calls_that_do_not_end_are_cut_off(data_dir, way):
    flags = ["--stall-seconds", 1000, "--drain-seconds", 0.2 if way == "drain-seconds" else 1000]
    with (
        ServerProcess(data_dir, *flags, stderr=subprocess.PIPE) as server,
        begin_call("http", server),
        begin_call("stream", server),
        contextlib.closing(server.process.stderr) as log,
    ):
        server.process.send_signal(signal.SIGINT)
        assert json.loads(log.readline())["calls"] == 2
        if way == "second Ctrl-C":
            server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        (last,) = map(json.loads, log)
        assert (last["level"], last["calls"]) == ("warning", 2)
