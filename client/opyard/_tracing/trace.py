"""Recording a function's calls as a graph."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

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
from opyard._core.dtypes import PYTHON_NUMBERS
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


class Trace(Tracer):
    """The backend of traced arrays. A value is a `Ref`, and nodes are named by position."""

    has_specs = True

    def __init__(self, caller: Caller, answers: Answers, lengths: Lengths) -> None:
        self.caller = caller
        self.namespace = caller.root.namespace
        self.captured: dict[Resident | Capture, Ref] = {}
        self.written: dict[Resident, tuple[Symbol, Ref]] = {}
        """The captured arrays that it has written to, and their values since."""
        self.shardings: dict[Ref, Sharding] = {}
        """Of the arguments and captured arrays that are on a cluster."""
        self.failures: list[type[Exception]] = []
        """In order, what each node so far can raise on its data."""
        self._errors: dict[str, Exception] = {}
        """By the name of the node that raises each."""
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
    def recording(self) -> Iterator[None]:
        """For as long as the function runs."""
        self.lengths.as_number = lambda length: Number(self, self.tensor(length), python_type=int)
        try:
            with recording(self):
                yield
        finally:
            self.lengths.as_number = None

    def argument(self, spec: Spec, sharding: Sharding | None = None) -> Ref:
        """Of the function, or of the region that is being traced."""
        if is_supposed(spec.shape):  # which may have been read from an array that is out of reach
            shape = [self.lengths.unknown() if is_supposed(n) else n for n in spec.shape]
            spec = Spec(shape, spec.dtype)
        return self._source(INPUT, spec, sharding)

    def input(self, spec: Spec) -> Ref:
        with self._within(self._outermost):
            return self.argument(spec)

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
            value = self.tensor(each)  # a number or an attribute has no node yet
            self._add(OUTPUT, [value if type(value) is Ref else value_of(xp.as_weak(each))], {})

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

    @contextlib.contextmanager
    def region(self, what: str) -> Iterator[Region]:
        """Arguments, calls and results go to a new region, for `control` to put in a node."""
        region = Region(f"{what} ({users_line()})")
        try:
            with self._within(region):
                yield region
        finally:
            region.is_open = False
            pending = self._inference.pending
            pending[:] = [node for node in pending if self._regions[node.name] is not region]

    def control(
        self,
        op: str,
        operands: Sequence[Any],
        regions: Mapping[str, Region],
        outputs: int,
        **attributes: Any,
    ) -> list[Ref]:
        """Call an op that holds regions, with all that they read as further operands."""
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
        return [Ref(node.name, name) for name in self.schema(op).output_names(outputs)]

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

    def beside(self, value: Ref) -> contextlib.AbstractContextManager[None]:
        return self._within(self._regions[self._readable(value).node])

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
        home = self._regions[root._value.node] if root._backend is self else self._outermost
        if home is not self._region:
            raise InvalidValue(
                f"{users_line()}: This writes to an array from outside {self._region.what}. "
                "Make the array part of the state, or return a new value and write that afterwards."
            )
        value = self.tensor(new)
        if value in self._sources:  # which may be written to in its turn
            value = self.tensor(self.emit("copy", [new], {}))
        if root._backend is self:
            root._value = value
        else:
            self._capture(resident := resident_of(root))
            self.written[resident] = (root, value)
            self._require_unread(resident)

    def note_download(self, root: Symbol) -> None:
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
                "This function both writes to a resident array and reads it into Python, as "
                "float() or `if` does. That reading would be made once, and then be out of date. "
                "Keep it as an array (np.where, not `if`), or return it from the function."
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
        return self._capture(Capture.of(self.caller, host_array(value)))

    def _resident(self, array: Symbol) -> Any:
        """A view is taken anew in each call, since its base may have been written to by then."""
        root, views = lineage(array)
        if root._read_only is not None:
            root, views = array, []
        resident = resident_of(root)
        ref = self.written[resident][1] if resident in self.written else self._capture(resident)
        if not views:
            return ref
        with recording(self):
            return value_of(retaken(views, Array(self, ref)))

    def _capture(self, held: Resident | Capture) -> Ref:
        if held not in self.captured:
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
