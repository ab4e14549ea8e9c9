"""The table of routes that every transport serves, and what a handler is given."""

import functools
import urllib.parse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from pydantic import BaseModel
from starlette.routing import compile_path

from opyard._core.dtypes import NDArray
from opyard._core.errors import NotFound
from opyard._core.wire.frames import Piece, Template, encode
from opyard_service.api.access import Access
from opyard_service.api.requests import ENVELOPE, Envelope, Message, parse
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import Principal
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.engine import Engine

Reply: TypeAlias = dict[str, Any]
Handler = TypeVar("Handler", bound=Callable[..., Any])


class Run(NamedTuple):
    queue_seconds: float
    batch_size: int
    """How many calls it answered."""


class Context(NamedTuple):
    engine: Engine
    catalog: Catalog
    caller: Principal
    has_left: Callable[[], bool]
    """Whether the caller has gone, so that its queued work can be dropped."""
    access: Access
    write_id: int | str | None = None
    """A request's id. If its whole answer is not remembered under that, its writes are."""
    runs: list[Run] | None = None
    """To be given each run of a plan."""

    @property
    def visible(self) -> Snapshot:
        """The registry, less the ops that the caller may not read."""
        snapshot, limit = self.engine.registry.snapshot, self.caller.owner.reads
        return limit.view(snapshot) if limit else snapshot

    def may_read(self, name: str) -> bool:
        """Of a name that a client has published, or could."""
        return self.caller.owner.may_read(name)

    def writer_of(self, name: str) -> Principal:
        """The author of a write to `name`, if the caller may make one."""
        self.caller.require_name(name)
        return self.caller


Outcome: TypeAlias = Reply | tuple[Template, Sequence[NDArray]]
"""A reply, or a template for it and its tensors."""
Answer: TypeAlias = Callable[[Context, Sequence[Any]], Outcome]


def is_tensor(written: Any) -> bool:
    """Whether a call's argument is an array, a tensor with its data, or the id of one."""
    if type(written) is dict:
        return ("id" in written or "data" in written) and "complex" not in written
    return type(written) is np.ndarray


class Prepared(NamedTuple):
    """A call that is checked and bound. `answer` would take other arrays like these as well."""

    answer: Answer
    tensors: Sequence[Any]
    """As the request wrote them."""
    takes_any_tensors: bool
    """It would take those of other dtypes and shapes too, however they are written."""


Handle: TypeAlias = Callable[..., Reply | Prepared]


@dataclass(frozen=True)
class Route:
    """`handler(context, request, **path_parameters)`. A GET's request is its query string."""

    method: str
    path: str
    handler: Handle
    takes: type[Message]
    gives: type[BaseModel]
    scopes: frozenset[str]
    """A caller needs one of them."""
    follows_registry: bool = False
    """Its reply changes only when the registry does, so it has an ETag."""

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT")

    def answer(self, context: Context, body: Any, parameters: dict[str, str]) -> Reply:
        return reply_of(self.run(context, body, parameters, self.handler))

    def run(
        self, context: Context, body: Any, parameters: dict[str, str], handler: Handle
    ) -> Outcome:
        """`handler` is the route's own, or one that remembers what that gave."""
        request = self.checked(context, body, parameters)

        def answer(context: Context, _: Sequence[Any]) -> Outcome:
            begun = handler(context, request, **parameters)
            return begun.answer(context, begun.tensors) if isinstance(begun, Prepared) else begun

        if ENVELOPE.isdisjoint(body) or not isinstance(request, Envelope):
            return answer(context, ())
        return self.in_envelope(context, body, parameters, answer, (), request.is_replayable)

    def in_envelope(
        self,
        context: Context,
        body: dict[str, Any],
        parameters: dict[str, str],
        answer: Answer,
        tensors: Sequence[Any],
        is_replayable: bool,
    ) -> Outcome:
        """Free what a body that has been checked names, and answer it under its id."""
        owner, id = context.caller.owner, body.get("request_id")
        if free := body.get("free"):
            context.engine.residents.free(free, owner)
        if id is None or not is_replayable:
            return answer(context if id is None else context._replace(write_id=id), tensors)
        first: Reply = context.engine.idempotency.once(
            (owner, body.get("lease"), id, self.path, *parameters.values()),
            lambda: reply_of(answer(context, tensors)),
            lambda reply: len(reply.get("outputs", ())),  # it describes each tensor it made
            CallContext(has_left=context.has_left),
        )
        return first

    def checked(self, context: Context, body: Any, parameters: dict[str, str]) -> Message:
        context.caller.require(self.scopes)
        if context.caller.owner.reads and "op" in parameters and not self._makes_op:
            context.visible.op(parameters["op"])
        return parse(self.takes, body)

    @property
    def _makes_op(self) -> bool:
        return self.method == "PUT" and self.path.endswith("{op}")


Found: TypeAlias = tuple[Route, dict[str, str]]
"""A route, and the parameters in its path."""


def reply_of(outcome: Outcome) -> Reply:
    if not isinstance(outcome, tuple):
        return outcome
    template, tensors = outcome
    return template.write(tensors)


def frame_of(outcome: Outcome) -> tuple[list[Piece], int]:
    return outcome[0].encode(outcome[1]) if isinstance(outcome, tuple) else encode(outcome)


class Routes(list[Route]):
    def add(
        self,
        route: str,
        takes: type[Message],
        gives: type[BaseModel],
        scopes: str = "read",
        **traits: bool,
    ) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            method, path = route.split()
            self.append(
                Route(method, path, handler, takes, gives, frozenset(scopes.split()), **traits)
            )
            return handler

        return declare

    def finder(self) -> Callable[[str], Found]:
        """Finds the route for text such as "POST /v1/ops/add/run"."""
        patterns = [(route, compile_path(route.path)[0]) for route in self]

        @functools.lru_cache(maxsize=1024)
        def find(text: str) -> Found:
            method, _, path = text.partition(" ")
            for route, pattern in patterns:
                if route.method == method and (match := pattern.match(urllib.parse.unquote(path))):
                    return route, match.groupdict()
            raise NotFound(f"There is no route {text[:200]!r}.")

        return find
