"""The built-in ops, one file a family. Importing a family adds it to `BUILTINS`."""

from opyard_service.ops import (
    arithmetic,
    attention,
    casts,
    creation,
    fused,
    gathers,
    joins,
    logic,
    mathematics,
    matmul,
    neural,
    ordering,
    reductions,
    scans,
    statistics,
    transfers,
    views,
)
from opyard_service.ops.common import BUILTINS

__all__ = [
    "BUILTINS",
    "arithmetic",
    "attention",
    "casts",
    "creation",
    "fused",
    "gathers",
    "joins",
    "logic",
    "mathematics",
    "matmul",
    "neural",
    "ordering",
    "reductions",
    "scans",
    "statistics",
    "transfers",
    "views",
]
