"""The source of a **routine**: one C function for a whole loop, or for one plan of a recipe.

Tensors of one element are C variables. Small nests stand inline, and other kernels are called by
pointer. Its first word is its own address, and the second tells Python which routine asks.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import kind_of, name_of
from opyard._core.lengths import Length, LengthSymbol, hint, is_symbolic, same, structure
from opyard._core.spec import Spec
from opyard_service.codegen import scalars
from opyard_service.codegen.arrangement import FETCHED_BYTES
from opyard_service.codegen.c import PRELUDE
from opyard_service.codegen.inline import Variable, inline
from opyard_service.codegen.integers import LARGEST_LITERAL, Integers, NeedsPython
from opyard_service.codegen.lowering import LoweredNest, lower_to_loops
from opyard_service.codegen.nest import Nest
from opyard_service.codegen.outline import outline
from opyard_service.codegen.scalars import braced
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.cpu.calls import PARALLEL_STEP, Calls, NativeCall
from opyard_service.devices.cpu.words import Function
from opyard_service.devices.overwriting import shared_memory
from opyard_service.devices.steps import Pointer, pointer, pointers_of
from opyard_service.registry.launch import (
    Control,
    Measure,
    Native,
    Replanned,
    Site,
    View,
    outermost,
)

MOST_SYMBOLS, LAST_LINES = 64, 16  # as in routine.h
_MOST_INLINE_ELEMENTS = 256
_MOST_INLINE_NESTS = 32
"""Of those that have loops and could be called, since each adds to the compile."""
_MOST_STACK_BYTES = 256
_HEADER = scalars.headers("fetch.h", "routine.h")


class Recipe(NamedTuple):
    """A step of a routine that runs a recipe."""

    word: int
    """The one that points to its `Variants`."""
    known: Sequence[LengthSymbol]
    """What C code has measured by then."""
    shared: Mapping[int, int]
    """For each output that overwrites an input, that input."""


class Source(NamedTuple):
    words: list[Any]
    slots: list[int]
    """Of a loop's plan, those whose addresses it takes."""
    constants: Mapping[int, int]
    """Of a recipe's plan: by slot, the word that has the address of a constant."""
    recipes: Mapping[int, Recipe]
    symbols: Sequence[LengthSymbol]
    """In the order of `Run.known`."""


def suit_a_routine(steps: Sequence[Step]) -> bool:
    """It asks Python for the steps that are Python's. If all are, it is not worth a compile."""
    others = [each for each in steps if not _is_native(each)]
    has_kernels = any(isinstance(each.launch.run, Native) for each in steps)
    return not others or (has_kernels and all(each.launch.is_python for each in others))


def _is_native(step: Step) -> bool:
    is_planned = isinstance(step.launch.run, Native | View | Control | Measure | Replanned)
    return is_planned or step.node.call.is_empty


def of_loop(plan: Plan, span: range, calls: Calls) -> Source:
    writer = _Writer(plan, span, calls, known=())
    body = list(writer.steps(span))
    state = (each for each in plan.steps[span.start].outputs if writer.is_written(each))
    body += map(writer.stored, state)
    slots = writer.used_slots()
    pointers = [f"char *const m{slot} = slots[{at}];" for at, slot in enumerate(slots)]
    head = ["double *const profile = run->profile;", *pointers, *writer.loads(slots)]
    return writer.source([*head, *body], slots, {})


def of_recipe(plan: Plan, calls: Calls, recipe: Recipe) -> Source:
    """It takes the addresses of its inputs and then of its outputs. Raises `NeedsPython`."""
    if not suit_a_routine(plan.steps) or plan.measured != set(plan.data_symbols.values()):
        raise NeedsPython
    return _RecipeWriter(plan, calls, recipe.known, recipe.shared).written()


class _Writer:
    """Slot 3 is at `m3`."""

    def __init__(
        self, plan: Plan, span: range, calls: Calls, known: Sequence[LengthSymbol]
    ) -> None:
        self._plan, self._calls, self._known = plan, calls, list(known)
        steps = plan.steps[span.start : span.stop]
        measures = (x.launch.run.symbols for x in steps if isinstance(x.launch.run, Measure))
        self._levels = [known, *measures]
        self._integer = Integers(self._levels)
        self._integer.append([0, 0])
        places = _scalars(plan, steps)
        self._variables = {key: (f"c{at}", place) for at, (key, place) in enumerate(places.items())}
        self._written = {_key(place) for step in steps for place in step.outputs}
        self._slots: dict[int, None] = {}
        self._helpers: dict[str, None] = {}
        self._functions: list[str] = []
        self._recipes: dict[int, Recipe] = {}
        self._nests, self._lines = 0, itertools.cycle(range(LAST_LINES))
        self._lowered = {at: _lowered(plan.steps[at]) for at in span if _is_nest(plan.steps[at])}
        for at, lowered in self._lowered.items():
            if scratch := plan.steps[at].scratch:
                self._integer.leave_out(scratch.spec.nbytes, lowered.geometry)

    def source(self, body: list[str], slots: list[int], constants: Mapping[int, int]) -> Source:
        lines = [
            *self._integer.declarations,
            "int fault = 0, overflow = 0;",
            "int64_t budget = run->budget;",
            *body,
            "run->budget = budget;",
            "return DONE;",
        ]
        function = braced("int routine(Run *run, const int64_t *words, char *const *slots)", lines)
        text = "\n".join([PRELUDE, *self._helpers, _HEADER, *self._functions, *function, ""])
        words = [Function(text, "routine"), *self._integer.words[1:]]
        return Source(words, slots, constants, self._recipes, self._known)

    def used_slots(self) -> list[int]:
        return list(self._slots | {place.slot: None for _, place in self._variables.values()})

    def loads(self, slots: Iterable[int]) -> Iterator[str]:
        """They declare the variables in these slots."""
        wanted = set(slots)
        for name, place in self._variables.values():
            if place.slot in wanted:
                dtype = place.spec.dtype
                part, count = (
                    (np.finfo(dtype).dtype, "[2]") if kind_of(dtype) == "c" else (dtype, "")
                )
                yield f"{scalars.stored_type(name_of(part))} {name}{count};"
                literal = _literal(self._plan, place)
                yield self._loaded(place) if literal is None else f"{name} = {literal};"

    def is_written(self, place: Place | None) -> bool:
        """Whether it is a variable that may differ from its memory."""
        return bool(place and _key(place) in self._variables and _key(place) in self._written)

    def stored(self, place: Place) -> str:
        name = self._variables[_key(place)][0]
        return f"__builtin_memcpy({self._address(pointer(place))}, &{name}, sizeof {name});"

    def _loaded(self, place: Place) -> str:
        name = self._variables[_key(place)][0]
        return f"__builtin_memcpy(&{name}, {self._address(pointer(place))}, sizeof {name});"

    def _address(self, where: Pointer) -> str:
        slot, offset = where
        self._slots[slot] = None
        return f"m{slot} + {self._integer(offset)}"

    def _memory(self, place: Place) -> str | Variable:
        found = self._variables.get(_key(place))
        return (
            Variable(found[0], kind_of(place.spec.dtype) == "c")
            if found
            else self._address(pointer(place))
        )

    def _element(self, place: Place, at: int = 0) -> str:
        """Of a contiguous tensor."""
        memory, ctype = self._memory(place), scalars.stored_type(name_of(place.spec.dtype))
        if isinstance(memory, Variable):
            return memory.name
        return f"({{ {ctype} x; __builtin_memcpy(&x, {memory} + {at} * sizeof x, sizeof x); x; }})"

    def steps(self, indices: range) -> Iterator[str]:
        for span in outermost(self._plan.steps, indices):
            yield from self._step(span.start, self._plan.steps[span.start])

    def _step(self, index: int, step: Step) -> Iterable[str]:
        match step.launch.run:
            case Control(is_loop=is_loop):
                return self._control(index, step, is_loop=is_loop)
            case Replanned():
                return braced("", self._recipe(index, step))
            case Native():
                lines = self._nest(index, step) if _is_nest(step) else self._called(index, step)
                return [*lines, *[_failing(index, "fault", "fault")] * bool(step.launch.faults)]
        return () if _is_native(step) else self._in_python(index, step)

    def _in_python(self, index: int, step: Step) -> Iterator[str]:
        places = ", ".join(self._address(pointer(each)) for each in step.places)
        yield from self._stores(step.inputs)
        yield f"if (run_in_python(run, words, {index}, (char *[]){{{places}}})) return STOPPED;"
        yield from self._reloads(step.outputs)

    def _control(self, index: int, step: Step, *, is_loop: bool) -> Iterator[str]:
        (first, second), (flag,) = self._plan.regions_of(index), step.inputs
        assert flag is not None
        if not is_loop:
            yield from braced(f"if ({self._element(flag)})", self.steps(first))
            yield from braced("else", self.steps(second))
            return
        for build in self._calls.before(index):
            inner = self._plan.steps[build.step]
            assert inner.launch.constant is not None
            yield from self._stores([inner.inputs[inner.launch.constant.input]])
            yield from self._call(build)
        turn = [
            *self.steps(first),
            f"if (!{self._element(flag)}) break;",
            *self.steps(second),
            f"budget -= {1 + step.inner_steps};",
            "if (must_stop(run, &budget)) return STOPPED;",
        ]
        yield from braced("for (;;)", turn)

    def _nest(self, index: int, step: Step) -> list[str]:
        """If C code computes its geometry, its kernel is of no use, since Python arranges that."""
        nest, geometry, *_ = self._lowered[index]
        assert isinstance(step.launch.run, Native)
        elements = geometry.row_count * geometry.row_length
        is_needed = same(elements, 1) or self._integer.varies(
            (geometry, step.launch.run.params, step.launch.run.work)
        )
        is_open = is_symbolic(elements)
        fewest = self._plan.guards.bounds(structure(elements)).low if is_open else elements
        if not is_needed:
            if fewest > _MOST_INLINE_ELEMENTS or self._nests == _MOST_INLINE_NESTS:
                return self._called(index, step)
            self._nests += 1
        self._helpers |= dict.fromkeys(nest.helpers)
        has_several = geometry.parallel and len(geometry.parallel + geometry.row) > 1
        if is_needed and has_several:
            return braced("", self._outlined(index, step))
        places: list[Any] = [*step.inputs, *step.outputs]
        # Past a branch, the C compiler knows that a check holds, and drops any that follow from it.
        report = functools.partial(_failing, index) if same(elements, 1) else scalars.noted
        last_lines = self._last_lines(nest, step) if nest.has_rows else {}
        lines = inline(
            nest, geometry, lambda at: self._memory(places[at]), self._integer, report, last_lines
        )
        if not same(elements, 1):
            lines.append(f"budget -= {(count := self._integer(elements))};")
        if is_needed or not is_open:
            return braced("", lines)
        is_small = f"if ({count} <= {_MOST_INLINE_ELEMENTS})"
        return [*braced(is_small, lines), *braced("else", self._called(index, step))]

    def _last_lines(self, nest: Nest, step: Step) -> dict[int, str]:
        """For each operand that a fold reads from a large tensor."""
        wholes = _wholes(self._plan)
        large = {at for at, x in enumerate(step.inputs) if x and _is_large(wholes[x.slot])}
        operands = (at for at, each in enumerate(nest.operands) if each.tensor in large)
        return {at: f"run->last_lines[{next(self._lines)}]" for at in operands}

    def _outlined(self, index: int, step: Step) -> Iterator[str]:
        lines, words = outline(name := f"nest{index}", *self._lowered[index][:2])
        self._functions += lines
        meter = self._calls.of(index)[-1].meter.buffer_info()[0]
        call = ["(int64_t)in_tasks", self._integer(meter), "INT64_MAX", f"(int64_t){name}"]
        data = ", ".join(map(self._address, pointers_of(step)))
        yield from self._stores(step.inputs)
        yield f"int64_t call[] = {{{', '.join([*call, *map(self._integer, words)])}}};"
        yield f"fault = call_outlined(run, call, (char *[]){{{data}}}, &budget);"
        yield "if (must_stop(run, &budget)) return STOPPED;"

    def _called(self, index: int, step: Step) -> list[str]:
        calls = [line for call in self._calls.of(index) for line in self._call(call)]
        return [*self._stores(step.inputs), *calls, *self._reloads(step.outputs)]

    def _call(self, call: NativeCall) -> list[str]:
        words, data = self._words_of(call), ", ".join(map(self._address, call.pointers))
        arguments = f"{words}, (char *[]){{{data}}}, profile, {call.step}"
        return [
            f"fault = call_kernel(run, {arguments}, &budget);",
            "if (must_stop(run, &budget)) return STOPPED;",
        ]

    def _words_of(self, call: NativeCall) -> str:
        integer = self._integer
        if not integer.varies(call.words):
            return f"words + {integer.append(call.words)}"
        kernel, meter, _, *params = call.words
        work, most = map(integer, (call.native.work, call.native.threads))
        threads = f"{work} < {PARALLEL_STEP} ? 1 : {most}"
        given = (integer.word(x) if type(x) is Function else integer(x) for x in params)
        return (
            f"(int64_t[]){{{', '.join([integer.word(kernel), integer(meter), threads, *given])}}}"
        )

    def _recipe(self, index: int, step: Step) -> Iterator[str]:
        word = self._integer.append([0])
        self._recipes[index] = Recipe(word, list(self._known), shared_memory(step))
        yield from self._stores(step.inputs)
        places = ", ".join(map(self._address, pointers_of(step)))
        arguments = f"{index}, (const Variants *)words[{word}], (char *[]){{{places}}}"
        yield "run->budget = budget;"
        yield f"if (run_recipe(run, words, {arguments})) return STOPPED;"
        yield "budget = run->budget;"
        yield from self._reloads(step.outputs)

    def _stores(self, places: Iterable[Place | None]) -> list[str]:
        return [self.stored(each) for each in places if each and self.is_written(each)]

    def _reloads(self, places: Iterable[Place]) -> list[str]:
        return [self._loaded(each) for each in places if _key(each) in self._variables]


class _RecipeWriter(_Writer):
    """After each measure it tests the guards that it can, and finds memory for the sizes that have
    become known."""

    def __init__(
        self, plan: Plan, calls: Calls, known: Sequence[LengthSymbol], shared: Mapping[int, int]
    ) -> None:
        super().__init__(plan, range(len(plan.steps)), calls, known)
        if sum(map(len, self._levels)) > MOST_SYMBOLS:
            raise NeedsPython
        self._constants: dict[int, int] = {}
        self._direct = {
            place.slot: at
            for at, place in enumerate(plan.outputs)
            if place.slot < len(plan.arguments) or not (at in shared or same(place.spec.size, 1))
        }
        """By slot, the outputs that are computed where the caller wants them."""

    def written(self) -> Source:
        plan, integer, steps = self._plan, self._integer, self._plan.steps
        measures = [at for at, x in enumerate(steps) if isinstance(x.launch.run, Measure)]
        found = [f"const int64_t s{at} = run->known[{at}];" for at in range(len(self._known))]
        sections = []
        for before, end in zip([-1, *measures], [*measures, len(steps)], strict=True):
            sections.append((found, list(self.steps(range(before + 1, end)))))
            found = list(self._measure(steps[end])) if end < len(steps) else []
        if self._calls.kept:
            raise NeedsPython
        results = list(self._results())
        memory: list[list[str]] = [[] for _ in sections]
        for slot in self.used_slots():
            level, lines = self._slot(slot)
            memory[level] += [*lines, *self.loads([slot])]
        tests: list[list[str]] = [["!overflow"] for _ in sections]
        for guard in plan.guards:
            if integer.varies(value := Length(guard.polynomial)):
                tests[integer.level(value)] += integer.holds(guard)
        body, count = ["double *const profile = 0;"], 0
        for level, (found, lines) in enumerate(sections):
            count += len(self._levels[level])
            missed = f"return run->measured = {count}, run->budget = budget, MISSED;"
            test = f"if (!({' && '.join(tests[level])})) {missed}"
            body += [*found, *integer.definitions[level], test, *memory[level], *lines]
        return self.source([*body, *results], [], self._constants)

    def _measure(self, step: Step) -> Iterator[str]:
        (place,), measure = step.inputs, step.launch.run
        assert place is not None and isinstance(measure, Measure)
        if kind_of(place.spec.dtype) not in "biu":
            raise NeedsPython
        for at, symbol in enumerate(measure.symbols):
            number, value = len(self._known), self._element(place, at)
            if name_of(place.spec.dtype) == "uint64":  # as a bound, any past int64 is alike
                value = f"{value} > INT64_MAX ? INT64_MAX : {value}"
            yield f"const int64_t s{number} = run->known[{number}] = {value};"
            self._known.append(symbol)

    def _results(self) -> Iterator[str]:
        for at, place in enumerate(self._plan.outputs, len(self._plan.arguments)):
            if place.slot not in self._direct:
                memory = self._memory(place)
                source = f"&{memory.name}" if isinstance(memory, Variable) else memory
                nbytes = self._integer(place.spec.nbytes)
                yield f"__builtin_memcpy(slots[{at}], {source}, {nbytes});"

    def _slot(self, slot: int) -> tuple[int, list[str]]:
        """Its level, and the lines that point to it."""
        plan, integer, arguments = self._plan, self._integer, len(self._plan.arguments)
        if slot < arguments or slot in self._direct:
            at = slot if slot < arguments else arguments + self._direct[slot]
            return 0, [f"char *const m{slot} = slots[{at}];"]
        if slot >= plan.first_buffer:
            nbytes = plan.buffers[slot - plan.first_buffer].nbytes
            if type(nbytes) is int and nbytes <= _MOST_STACK_BYTES:
                return 0, [f"_Alignas(LINE_BYTES) char m{slot}[{_MOST_STACK_BYTES}];"]
            allocated = f"char *const m{slot} = allocate(run, {integer(nbytes)});"
            return integer.level(nbytes), [allocated, f"if (!m{slot}) return STOPPED;"]
        value = plan.constants[slot - arguments]
        assert value.constant is not None
        elements = value.constant.ravel().tolist() if value.constant.dtype == object else []
        if not integer.varies(elements):
            self._constants[slot] = integer.append([0])
            return 0, [f"char *const m{slot} = (char *)words[{self._constants[slot]}];"]
        if kind_of(value.spec.dtype) == "c":
            raise NeedsPython
        dtype = name_of(value.spec.dtype)
        numbers = ", ".join(scalars.stored(dtype, integer(each)) for each in elements)
        array = f"({scalars.stored_type(dtype)}[]){{{numbers}}}"
        return integer.level(elements), [f"char *const m{slot} = (char *){array};"]


def _failing(step: int, when: str, fault: int | str) -> str:
    return f"if (UNLIKELY({when})) return run->ask(run->caller, FAIL, words, {step}, {fault});"


def _is_nest(step: Step) -> bool:
    kernel = step.choice.kernel
    is_generated = kernel is not None and kernel.is_built_in and kernel.name == "loops"
    return is_generated and isinstance(step.launch.run, Native)


def _lowered(step: Step) -> LoweredNest:
    strides = [place.strides if place else () for place in step.inputs]
    return lower_to_loops(Site(step.node, strides, [1] * len(strides)))


def _literal(plan: Plan, place: Place) -> int | None:
    """A small whole constant, as in `i + 1` or `x / 2`. Others are read, so sources are shared."""
    if not len(plan.arguments) <= place.slot < plan.first_buffer:
        return None
    number = plan.constants[place.slot - len(plan.arguments)].scalar
    if type(number) is float and place.spec.dtype.itemsize > 2 and number and number.is_integer():
        number = int(number)
    return int(number) if type(number) in (int, bool) and abs(number) <= LARGEST_LITERAL else None


def _key(place: Place) -> Hashable:
    """Equal for the places that are one element, however they are broadcast. None for others."""
    if same(place.spec.size, 0) or not all(same(each, 0) for each in place.strides):
        return None
    return place.slot, structure(place.offset), place.spec.dtype


def _wholes(plan: Plan) -> list[Spec]:
    """By slot."""
    return [*(x.spec for x in plan.arguments), *(x.spec for x in plan.constants), *plan.buffers]


def _is_large(spec: Spec) -> bool:
    return math.prod(hint(spec.shape)) * spec.dtype.itemsize >= FETCHED_BYTES


def _scalars(plan: Plan, steps: Sequence[Step]) -> dict[Hashable, Place]:
    """The places that can be variables. One cannot if it may be a view of a larger tensor."""
    wholes = _wholes(plan)
    computed = (x.node.outputs for x in plan.steps if not isinstance(x.launch.run, View))
    owners = {value for outputs in computed for value in outputs if same(value.spec.size, 1)}
    found: dict[Hashable, Place] = {}
    unfit: set[Hashable] = {None}
    for step in (each for each in steps if not isinstance(each.launch.run, View)):
        values, places = (*step.node.inputs, *step.node.outputs), (*step.inputs, *step.outputs)
        for value, place in zip(values, places, strict=True):
            if place is not None:
                found.setdefault(key := _key(place), place)
                if value not in owners and not same(wholes[place.slot].size, 1):
                    unfit.add(key)
    return {key: place for key, place in found.items() if key not in unfit}
