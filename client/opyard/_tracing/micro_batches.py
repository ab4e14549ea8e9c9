"""Which of a jit function's arguments are its batch, and in how many pieces that runs."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from opyard._core.errors import InvalidValue
from opyard._tracing.trees import flatten

BatchArgs: TypeAlias = int | str | Sequence[int | str]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class MicroBatches:
    def __init__(self, pieces: int, batch_args: BatchArgs) -> None:
        self._pieces = pieces
        self._args = list(batch_args) if isinstance(batch_args, tuple | list) else [batch_args]
        if type(pieces) is not int or pieces < 1:
            raise InvalidValue(f"micro_batches is a positive integer, not {pieces!r}.")
        if not self._args or any(type(a) not in (int, str) for a in self._args):
            raise InvalidValue(
                "micro_batches needs batch_args: the positions or the names of the arguments "
                "whose axis 0 is the batch, as in batch_args=(0, 1)."
            )

    def options(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: Sequence[int],
    ) -> dict[str, Any]:
        """Of a call. `inputs` says which of the arguments' leaves are the graph's inputs."""
        given, leaves, names = {}, list[Any](), _positional_names(function)
        for key, argument in itertools.chain(enumerate(args), kwargs.items()):
            first = len(leaves)
            flatten(argument, leaves)
            arrays = [at for at in range(first, len(leaves)) if getattr(leaves[at], "ndim", 0)]
            given[names.get(key, key)] = arrays
        batch: list[int] = []
        for key in self._args:
            if not (arrays := given.get(names.get(key, key), [])):
                raise InvalidValue(f"batch_args names {key!r}, but that is given no array of rows.")
            if not set(arrays) <= set(inputs):
                raise InvalidValue(f"The batch {key!r} shares memory with a write. Pass a copy.")
            batch += map(inputs.index, arrays)
        return {"micro_batches": self._pieces, "batch_inputs": batch}


def _positional_names(function: Callable[..., Any]) -> dict[Any, str]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return dict(enumerate(each.name for each in parameters if each.kind in _POSITIONAL))
    return {}
