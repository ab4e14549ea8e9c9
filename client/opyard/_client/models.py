"""Sending an ONNX model: its large tensors one by one, and then the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._client.calls import Caller
from opyard._client.progress import whole
from opyard._core.errors import LimitExceeded, within
from opyard._core.onnx_files import detached


def send_model(
    caller: Caller,
    route: str,
    source: Any,
    *,
    replace: bool,
    progress: Callable[[int, int], None] | None,
) -> Any:
    model, large = detached(source)
    request = {"model": np.frombuffer(model.SerializeToString(), np.uint8), "replace": replace}
    sent, total = 0, sum(array.nbytes for array in large.values())
    if large:  # a refusal should come before the upload
        caller.request(route, {**request, "dry_run": True})
    held = {}
    try:
        with whole("sending", total, is_shown=progress is None) as meter:
            tell = progress or (lambda sent, _: meter.reach(sent))
            for key, array in large.items():
                tell(sent, total)
                try:
                    held[key] = caller.put(array, "cpu")
                except LimitExceeded as error:
                    raise within(f"The model has {total:,} bytes of weights", error) from None
                sent += array.nbytes
            tell(sent, total)
        ids = {key: {"id": each.id} for key, each in held.items()}
        return caller.request(route, {**request, "tensors": ids})
    finally:
        held.clear()  # a traceback would keep them resident
