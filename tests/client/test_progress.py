"""The bar of a long transfer, in a real terminal."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest

pytestmark = pytest.mark.heavy

ON_EACH_TRANSPORT = """
import asyncio, sys, numpy as np, opyard

large = np.arange(4_000_000.0)

def blocking(transport):
    with opyard.connect(sys.argv[1], transport=transport) as yard:
        assert yard.ops.add(1, 2) == 3
        return yard.put(large).numpy()

async def awaiting(transport):
    async with opyard.AsyncClient(sys.argv[1], transport=transport) as yard:
        return await (await yard.put(large)).numpy()

for way in sys.argv[2:]:
    kind, transport = way.split()
    back = blocking(transport) if kind == "blocking" else asyncio.run(awaiting(transport))
    assert (back == large).all()
    print("done", file=sys.stderr)
"""
WAYS = [f"{kind} {each}" for kind in ("blocking", "awaiting") for each in ("stream", "http")]
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


@pytest.fixture
def stalling(proxy):
    """A link that stops for longer than the bar waits, a quarter of the way into a transfer."""

    def stall():
        passed = 0

        def edit(data):
            nonlocal passed
            before, passed = passed, passed + len(data)
            if (before - 8e6) // 32e6 != (passed - 8e6) // 32e6:
                time.sleep(0.6)
            return data

        return edit

    proxy.edit_request, proxy.edit_reply = stall(), stall()
    return [sys.executable, "-W", "error", "-c", ON_EACH_TRANSPORT, proxy.url]


def on_a_terminal(command, **variables):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1", **variables}
    shown = bytearray()
    with subprocess.Popen(command, stderr=theirs, env=environment) as child:
        os.close(theirs)
        (deadline := threading.Timer(180, child.kill)).start()
        with contextlib.suppress(OSError):  # how a terminal says that its last writer has gone
            while data := os.read(ours, 4096):
                shown += data
        deadline.cancel()
    os.close(ours)
    assert child.returncode == 0, shown.decode()
    return shown.decode()


def test_a_slow_transfer_shows_a_bar_and_takes_it_away(stalling):
    *screens, rest = on_a_terminal([*stalling, *WAYS]).split("done\r\n")
    assert (len(screens), rest) == (len(WAYS), "")
    for way, screen in zip(WAYS, screens, strict=True):
        for direction in ("sending", "receiving"):
            counts = re.findall(rf"opyard: {direction}[^\r]*?([\d.]+)/32\.0 MB", screen)
            assert counts and 0 < float(counts[0]) < 32, (way, screen)
        assert screen.count(HIDE_CURSOR) == screen.count(SHOW_CURSOR) == 2
        assert screen.endswith(ERASE_LINE)


def test_a_models_weights_share_one_bar(stalling, proxy, yard, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]>'
        "total (double[1] x) => (double[1000000] y) { y = Sum(x, a, b, c, d) }"
    )
    for at, name in enumerate("abcd"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(10**6, at + 0.5), name))
    onnx.save(model, path := tmp_path / "total.onnx")
    push = [sys.executable, "-m", "opyard", "push", path, "--name", "progress.total"]
    screen = on_a_terminal([*push, "--url", proxy.url])
    yard.remove_op("progress.total")
    assert set(re.findall(r"opyard: sending[^\r]*?/([\d.]+) MB", screen)) == {"32.0"}
    assert screen.count(HIDE_CURSOR) == screen.count(SHOW_CURSOR) == 1


def test_no_bar_goes_to_a_pipe_or_to_a_user_who_wants_none(stalling):
    command = [*stalling, WAYS[0]]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b"done\n"
    assert on_a_terminal(command, OPYARD_NO_PROGRESS="1") == "done\r\n"
