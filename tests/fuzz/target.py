"""The server that is fuzzed, and what must hold of each of its replies."""

import contextlib
import json
import os
import shlex
import urllib.parse

import grpc
import msgpack
import pytest

import opyard
from fuzz.mutations import MARK, written
from server.doors import FRAMES, JSON, MSGPACK, Http, Stream, frame
from support.kserve import DIRECT, grpc_address
from support.native import native_server
from support.plugins import with_plugins
from support.servers import ONE_ARENA, cap_memory

# The stream waits while Schemathesis runs.
_FLAGS = ("--memory-limit=64MiB", "--idle-seconds=1000000", "--log-level=warning", "--grpc-port=0")


def require_unmarked(source):
    assert MARK not in source.lower(), "A caller's text has reached generated code."


class Target:
    def __init__(self, server, compiled):
        self.url, self._compiled = server.url, compiled
        self._process = server.process
        self.http = {each: Http(self.url, each) for each in (JSON, MSGPACK, FRAMES)}
        self.stream = Stream(self.url)
        self.channel = grpc.insecure_channel(grpc_address(self.url), DIRECT)

    def close(self):
        for door in (self.stream, self.channel, *self.http.values()):
            door.close()

    def send(self, rng, route, /, **body):
        """Through any door whose format can hold it. None, if it is refused."""
        ways = [
            lambda: (self.http[JSON], json.dumps(written(body)), route),
            lambda: (self.http[MSGPACK], msgpack.packb(written(body, binary=True)), route),
            lambda: (self.http[FRAMES], frame(body), route),
            *[lambda: (self.stream, frame({**body, "route": route}))] * 5,
        ]
        for way in rng.sample(ways, len(ways)):
            try:
                door, *request = way()
            except (TypeError, ValueError, OverflowError):
                continue
            with self.blaming(f"{route} {body!a}"):
                return self.judged(lambda: door.raw(*request))  # noqa: B023
        return None

    def judged(self, request):
        try:
            reply = request()
        except opyard.Error as error:
            is_asked_for = isinstance(error, opyard.Timeout)
            assert 400 <= error.status < 500 or is_asked_for, error.detail
            assert "ran out of memory" not in error.detail, f"No limit came first. {error}"
            reply = None
        for step in (reply or {}).get("steps") or ():
            require_unmarked(step.get("source") or "")
        require_unmarked(self._compiled.read())
        return reply

    @contextlib.contextmanager
    def blaming(self, request):
        try:
            yield
        except (AssertionError, opyard.Error) as error:
            error.add_note(f"The request: {request:.3000}")
            raise
        except Exception as error:
            # With a server that hangs or is gone, later inputs would say nothing.
            pytest.fail(f"{error!r}, with the exit code {self._process.poll()}: {request:.3000}")


def quoted(name):
    """As one segment of a path, which no client will shorten."""
    return urllib.parse.quote(name, "@", errors="surrogatepass").replace("..", "%2E%2E") or "_"


@contextlib.contextmanager
def target_in(folder):
    """Its compiler keeps each source that it is given, and it starts with none in its cache."""
    (log := folder / "compiled.c").touch()
    script = f'tee -a {shlex.quote(str(log))} | {os.environ.get("CC") or "cc"} "$@" -O0'
    compiler = {"CC": shlex.join(["sh", "-c", script, "sh"]), "PYTHONPATH": os.getenv("PYTHONPATH")}
    environment = with_plugins(folder, compiler | ONE_ARENA, planted="fuzz.planted:library")
    with (
        native_server(folder / "data", *_FLAGS, env=environment) as server,
        log.open() as compiled,
        contextlib.closing(Target(server, compiled)) as target,
    ):
        cap_memory(server, 2**32)
        yield target
