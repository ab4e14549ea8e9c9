"""Recording a function's calls as a graph."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from opyard._array.array import Array
from opyard._array.number import Number
from opyard._array.symbol import (
    RECORDING,
    Symbol,
    Tracer,
    is_number,
    is_traced_list,
    lineage,
    recording,
    retaken,
    spec_of,
    stacked,
    value_of,
    xp,
)
from opyard._client.calls import (
    LEFT_ITS_TRACE,
    Caller,
    Resident,
    as_declared,
    host_array,
    resident_of,
)
from opyard._core.dtypes import PYTHON_NUMBERS, NDArray
from opyard._core.errors import Error, InvalidCall, InvalidType, InvalidValue, within
from opyard._core.graph import INPUT, OUTPUT, VARIABLE, Graph, Node, Ref
from opyard._core.lengths import Length, is_supposed
from opyard._core.sbp import Sharding, parse_sbp
from opyard._core.schema import Operand, Schema
from opyard._core.spec import Spec
from opyard._core.wire.literals import as_literal
from opyard._tracing.captures import Capture
from opyard._tracing.failures import failures_of, nearest_kind, raised_again
from opyard._tracing.inference import Answers, Inference
from opyard._tracing.length_nodes import INTEGER, LengthNodes
from opyard._tracing.lengths import Lengths
from opyard._tracing.lines import users_line
from opyard._tracing.regions import Region, closed

_MOST_FACTORS = 4
"""The highest power that the server computes by multiplying."""
_LONGEST_MESSAGE = 1000
_FEW = 64  # elements


class Observer(Protocol):
    """The front end, which is told of each use of an array."""

    def is_older_than_step(self, array: Symbol) -> bool:
        """Whether a loop or a branch is being traced, and it was there before."""

    def note_read(self, array: Symbol) -> None: ...
    def note_download(self, root: Symbol) -> None: ...
    def has_made(self, array: NDArray) -> bool:
        """Whether the function made it, and did not capture it."""

    def note_write(self, root: Symbol) -> None:
        """It is about to be written to."""


class Fresh(NamedTuple):
    """An input that the client gets anew for each call."""

    spec: Spec
    supply: Callable[[], Any]


class Trace(Tracer):
    """The backend of traced arrays. A value is a `Ref`, and nodes are named by position."""

    has_specs = True

    def __init__(self, caller: Caller, answers: Answers, lengths: Lengths) -> None:
        self.caller = caller
        self.namespace = caller.root.namespace
        self.captured: dict[Resident | Capture, Ref] = {}
        self.written: dict[Resident, tuple[Symbol, Ref]] = {}
        """The captured arrays that it has written to, and their values since."""
        self.stand_ins: Sequence[Any] = ()
        """What the function gets for its arguments."""
        self.shardings: dict[Ref, Sharding] = {}
        """Of the arguments and captured arrays that are on a cluster."""
        self.failures: list[type[Exception]] = []
        """In order, what each node so far can raise on its data."""
        self._errors: dict[str, Exception] = {}
        """By the name of the node that raises each."""
        self._observer: Observer | None = None
        self._downloaded: set[Resident] = set()
        self._outermost = self._region = Region("the function")
        self._nodes: dict[str, Node] = {}
        self._regions: dict[str, Region] = {}
        self._lines: dict[str, str] = {}
        """These three are by the name of a node, in any region."""
        self._sources: set[Ref] = set()
        self._schemas: dict[str, Schema] = {}
        self.lengths, self.length_nodes = lengths, LengthNodes(lengths)
        self._inference = Inference(caller, answers, lengths, self.length_nodes)

    @contextlib.contextmanager
    def recording(self, observer: Observer) -> Iterator[None]:
        """For as long as the function runs."""
        self.lengths.as_number = lambda length: Number(self, self.tensor(length), python_type=int)
        self._observer = observer
        try:
            with recording(self):
                yield
        finally:
            self.lengths.as_number = self._observer = None

    def argument(self, spec: Spec, sharding: Sharding | None = None) -> Ref:
        """Of the function, or of the region that is being traced."""
        return self._source(INPUT, self._with_own_unknowns(spec), sharding)

    def _with_own_unknowns(self, spec: Spec) -> Spec:
        """A length that depends on data may have been read from an array that is out of reach."""
        if not (self.has_specs and is_supposed(spec.shape)):
            return spec
        return Spec(
            [self.lengths.unknown() if is_supposed(n) else n for n in spec.shape], spec.dtype
        )

    def input(self, spec: Spec) -> Ref:
        with self._within(self._outermost):
            return self.argument(spec)

    def fresh_input(self, spec: Spec, supply: Callable[[], Any]) -> Ref:
        self.length_nodes.extra_inputs.append(lambda _: Fresh(spec, supply))
        return self.input(spec)

    def constant(self, array: NDArray) -> Ref:
        """With the elements that it has now. One such as `np.zeros` makes needs no upload."""
        is_made = self.has_specs and self._observer and self._observer.has_made(array)
        bits = array.view(f"V{array.itemsize}") if is_made and array.size > _FEW else None
        if bits is None or array.dtype.kind not in "biufc" or not (bits == bits.flat[0]).all():
            return self._capture(Capture.of(self.caller, array))
        with self._within(self._outermost):
            ref: Ref = value_of(xp.full(array.shape, array.flat[0].item(), array.dtype))
        self._inference.define(ref, Spec.of(array))
        return ref

    def integer(self, op: str, *args: Any, is_constant: bool) -> Ref:
        if not is_constant:
            return Ref(self._call(op, list(map(self._readable, args)), {}).name)
        with self._within(self._outermost):
            self._inference.define(ref := Ref(self._add(op, args, {}).name), INTEGER)
        return ref

    def number(
        self,
        function: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        python_type: type | None,
        failures: Sequence[type[Exception]],
    ) -> Ref:
        given = {name: self.literal(value) for name, value in attributes.items()}
        ref = Ref(self._call(function, list(map(self.tensor, operands)), given).name)
        if python_type and self.has_specs:  # which saves asking the server
            self._inference.define(ref, Spec((), python_type, weak=True))
        self.failures += failures
        self._region.has_effect |= bool(failures)
        return ref

    def require(self, flag: Any, error: Exception) -> None:
        message = str(error)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        given = {"message": message, "kind": nearest_kind(error)}
        self._errors[self._call("require", [self.tensor(flag)], given).name] = error
        self.failures.append(type(error))
        self._region.has_effect = True

    def sharding(self, array: Array) -> Sharding | None:
        """It is known for an argument, a captured array, and what `to_sbp` gives."""
        if array._backend is not self:
            return resident_of(array).sharding
        ref = value_of(array)
        return self._asked(self._nodes[ref.node]) or self.shardings.get(ref)

    def follows_shards(self, array: Array) -> bool:
        """Whether it comes from an array that differs from worker to worker."""
        if array._backend is not self:
            return False
        found = {ref.node for ref, each in self.shardings.items() if each.sbp.kind != "B"}
        ref = value_of(array)
        for node in self._nodes.values():
            if given := self._asked(node):
                follows = given.sbp.kind != "B"
            else:
                follows = node.op == "join_shards" or any(x.node in found for x in node.refs())
            if follows:
                found.add(node.name)
        return ref.node in found

    def result(self, *arrays: Any) -> None:
        for each in arrays:
            self._add(OUTPUT, [self.ref(each)], {})

    def ref(self, value: Any) -> Ref:
        """A number or an attribute has no node until this is asked."""
        found = self.tensor(value)
        return found if type(found) is Ref else value_of(xp.as_weak(value))

    def spec(self, value: Any) -> Spec:
        """Of an array or a number."""
        if isinstance(value, Symbol):
            spec = spec_of(value)
            return Spec(spec.shape, spec.dtype, weak=is_number(value))
        if is_number(value):
            return Spec((), value.__class__, weak=True)
        return Spec.of(host_array(value))

    @property
    def is_in_region(self) -> bool:
        return self._region is not self._outermost

    @property
    def size(self) -> int:
        """How many nodes it has recorded."""
        return len(self._nodes)

    @property
    def is_transformed(self) -> bool:
        """Whether the server will differentiate or shard it."""
        return bool(self.shardings) or "watch" in self._schemas

    @property
    def has_drawn(self) -> bool:
        """Random numbers."""
        return any(op.startswith("random_") for op in self._schemas)

    def new_region(self, what: str) -> Region:
        return Region(f"{what} ({users_line()})", is_open=False)

    def region(self, what: str) -> contextlib.AbstractContextManager[Region]:
        return self.inside(self.new_region(what))

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Arguments, calls and results go to the region, for `control` to put in a node."""
        region.is_open = True
        self._inference.pending += region.pending
        try:
            with self._within(region):
                yield region
        finally:
            region.is_open = False
            pending = self._inference.pending
            region.pending = [node for node in pending if self._regions[node.name] is region]
            pending[:] = [node for node in pending if self._regions[node.name] is not region]
            while region.retaken:
                view, value, seen = region.retaken.pop()
                view._value, view._seen = value, seen

    def note_retaken(self, view: Symbol) -> None:
        if self._regions[view._value.node] is not self._region and self.is_in_region:
            self._region.retaken.append((view, view._value, view._seen))

    def settle(self) -> None:
        """Raise now, if the server refuses any node so far."""
        if self.has_specs and self._inference.pending:
            self._infer_pending()

    def specs_in(self, region: Region) -> list[Spec]:
        known = self._inference.specs
        return [known[ref] for node in region.nodes if (ref := Ref(node.name)) in known]

    def control(
        self,
        op: str,
        operands: Sequence[Any],
        regions: Mapping[str, Region],
        outputs: int | Sequence[Spec],
        **attributes: Any,
    ) -> list[Ref]:
        """Call an op that holds regions, with all that they read as further operands. `outputs` is
        how many it has, or else their specs, and then the server need not be asked."""
        if has_effect := any(each.has_effect for each in regions.values()):
            self._region.has_effect = True
        if not outputs:
            if has_effect:
                self._control_for_effect(op, operands, regions, attributes)
            return []
        free, graphs = closed(list(regions.values()))
        given = {name: self.literal(value) for name, value in attributes.items()}
        given.update(zip(regions, graphs, strict=True))
        node = self._call(op, [[*map(self.tensor, operands), *free]], given)
        count = outputs if isinstance(outputs, int) else len(outputs)
        refs = [Ref(node.name, name) for name in self.schema(op).output_names(count)]
        if self.has_specs and not isinstance(outputs, int):
            if is_supposed([spec.shape for spec in outputs]):
                self.settle()
            else:
                self._inference.pending.pop()
                for ref, spec in zip(refs, outputs, strict=True):
                    self._inference.define(ref, spec)
        return refs

    def _control_for_effect(
        self,
        op: str,
        operands: Sequence[Any],
        regions: Mapping[str, Region],
        attributes: Mapping[str, Any],
    ) -> None:
        """A node has at least one output, so this one gets a bool that nothing reads."""
        for name, region in regions.items():
            with self._within(region):
                if op != "cond":
                    self._add(INPUT, (), {})
                    region.nodes.insert(0, region.nodes.pop())
                if name != "condition":
                    self._add(OUTPUT, [Ref(self._add("as_weak", [True], {}).name)], {})
        if op != "cond":
            operands, attributes = [True, *operands], {**attributes, "carried": 1}
        self.control(op, operands, regions, 1, **attributes)

    @contextlib.contextmanager
    def _within(self, region: Region) -> Iterator[None]:
        outer, self._region = self._region, region
        try:
            yield
        finally:
            self._region = outer

    def graph(self, ids: Mapping[str, str]) -> Graph:
        """The graph so far, given the id of the array behind each variable node."""
        return Graph(
            tuple(
                Node(node.name, VARIABLE, (), {"id": ids[node.name]}) if node.name in ids else node
                for node in self._outermost.nodes
            )
        )

    @property
    def inputs(self) -> list[Ref]:
        return [Ref(node.name) for node in self._outermost.nodes if node.op == INPUT]

    @property
    def assumes(self) -> dict[str, int]:
        """The version of each registered op whose parameters or outputs it has relied on."""
        return {op: schema.version for op, schema in self._schemas.items() if schema.version}

    def schema(self, op: str) -> Schema:
        """The op as it was when this trace first met it."""
        if op not in self._schemas:
            self._schemas[op] = self.caller.mirror.current(op)
        return self._schemas[op]

    def emit(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        node, schema = self._record(op, args, kwargs), self.schema(op)
        if schema.outputs[-1].arity != "single":
            names = self.variadic_outputs(node)
        else:
            names = [output.name for output in schema.outputs]
        return schema.packed([Array(self, Ref(node.name, name)) for name in names])

    def infer(self, value: Ref) -> Spec:
        if value not in self._inference.specs:
            self._readable(value)
            self._infer_pending()
        return self._inference.specs[value]

    def assign(self, root: Symbol, new: Symbol) -> None:
        value = self.tensor(new)
        if value in self._sources:  # which may be written to in its turn
            value = self.tensor(self.emit("copy", [new], {}))
        assert self._observer
        self._observer.note_write(root)
        self.set_contents(root, value)

    def contents(self, root: Symbol) -> Ref:
        """Of a traced or a resident array that is no view."""
        if root._backend is self:
            return root._value  # type: ignore[no-any-return]
        resident = resident_of(root)
        return self.written[resident][1] if resident in self.written else self._capture(resident)

    def set_contents(self, root: Symbol, value: Ref) -> None:
        if root._backend is self:
            root._value = value
        elif value == self._capture(resident := resident_of(root)):
            self.written.pop(resident, None)
        else:
            self.written[resident] = (root, value)
            self._require_unread(resident)

    def require_reshapable(self, array: Symbol) -> None:
        assert self._observer
        is_given = array._backend is not self or any(array is each for each in self.stand_ins)
        if is_given or self._observer.is_older_than_step(array):
            raise InvalidType(
                "An array can get another shape only in the function, loop step or branch that "
                "made it. Write `a = a.reshape(...)`."
            )

    def note_download(self, root: Symbol) -> None:
        assert self._observer
        self._observer.note_download(root)
        self._downloaded.add(resident := resident_of(root))
        self._require_unread(resident)

    def is_range(self, value: Any) -> bool:
        node = self._nodes[value.node] if isinstance(value, Ref) else None
        if node is None or node.op != "arange":
            return False
        given = dict(zip(("start", "stop", "step"), node.args, strict=False), **node.kwargs)
        return given.get("step", 1) == 1 and (given.get("stop") is None or given["start"] == 0)

    def is_mask(self, value: Any) -> bool:
        return self.infer(value).dtype.kind == "b"

    def write_back(self, variable: Ref, value: Ref) -> None:
        """These nodes come last, so every other one reads a variable as the call found it."""
        self._add("assign", [variable, value], {})

    def literal(self, value: Any) -> Any:
        """What a node has for an attribute. A traced integer may stand for any int in it."""
        if isinstance(value, slice):
            value = (value.start, value.stop, value.step)
        if isinstance(value, list | tuple):
            return list(map(self.literal, value))
        if type(value) is Length and self.lengths.holds(value):
            return self.length_nodes.attribute(value, self)
        is_traced = isinstance(value, Symbol) and value._backend is self
        return self.tensor(value) if is_traced and self.is_attribute(value) else as_literal(value)

    def is_attribute(self, value: Symbol) -> bool:
        return spec_of(value).dtype.kind in "iu" and not spec_of(value).ndim

    def variadic_outputs(self, node: Node) -> list[str]:
        return self._infer_pending()[node.name]

    def locate(self, error: Error, node: str | None) -> Exception:
        """Name the user's line that made `node`, in place of the node."""
        if node in self._errors and isinstance(error, InvalidCall):
            return raised_again(self._errors[node], self._lines[node])
        if node in self._lines:
            error.detail = error.detail.removeprefix(f"Node {error.context.pop('node')!r}: ")
            within(self._lines[node], error)
        return error

    def _asked(self, node: Node) -> Sharding | None:
        """By a `to_sbp`, unless the server has no cluster."""
        given = dict(zip(("x", "sbp", "placement"), node.args, strict=False), **node.kwargs)
        if node.op != "to_sbp" or not given.get("sbp"):
            return None
        beside = self.shardings.get(given["x"]) or next(iter(self.shardings.values()), None)
        placement = given.get("placement") or (beside and beside.placement)
        placement = placement or self.caller.options.get("placement") or self.caller.workers()
        if not placement:
            return None
        return Sharding(parse_sbp(given["sbp"], self.infer(Ref(node.name)).ndim), tuple(placement))

    def _require_unread(self, resident: Resident) -> None:
        if resident in self._downloaded and resident in self.written:
            raise InvalidType(
                "This function both writes to a resident array and downloads it, as .numpy() or a "
                "library does. That would be done once, and then be out of date. Use NumPy's "
                "functions on it, or download it outside the function."
            )

    def _add(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        # A plan's guards name its inputs beside its symbols, which are n0, n1 and so on.
        letter = "x" if op in (INPUT, VARIABLE) else "n"
        node = Node(f"{letter}{len(self._nodes)}", op, args, kwargs)
        self._nodes[node.name], self._regions[node.name] = node, self._region
        self._region.nodes.append(node)
        return node

    def _record(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        if RECORDING.get() is not self:
            raise InvalidType(LEFT_ITS_TRACE)
        if op == "pow" and len(args) == 2 and self._is_small_integer(args[1]):
            args = [args[0], int(args[1])]  # as a constant, it makes the power a few products
        schema = self.schema(op)
        node = self._call(op, *schema.convert(args, kwargs, self.tensor, self.literal))
        self.failures += failures_of(node, schema, self._inference.specs)
        self._region.has_effect |= op == "require" or bool(schema.version)
        return node

    def _is_small_integer(self, x: Any) -> bool:
        """Of the symbolic ones whose value is known."""
        return type(x) is Length and not is_supposed(x) and -1 <= x <= _MOST_FACTORS

    def _call(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        self._inference.pending.append(node := self._add(op, args, kwargs))
        self._lines[node.name] = users_line()
        return node

    def can_read(self, value: Ref) -> bool:
        """Not if it was computed in a loop or a branch that has ended."""
        return self._regions[value.node].is_open

    def _readable(self, value: Any) -> Any:
        if type(value) is Ref and not (region := self._regions[value.node]).is_open:
            raise InvalidValue(
                f"{users_line()}: This value was computed in {region.what}, and cannot be used "
                "outside it. Return it from there, as part of the state or the result."
            )
        return value

    def _source(self, op: str, spec: Spec, sharding: Sharding | None) -> Ref:
        ref = Ref(self._add(op, (), {}).name)
        self._inference.define(ref, spec)
        self._sources.add(ref)
        if sharding:
            self.shardings[ref] = sharding
        return ref

    def tensor(self, value: Any, operand: Operand | None = None) -> Any:
        """What a node has for an array or a number."""
        if isinstance(value, Symbol) and self._observer:
            self._observer.note_read(value)
        if isinstance(value, Symbol) and value._backend is self:
            return self._readable(value_of(value))
        if type(value) in PYTHON_NUMBERS:
            is_ours = self.lengths.holds(value)
            return self.length_nodes.operand(value, self) if is_ours else as_literal(value)
        if is_traced_list(value):
            return value_of(stacked(value))
        value = as_declared(value, operand) if operand else value
        if operand and operand.static and not isinstance(value, Symbol):
            return as_literal(host_array(value).tolist())
        if isinstance(value, Symbol):
            return self._resident(value)
        if self.has_specs and type(value) in (np.float32, np.float64) and not np.isnan(value):
            # The server then knows it as it does a Python number, and patterns can match it.
            with self._within(self._outermost):
                ref = Ref(self._add("astype", [value.item(), value.dtype.name], {}).name)
            self._inference.define(ref, Spec((), value.dtype))
            return ref
        return self.constant(host_array(value))

    def _resident(self, array: Symbol) -> Any:
        """A view is taken anew in each call, since its base may have been written to by then."""
        root, views = lineage(array)
        if root._read_only is not None:
            root, views = array, []
        ref = self.contents(root)
        if not views:
            return ref
        with recording(self):
            return value_of(retaken(views, Array(self, ref)))

    def _capture(self, held: Resident | Capture) -> Ref:
        if held not in self.captured:
            if isinstance(held, Resident):
                held.id_for(self.caller)  # so that another client queues no more calls on it
            sharding = held.sharding if isinstance(held, Resident) else None
            with self._within(self._outermost):
                self.captured[held] = self._source(VARIABLE, held.spec, sharding)
        return self.captured[held]

    def _infer_pending(self) -> dict[str, list[str]]:
        def pinned(op: str) -> str:
            return self._schemas[op].pinned_name if op in self._schemas else op

        try:
            return self._inference.ask(pinned)
        except Error as error:
            raise self.locate(error, error.context.get("node")) from None
