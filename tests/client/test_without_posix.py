"""The client needs nothing that only POSIX has."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_both_clients_work_on_both_transports(server):
    script = Path(__file__).with_name("like_windows.py")
    command = [sys.executable, "-P", "-W", "error", script, server.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["stream", "stream", "http", "http", "int64[]", "3"]
