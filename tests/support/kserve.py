"""Calling a server with Triton's own clients, and writing a repository for it."""

import contextlib

import httpx
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
INFER = "/inference.GRPCInferenceService/ModelInfer"
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
"""A channel's options, for a connection of its own that no proxy of the environment gets."""


class Triton:
    """One face on the clients of both protocols. What describes the server comes as in JSON."""

    def __init__(self, protocol, address, token=None, **options):
        self.is_grpc = protocol == "grpc"
        self.module = tritonclient.grpc if self.is_grpc else tritonclient.http
        if self.is_grpc:
            options["channel_args"] = [*DIRECT, ("grpc.max_receive_message_length", -1)]
        self.client = self.module.InferenceServerClient(address.rpartition("/")[2], **options)
        self.headers = token and {"authorization": f"Bearer {token}"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def __getattr__(self, name):
        options = {"as_json": True} if self.is_grpc and name.startswith("get_") else {}

        def ask(*args, **kwargs):
            method = getattr(self.client, name)
            return _as_over_http(method(*args, headers=self.headers, **options, **kwargs))

        return ask

    def inputs(self, **arrays):
        return [
            self.module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
                x
            )
            for name, x in arrays.items()
        ]

    def run(self, model, arrays, version="", **options):
        inputs = self.inputs(**arrays)
        return self.client.infer(model, inputs, version, headers=self.headers, **options)

    @contextlib.contextmanager
    def refused(self, status, cause):
        with pytest.raises(InferenceServerException, match=cause) as caught:
            yield
        expected = f"StatusCode.{_STATUSES[status]}" if self.is_grpc else str(status)
        assert caught.value.status() == expected


def _as_over_http(reply, key=None):
    """Protobuf's JSON has strings for long integers, and gRPC wraps some replies."""
    if isinstance(reply, list):
        return [_as_over_http(each, key) for each in reply]
    if isinstance(reply, dict):
        found = {name: _as_over_http(each, name) for name, each in reply.items()}
        return found.get("config", found.get("models", found))
    is_number = key in ("shape", "dims", "count", "ns") or str(key).endswith(("count", "inference"))
    return int(reply) if is_number else reply


def raw_request(model, version="", **arrays):
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version)
    for name, x in arrays.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
        request.raw_input_contents.append(x.tobytes())
    return request


def grpc_address(url, token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    reply = httpx.get(f"{url}/v1/server", headers=headers, trust_env=False, **options)
    return f"127.0.0.1:{reply.raise_for_status().json()['grpc_port']}"


def write_model(repository, name, versions, config=None, **files):
    """`versions` are ONNX models by their numbers."""
    folder = repository / name
    folder.mkdir(parents=True, exist_ok=True)
    for number, proto in versions.items():
        (folder / str(number)).mkdir(exist_ok=True)
        onnx.save(proto, folder / str(number) / "model.onnx")
    for file, text in {"config.pbtxt": config, **files}.items():
        if text is not None:
            (folder / file).write_text(text)
    return folder
