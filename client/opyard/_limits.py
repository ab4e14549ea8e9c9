"""How large an input may be. Each field is a flag of `opyard serve`, listed at /v1/server."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


def limit(default: T, help: str, **flag: Any) -> T:
    """A field that is also a flag. One whose name ends in `bytes` is written as a size."""
    return dataclasses.field(default=default, metadata={"help": help, **flag})


@dataclass(kw_only=True)
class Limits:
    json_bytes: int = limit(2**27, "Of a JSON body.")

    def adopt(self, given: "Limits") -> None:
        vars(self).update(vars(given))


LIMITS = Limits()
"""This process's. A server adopts its flags' before it reads any input."""
