"""The mirror of the server's op catalog, and `yard.ops`."""

import contextlib
import functools
import inspect
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from opyard._client.connection import Connection
from opyard._core.errors import NotFound, UnknownOp
from opyard._core.schema import OpInfo, Schema, decode_schema, unknown_op

_LONGEST_NAME = 300


class Mirror:
    """A built-in op never changes. A registered one is asked for again when it seems to have."""

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self._connection = connection
        self._timeout = timeout
        self._etag: str | None = None
        self.listed: dict[str, Schema] = {}
        self._schemas: dict[str, Schema] = {}
        self.refreshed()

    def refreshed(self) -> Mapping[str, Schema]:
        listing = self._connection.query("/v1/ops", etag=self._etag, timeout=self._timeout)
        if listing is not None:
            self.listed = {entry["name"]: decode_schema(entry) for entry in listing["ops"]}
            self._schemas, self._etag = dict(self.listed), listing["etag"]
        return self.listed

    def schema(self, name: str) -> Schema:
        return self._schemas.get(name) or self.fetch(name)

    def last_seen(self, name: str) -> Schema:
        """With no round trip."""
        if schema := self._schemas.get(name) or self.listed.get(name):
            return schema
        raise UnknownOp(unknown_op(name, self.listed))

    def current(self, name: str) -> Schema:
        """As it is now, which for a registered op takes a round trip."""
        known = self._schemas.get(name)
        return known if known and not known.version else self.fetch(name)

    def fetch(self, name: str) -> Schema:
        try:
            if not is_routable(name):
                raise NotFound(unknown_op(name, self.listed))
            return self.learn(name, self._connection.query(op_path(name), timeout=self._timeout))
        except NotFound as error:
            self.forget(name)
            unknown = UnknownOp(error.detail)
            unknown.request_id = error.request_id
            raise unknown from None

    def learn(self, name: str, entry: Mapping[str, Any]) -> Schema:
        schema = self._schemas[name] = decode_schema(entry)
        return schema

    def forget(self, name: str) -> None:
        self._schemas.pop(name, None)


def is_routable(name: object) -> bool:
    """Any other name would change a route, so the server would never see it as a name."""
    return (
        isinstance(name, str) and bool(name.strip(".")) and "/" not in name and name.isprintable()
    )


@functools.lru_cache(maxsize=4096)
def op_path(name: str) -> str:
    return f"/v1/ops/{urllib.parse.quote(name, safe='')}"


Call: TypeAlias = Callable[[str, Sequence[Any], Mapping[str, Any]], Any]


class OpFunction:
    def __init__(self, name: str, find: Callable[[str], Schema], call: Call) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "opyard"
        self._find, self._call = find, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__name__, args, kwargs)

    def __get__(self, *_: object) -> "OpFunction":
        """With this, `help` and `inspect` take it for a function."""
        return self

    @property
    def schema(self) -> OpInfo:
        return self._find(self.__name__).info

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return self.schema.doc

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self.schema)

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"


class Ops:
    """The server's ops, by attribute or by key. Iterating gives their names."""

    def __init__(self, mirror: Mirror, call: Call) -> None:
        self._mirror = mirror
        self._call = call

    def __getitem__(self, name: str) -> OpFunction:
        self._mirror.schema(name)
        return OpFunction(name, self._mirror.current, self._call)

    def __getattr__(self, name: str) -> OpFunction:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__dict__[name] = op = self[name]
        return op

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and len(name) <= _LONGEST_NAME:
            with contextlib.suppress(NotFound):
                return bool(self._mirror.fetch(name))
        return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._mirror.refreshed())

    def __len__(self) -> int:
        return len(self._mirror.refreshed())

    def __dir__(self) -> list[str]:
        return [name for name in self if name.isidentifier()]

    def __repr__(self) -> str:
        return f"<{len(self)} ops: {', '.join(self)}>"


def _signature(schema: OpInfo) -> inspect.Signature:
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
