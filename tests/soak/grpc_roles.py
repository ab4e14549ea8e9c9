"""What clients do over gRPC: call as Triton's do, and send what no good client would."""

import contextlib
import threading

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

import opyard
from soak.roles import Wrong, bare_http, same
from support.kserve import DIRECT, INFER, grpc_address, raw_request

MOST_MESSAGE_BYTES = 2**23
"""The server's --max-kserve-bytes."""
_STREAM = INFER.replace("ModelInfer", "ModelStreamInfer")
_PATIENCE_SECONDS = 100
_SERVER_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@contextlib.contextmanager
def _channel(visit):
    with bare_http():
        address = grpc_address(visit.yard.url, timeout=_PATIENCE_SECONDS)
    try:
        with grpc.insecure_channel(address, DIRECT) as channel:
            yield channel
    except grpc.RpcError as error:
        kind = opyard.Unavailable if error.code() in _SERVER_GONE else opyard.Error
        raise kind(f"{error.code()}: {error.details()}") from None


def _negative(x):
    return raw_request("negative", x=x).SerializeToString()


def _check(reply, x):
    same(np.frombuffer(reply.raw_output_contents[0], np.float32), -x)


def _call(channel, data):
    reply = channel.unary_unary(INFER)(data, timeout=_PATIENCE_SECONDS)
    return service_pb2.ModelInferResponse.FromString(reply)


def grpc_calls(visit):
    x, rows = visit.numbers(visit.random.choice([32, 2**18])), visit.numbers(3, 32)
    with _channel(visit) as channel:
        _check(_call(channel, _negative(x)), x)
        replies = channel.stream_stream(_STREAM)(map(_negative, rows), timeout=_PATIENCE_SECONDS)
        for reply, row in zip(replies, rows, strict=True):
            _check(service_pb2.ModelStreamInferResponse.FromString(reply).infer_response, row)


def bad_grpc_calls(visit):
    """A malformed, an oversized, a slow and an abandoned one. The next call must still work."""

    def silence():
        yield whole
        done.wait(_PATIENCE_SECONDS)

    x, done = visit.numbers(2**16), threading.Event()
    whole = _negative(x)
    with _channel(visit) as channel, contextlib.ExitStack() as leaving:
        leaving.callback(done.set)
        leaving.callback(channel.stream_stream(_STREAM)(silence()).cancel)
        for data, expected in (
            (whole[: visit.random.integers(100, len(whole))], grpc.StatusCode.INVALID_ARGUMENT),
            (bytes(MOST_MESSAGE_BYTES + 1), grpc.StatusCode.RESOURCE_EXHAUSTED),
        ):
            try:
                raise Wrong(f"A bad message got {_call(channel, data)}")
            except grpc.RpcError as error:
                if error.code() != expected:
                    raise
        abandoned = channel.unary_unary(INFER).future(whole)
        done.wait(visit.random.uniform(0, 0.005))
        abandoned.cancel()
        _check(_call(channel, whole), x)


GRPC_ROLES = [grpc_calls, bad_grpc_calls]
