"""The route that runs many calls in order, for a client that has not waited for each."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from opyard._core.cache import Cache
from opyard._core.errors import Error, InvalidValue
from opyard._core.spec import Spec
from opyard._core.wire.graphs import decode_graph
from opyard._core.wire.ids import id_prefix
from opyard._core.wire.tensors import encode_spec
from opyard_service.api import replies
from opyard_service.api.requests import Batch, CallForm, Options, parse
from opyard_service.api.routes.running import count_failure, slicing_of, target_of
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.devices.meters import OTHER
from opyard_service.devices.queue.call_context import SLICE_SECONDS, CallContext
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.residents import Owner
from opyard_service.runtime.slices import Slicing
from opyard_service.runtime.work import GRAPH, Inputs, Work, bind, graph_work

_KEPT_FORM_BYTES, _LONGEST_KEPT_FORM = 2**19, 2**12
_FORM_OVERHEAD = 256

routes = Routes()


class _Form:
    """One that is checked and bound. It holds no tensor."""

    def __init__(self, written: Any, snapshot: Snapshot) -> None:
        form = parse(CallForm, written)
        self.options = options = form.options or Options()
        self.target = target_of(options)
        self.slicing: Slicing | None = None
        if options.profile:
            raise InvalidValue("A batch gives no profile.")
        if form.graph is not None and form.op is None and not (form.args or form.kwargs):
            graph = decode_graph(form.graph)
            self.label, self._inputs = GRAPH, len(graph.inputs)
            self._work: Callable[[Sequence[Any], Inputs], Work] = functools.partial(
                graph_work, graph
            )
        elif form.op is not None and form.graph is None:
            bound, inputs = bind(snapshot.op(form.op).schema, form.args, form.kwargs)
            if any(type(each) is not dict or each for each in inputs):
                raise InvalidValue("A form has {} in the place of each tensor.")
            self.label, self._inputs = bound.label, len(inputs)
            self._work = bound.work
            self.slicing = slicing_of(bound.label, form.args, form.kwargs, options)
        else:
            raise InvalidValue("A form has an op and its arguments, or else a graph.")

    def work(self, args: Sequence[Any], inputs: Inputs) -> Work:
        if len(args) != self._inputs:
            raise InvalidValue(f"The form takes {self._inputs} tensors, not {len(args)}.")
        return self._work(args, inputs)


_FORMS: Cache[tuple[bytes, Owner, str, int], _Form] = Cache(_KEPT_FORM_BYTES)
"""By their bytes, their owner, who may not see every op, the server and its registry."""


@routes.add("POST /v1/calls", Batch, replies.Batch, "run")
def run_batch(context: Context, batch: Batch) -> Reply:
    """Run calls in order, and keep their results under ids that the caller has chosen.

    The reply counts those that have run, which is at least one. Send the others again. An error
    is the first call's, and means that none has run.
    """
    prefix = id_prefix(batch.lease)
    for call in batch.calls:
        if call.form >= len(batch.forms):
            raise InvalidValue(f"There is no form {call.form}, since {len(batch.forms)} are given.")
        for id in call.ids:
            if not id.startswith(prefix):
                raise InvalidValue(
                    f"Under this lease, an id starts with {prefix!r}, unlike {id!r}."
                )
    owner = context.caller.owner
    waiting = CallContext(None, context.has_left, owner, batch.lease)
    key = (owner, batch.lease, batch.request_id, "calls")
    run = functools.partial(_run_some, context, batch)
    reply = {"done": (done := context.engine.idempotency.once(key, run, lambda _: 1, waiting))}
    if batch.read is not None and done >= len(batch.calls):
        return reply | _read(context, batch.read, waiting)
    return reply


def _run_some(context: Context, batch: Batch) -> int:
    """It stops before a call that fails, which has had no effect, and will be the next request's
    first. It also stops after a while, so that no caller keeps a thread, or outlasts its token."""
    engine, owner = context.engine, context.caller.owner
    end, forms = time.monotonic() + SLICE_SECONDS, dict[int, _Form]()
    for done, call in enumerate(batch.calls):
        form = work = None
        try:
            if (form := forms.get(call.form)) is None:
                form = forms[call.form] = _form_of(context, batch.forms[call.form])
            if call.free:
                engine.residents.free(call.free, owner)
            work = form.work(call.args, engine.inputs(owner, form.options.device))
            _run(context, form, work, call.ids, batch.lease)
        except Exception as error:
            if done:
                return done
            count_failure(context, form.label if form else OTHER, work, error)
            if isinstance(error, Error) and form and form.label != GRAPH:
                error.context.pop("node", None)  # the caller sent no graph
            raise
        if time.monotonic() > end:
            return done + 1
    return len(batch.calls)


def _form_of(context: Context, written: Any) -> _Form:
    engine, packed = context.engine, _packed(written)
    key = (
        packed,
        context.caller.owner,
        engine.residents.boot_id,
        engine.registry.snapshot.generation,
    )
    if (form := _FORMS.get(key)) is None:
        form = _Form(written, context.visible)
        if packed:
            _FORMS.put(key, form, weight=len(packed) + _FORM_OVERHEAD)
    return form


def _packed(written: Any) -> bytes:
    """Empty for a form that is not to be kept."""
    try:
        packed: bytes = msgpack.packb(written, strict_types=True, buf_size=_FORM_OVERHEAD)
    except (TypeError, ValueError, OverflowError):  # it holds a tensor, or nests too deep
        return b""
    return packed if len(packed) <= _LONGEST_KEPT_FORM else b""


def _run(context: Context, form: _Form, work: Work, ids: list[str], lease: str) -> None:
    engine, owner, options = context.engine, context.caller.owner, form.options
    if ids and not options.keep:
        raise InvalidValue("A call with ids needs the option keep.")
    if form.slicing and (view := form.slicing.take(work.inputs.tensors, engine.planner)):
        outputs: Sequence[Any] = [view]
        has_written = False
    else:
        engine.residents.require_unused(ids)  # before it writes
        deadline = options.timeout and time.monotonic() + options.timeout
        waiting = CallContext(deadline, context.has_left, owner, lease)
        outputs, loaded, _ = engine.run(work, form.target, waiting, batch=options.batch)
        has_written = bool(loaded.placed.plan.writes)
    if kept := outputs[: len(ids)]:
        engine.residents.add(kept, owner, lease, None, had_room=has_written, ids=ids[: len(kept)])


def _read(context: Context, id: str, waiting: CallContext) -> Reply:
    """Nothing, if that fails: an error would say that no call has run."""
    try:
        tensor = context.engine.residents.get(id, context.caller.owner)
        data = context.engine.download(tensor, waiting)
    except Error:
        return {}
    assert tensor.storage is not None
    context.engine.transfers[tensor.storage.device, "out"] += data.nbytes
    return {"read": {**encode_spec(Spec.of(data)), "data": data}}
