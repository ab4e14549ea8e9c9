"""How large an input may be. Each field is a flag of `opyard serve`, listed at /v1/server."""

import dataclasses
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

from opyard._core.errors import LimitExceeded
from opyard._core.spec import MAX_RANK

T = TypeVar("T")


def limit(default: T, help: str, **flag: Any) -> T:
    """A field that is also a flag. One whose name ends in `bytes` is written as a size."""
    return dataclasses.field(default=default, metadata={"help": help, **flag})


@dataclass(kw_only=True)
class Limits:
    json_bytes: int = limit(2**27, "Of a JSON body, once it is inflated.")
    json_containers: int = limit(2**21, "Lists and objects in a JSON body.")
    msgpack_bytes: int = limit(2**30, "Of a msgpack body.")
    msgpack_list_length: int = limit(2**20, "Of one list, in a body or a frame.", min=MAX_RANK)
    msgpack_items: int = limit(2**23, "In all of its lists and maps, which count as 8 each.")
    frame_header_bytes: int = limit(2**25, "Of a frame, less its tensors.")
    kserve_bytes: int = limit(2**30, "Of a KServe body that is compressed.")
    rank: int = limit(MAX_RANK, "Axes of a tensor in a request.", max=MAX_RANK)
    graph_nodes: int = limit(100_000, "In a graph or a model.")
    # Python's stack must hold the deepest lists in each of the deepest graphs.
    graph_nesting: int = limit(16, "Of graphs within graphs, as in nested loops.", max=16)
    list_nesting: int = limit(40, "Of lists in an attribute, or in a node's arguments.", max=40)
    function_nesting: int = limit(32, "Of a model's functions that call one another.", max=128)
    name_length: int = limit(64, "Of each part of an op's or an array's name.", max=256)
    node_name_length: int = limit(128, "Of a node's name.")
    source_length: int = limit(2**20, "Of a kernel's source, in characters.")
    kernel_cases: int = limit(256, "That come with a kernel.")

    def adopt(self, given: "Limits") -> None:
        vars(self).update(vars(given))


LIMITS = Limits()
"""This process's. A server adopts its flags' before it reads any input."""

WIDEST = Limits(**{f.name: f.metadata.get("max", sys.maxsize) for f in dataclasses.fields(Limits)})
"""For a reply and for what is stored, which passed the limits of some server, at some time."""


def set_by(name: str) -> str:
    """How a refusal ends."""
    return f"The server's --max-{name.replace('_', '-')} sets this limit."


def exceeded(name: str, detail: str) -> LimitExceeded:
    return LimitExceeded(f"{detail} {set_by(name)}")


def require_rank(rank: int, limits: Limits = LIMITS) -> None:
    if rank > limits.rank:
        raise exceeded("rank", f"A tensor has at most {limits.rank} axes, and this has {rank}.")
