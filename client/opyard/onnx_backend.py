"""The `onnx.backend` interface, for tools that are written against it.

Models run on the server of `client=`. Without one, that is the server at OPYARD_URL, or else a
private one. A prepared model is a registered op for as long as it is open.
"""

import atexit
import contextlib
import functools
import os
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import opyard
from opyard._core.onnx import onnx

from onnx.backend import base  # isort: skip  (the line above says how to install it)

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_NAMESPACE = "onnx_backend"


@functools.cache
def _default_client() -> opyard.Client:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(opyard.connect() if os.environ.get("OPYARD_URL") else opyard.local())


def _device(name: str) -> str:
    return "cpu" if name.lower() == "cpu:0" else name.lower()


def _remove(client: opyard.Client, name: str) -> None:
    with contextlib.suppress(opyard.Error):  # the server may have gone first
        client.remove_op(name)


class Prepared(base.BackendRep):
    def __init__(self, client: opyard.Client, model: onnx.ModelProto) -> None:
        name = f"{_NAMESPACE}.m{uuid.uuid4().hex}"
        self._op = client.load_onnx(model, name)
        self.close = weakref.finalize(self, _remove, client, name)
        self._outputs = base.namedtupledict("Outputs", [x.label for x in self._op.schema.outputs])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or one array."""
        if isinstance(inputs, Mapping):
            outputs = self._op(**inputs)
        else:
            outputs = self._op(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(outputs if isinstance(outputs, tuple) else [outputs]))


class Backend(base.Backend):
    """A device is "CPU", "CUDA" or "CUDA:1"."""

    @classmethod
    def supports_device(cls, device: str, client: opyard.Client | None = None) -> bool:
        return (client or _default_client()).has_kernel("add", device=_device(device))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs).close()
        except (opyard.Rejected, opyard.InvalidCall, opyard.LimitExceeded):
            return False
        return cls.supports_device(device, kwargs.get("client"))

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        client = kwargs.get("client") or _default_client()
        return Prepared(client.using(device=_device(device)), model)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        with contextlib.closing(cls.prepare(model, device, **kwargs)) as prepared:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` defaults to the newest."""
        helper, names = onnx.helper, list(filter(None, node.input))
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise opyard.InvalidCall(f"The node has {len(names)} inputs, not {len(inputs)}.")
        arrays = dict(inputs if isinstance(inputs, Mapping) else zip(names, inputs, strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in zip(arrays, map(np.asarray, arrays.values()), strict=True)
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version: Any = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
