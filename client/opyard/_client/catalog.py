"""The mirror of the server's op catalog, and `yard.ops`."""

import functools
import inspect
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

from opyard._client.connection import Connection
from opyard._errors import NotFound
from opyard._schema import Schema, decode_schema, unknown_op


class UnknownOp(NotFound, AttributeError, KeyError):
    """Also what `hasattr` and a mapping's users expect."""


class Mirror:
    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self._connection = connection
        self._timeout = timeout
        self._etag: str | None = None
        self._schemas: dict[str, Schema] = {}
        self.refreshed()

    def refreshed(self) -> Mapping[str, Schema]:
        listing = self._connection.query("/v1/ops", etag=self._etag, timeout=self._timeout)
        if listing is not None:
            self._schemas = {entry["name"]: decode_schema(entry) for entry in listing["ops"]}
            self._etag = listing["etag"]
        return self._schemas

    def schema(self, name: str) -> Schema:
        schema = self._schemas.get(name) or self.refreshed().get(name)
        if schema is None:
            raise UnknownOp(unknown_op(name, self._schemas))
        return schema


@functools.lru_cache(maxsize=4096)
def op_path(name: str) -> str:
    return f"/v1/ops/{urllib.parse.quote(name, safe='')}"


class OpFunction(Protocol):
    schema: Schema

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Ops:
    """The server's ops, by attribute or by key. Iterating gives their names."""

    def __init__(
        self, mirror: Mirror, call: Callable[[str, Sequence[Any], Mapping[str, Any]], Any]
    ) -> None:
        self._mirror = mirror
        self._call = call

    def __getitem__(self, name: str) -> OpFunction:
        schema, call = self._mirror.schema(name), self._call

        def op(*args: Any, **kwargs: Any) -> Any:
            return call(name, args, kwargs)

        op.__name__ = op.__qualname__ = name
        op.__module__, op.__doc__ = "opyard", schema.doc
        op.__dict__.update(schema=schema, __signature__=_signature(schema))
        return cast(OpFunction, op)

    def __getattr__(self, name: str) -> OpFunction:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__dict__[name] = op = self[name]
        return op

    def __contains__(self, name: object) -> bool:
        return name in self._mirror.refreshed()

    def __iter__(self) -> Iterator[str]:
        return iter(self._mirror.refreshed())

    def __len__(self) -> int:
        return len(self._mirror.refreshed())

    def __dir__(self) -> list[str]:
        return [name for name in self if name.isidentifier()]

    def __repr__(self) -> str:
        return f"<{len(self)} ops: {', '.join(self)}>"


def _signature(schema: Schema) -> inspect.Signature:
    empty = inspect.Parameter.empty
    defaults = {
        **{each.name: None if each.arity == "optional" else empty for each in schema.inputs},
        **{each.name: empty if each.required else each.default for each in schema.attributes},
    }
    kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters: list[inspect.Parameter] = []
    for name, default in defaults.items():
        # Python lets a required parameter follow a default only as a keyword.
        if default is empty and parameters and parameters[-1].default is not empty:
            kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=default))
    return inspect.Signature(parameters)
