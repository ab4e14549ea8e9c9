"""Running a whole loop as one C function, which comes back to Python only to ask something."""

import array
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray
from opyard._core.errors import LimitExceeded
from opyard._core.lengths import LengthSymbol
from opyard_service.codegen.geometry import LINE_BYTES, round_up
from opyard_service.codegen.integers import NeedsPython
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.compiler.variants import MAX_VARIANTS
from opyard_service.devices.cpu import routine_source
from opyard_service.devices.cpu.calls import Calls
from opyard_service.devices.cpu.python_steps import Cpu, array_at, cpu_stage, with_own_slots
from opyard_service.devices.cpu.routine_source import LAST_LINES, MOST_SYMBOLS, Recipe, Source
from opyard_service.devices.cpu.words import Linker, Words
from opyard_service.devices.memory.storage import Tensor, addresses_of
from opyard_service.devices.meters import FAILURES, RUNS, SECONDS
from opyard_service.devices.queue.call_context import SLICE_SECONDS, CallContext
from opyard_service.devices.replanning import Variants, run_in_python
from opyard_service.devices.sections import GuardFailed, Section, Sections
from opyard_service.devices.steps import Seconds, Slots, Stage, bound_step
from opyard_service.ir.binding import Binder, symbols_of

_DONE, _STOPPED, _MISSED = range(3)
_LOOK, _FAIL, _REPLAN, _ALLOCATE, _RUN = range(5)  # these two as in routine.h
_LEAST_STACK_BYTES = 2**14
_MOST_PYTHON_STEPS = 1024
_WORD = ctypes.c_int64
_Routine = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, _WORD)


def native_loop(
    plan: Plan, span: range, calls: Calls, linker: Linker, cpu: Cpu
) -> Callable[..., Stage]:
    """The maker of its stage."""
    source = routine_source.of_loop(plan, span, calls)
    routine, meter = Routine(plan, source, linker, cpu), cpu.meters.of_step(plan.steps[span.start])
    used = source.slots

    def bind(binder: Binder, _: CallContext) -> Stage:
        bound = _Bound(routine, binder)

        def stage(slots: Slots, seconds: Seconds, context: CallContext) -> None:
            addresses = array.array("q", addresses_of(map(slots.__getitem__, used)))
            caller, start = _Caller(cpu, bound, slots, context), time.perf_counter()
            profile = array.array("d", bytes(8 * len(seconds or ())))
            caller.run.profile = profile.buffer_info()[0]
            try:
                caller.enter(bound, addresses.buffer_info()[0])
            except Exception:
                meter[FAILURES] += 1
                raise
            finally:
                took = time.perf_counter() - start - caller.run.in_kernels
                meter[RUNS] += 1
                meter[SECONDS] += took
            if seconds is not None:
                profile[span.start] += took
                seconds[:] = map(sum, zip(seconds, profile, strict=True))

        return stage

    return bind


class Routine:
    def __init__(self, plan: Plan, source: Source, linker: Linker, cpu: Cpu) -> None:
        self.plan, self.source, self.words = plan, source, Words(source.words, linker)
        self.recipes = {
            at: Variants(plan, at, cpu, functools.partial(_variant, x, cpu))
            for at, x in source.recipes.items()
        }


def _variant(recipe: Recipe, cpu: Cpu, plan: Plan, context: CallContext) -> Routine | Sections:
    """One plan of a recipe, which is native if it can be."""
    assert cpu.thread_pool is not None
    if plan.measures:
        return Sections(plan, cpu, context)
    try:
        with plan.guards.recording():
            calls = Calls(plan, cpu.meters, is_parallel=True)
            source = routine_source.of_recipe(plan, calls, recipe)
    except NeedsPython:
        return Sections(plan, cpu, context)
    routine = Routine(plan, source, linker := Linker(), cpu)
    linker.link(cpu.thread_pool.toolchain, context)
    return routine


class _Bound:
    """A routine with the lengths of a call, and the plans of its recipes that have suited those."""

    def __init__(self, routine: Routine, binder: Binder) -> None:
        self.routine, self.binder, plan = routine, binder, routine.plan
        self._words = words = routine.words.bound(binder)
        self.address, self.function = words.ctypes.data, _Routine(int(words[0]))
        words[1] = id(self)
        self._constants = []
        for slot, at in routine.source.constants.items():
            constant = binder(plan.constants[slot - len(plan.arguments)]).constant
            self._constants.append(np.ascontiguousarray(constant))
            words[at] = self._constants[-1].ctypes.data
        self._tables: dict[int, NDArray] = {}
        for index, recipe in routine.source.recipes.items():
            self._tables[index] = np.zeros(1 + 2 * MAX_VARIANTS, np.int64)
            words[recipe.word] = self._tables[index].ctypes.data
        self._variants: dict[Routine, _Bound] = {}
        self._adding = threading.Lock()

    def variant(self, index: int, routine: Routine) -> "_Bound":
        """From now on C code tries it by itself, if its `Variants` have room. Other calls may be
        reading that table, so it only grows, and counts an entry once that is whole."""
        if (bound := self._variants.get(routine)) is not None:
            return bound
        bound, table = _Bound(routine, self.binder), self._tables[index]
        with self._adding:
            if routine not in self._variants and (count := table[0]) < MAX_VARIANTS:
                self._variants[routine] = bound
                table[1 + 2 * count : 3 + 2 * count] = bound._words[0], bound.address
                table[0] += 1
        return bound

    @staticmethod
    def with_words(address: int) -> "_Bound":
        """It is running, and so alive."""
        bound: Any = ctypes.py_object.from_address(address + ctypes.sizeof(_WORD)).value
        assert isinstance(bound, _Bound)
        return bound


class _PythonStep:
    """One that a routine asks for. Its lengths and its addresses are mostly those of last time."""

    def __init__(self, bound: _Bound, index: int, cpu: Cpu) -> None:
        self._bound, self._cpu = bound, cpu
        self._step = step = with_own_slots(bound.routine.plan.steps[index])
        needed = symbols_of([step.node, *step.places])
        self._symbols = {x: at for at, x in enumerate(bound.routine.source.symbols) if x in needed}
        self._lengths: list[int] | None = None

    def run(self, known: Sequence[int], places: int, context: CallContext) -> None:
        if (lengths := [known[at] for at in self._symbols.values()]) != self._lengths:
            self._bind(lengths)
        for at, address in enumerate(self._array_of_words.from_address(places)[:]):
            if address != self._addresses[at]:
                self._slots[at] = Tensor(array_at(self._places[at], address))
                self._addresses[at] = address
        self._stage(self._slots, None, context)

    def _bind(self, lengths: list[int]) -> None:
        binder = self._bound.binder.extended(dict(zip(self._symbols, lengths, strict=True)))
        step = bound_step(self._step, binder)
        self._stage = cpu_stage(step, 0, self._cpu)
        self._lengths, self._places = lengths, list(step.places)
        self._array_of_words = _WORD * len(self._places)
        self._addresses: list[int | None] = [None] * len(self._places)
        self._slots: list[Any] = [None] * len(self._places)


class _Replanned:
    """A step whose recipe Python runs. Its addresses are mostly those of last time."""

    def __init__(self, step: Step, binder: Binder, slots: Slots) -> None:
        self._step, self.binder, self._slots = step, binder, slots
        self._sections = Cache[Sections, Section](MAX_VARIANTS)
        self._addresses, self._tensors = b"", list[Tensor]()

    def run(self, variant: Sections, places: int, cpu: Cpu, context: CallContext) -> Sequence[Any]:
        step, count = self._step, len(self._step.inputs)
        addresses = (_WORD * (count + len(step.outputs))).from_address(places)
        if bytes(addresses) != self._addresses:
            specs: list[Any] = self.binder([*step.inputs, *step.outputs])
            self._addresses, self._tensors = bytes(addresses), self._at(specs, addresses[:])
        inputs, outputs = self._tensors[:count], self._tensors[count:]
        results = run_in_python(variant, inputs, self.binder, self._sections, context)
        if not variant.plan.measures:
            cpu.assign([each.array for each in outputs], results)
        return results

    def _at(self, places: Sequence[Place], addresses: Sequence[int]) -> list[Tensor]:
        """Each with a resident owner's storage, so that a weight is packed only once."""
        owners = [(x.address, x.array.nbytes, x) for x in self._slots if x and x.storage]

        def tensor(place: Place, address: int) -> Tensor:
            view = array_at(place, address)
            for start, nbytes, owner in owners:
                if 0 <= address - start < nbytes:
                    return Tensor(view, owner.storage, owner.offset + address - start)
            return Tensor(view)

        return list(map(tensor, places, addresses))


class _Run(ctypes.Structure):
    _fields_ = (
        *((name, _WORD) for name in ("thread_pool", "threads", "call", "now")),
        *((name, _WORD) for name in ("ask", "caller", "profile")),
        *((name, ctypes.c_double) for name in ("next_look", "in_kernels")),
        *((name, _WORD) for name in ("budget", "stack", "top", "end", "measured")),
        ("known", _WORD * MOST_SYMBOLS),
        ("last_lines", _WORD * LAST_LINES),
    )


class _Caller:
    """Python's side of one run of an outermost loop."""

    def __init__(self, cpu: Cpu, loop: _Bound, slots: Slots, context: CallContext) -> None:
        assert cpu.thread_pool is not None
        self._outermost = loop.address
        self._cpu, self._slots, self._context = cpu, slots, context
        self.run = _Run(*cpu.thread_pool.for_routines, _ASK, id(self))
        self.run.next_look = time.monotonic() + SLICE_SECONDS
        self._python_steps: dict[tuple[int, int], _PythonStep] = {}
        self._errors: list[BaseException] = []
        self._stacks: list[NDArray] = []
        self._replanned: dict[tuple[_Bound, int], _Replanned] = {}

    def enter(self, bound: _Bound, slots: int) -> int:
        status: int = bound.function(ctypes.addressof(self.run), bound.address, slots)
        if status == _STOPPED:
            raise self._errors.pop()
        return status

    def answer(self, request: int, words: int, step: int, detail: int) -> int:
        try:
            if request == _LOOK:
                self._look()
            elif request == _ALLOCATE:
                self._allocate(detail)
            elif request == _RUN:
                self._run_step(words, step, detail)
            elif request == _REPLAN:
                self._replan(_Bound.with_words(words), step, detail)
            else:
                bound = _Bound.with_words(words)
                fault = bound.routine.plan.steps[step].launch.faults[detail - 1]
                known = self._known(bound.routine.source.symbols)
                raise bound.binder.extended(known)(fault).raised()
        except BaseException as error:  # it cannot pass through C
            self._errors.append(error)
            return _STOPPED
        return _DONE

    def _look(self) -> None:
        self._cpu.queue.let_others_through(self._context)
        self._context.look()
        self.run.next_look = time.monotonic() + SLICE_SECONDS

    def _allocate(self, nbytes: int) -> None:
        """The earlier stacks may still be in use."""
        self._cpu.pool.require(nbytes)
        nbytes = max(nbytes + 1, 2 * (self.run.end - self.run.stack), _LEAST_STACK_BYTES)
        stack = self._cpu.pool.empty((round_up(nbytes, LINE_BYTES),), np.dtype(np.uint8), True)
        self._stacks.append(stack)
        self.run.stack = self.run.top = stack.ctypes.data
        self.run.end = self.run.stack + stack.nbytes

    def _run_step(self, words: int, index: int, places: int) -> None:
        start, run = time.monotonic(), self.run
        if (step := self._python_steps.get((words, index))) is None:
            if len(self._python_steps) == _MOST_PYTHON_STEPS:
                self._python_steps.clear()
            step = _PythonStep(_Bound.with_words(words), index, self._cpu)
            self._python_steps[words, index] = step
        step.run(run.known, places, self._context)
        run.in_kernels += (took := (now := time.monotonic()) - start)
        if run.profile and words == self._outermost:
            ctypes.c_double.from_address(run.profile + 8 * index).value += took
        if now > run.next_look:
            self._look()

    def _known(self, symbols: Sequence[LengthSymbol]) -> dict[LengthSymbol, int]:
        return dict(zip(symbols, self.run.known[: len(symbols)], strict=True))

    def _replan(self, bound: _Bound, index: int, places: int) -> None:
        routine, context = bound.routine, self._context
        step, known = routine.plan.steps[index], self._known(routine.source.recipes[index].known)
        # A recipe inside another has new lengths nearly every time.
        if known or (replanned := self._replanned.get((bound, index))) is None:
            replanned = _Replanned(step, bound.binder.extended(known), self._slots)
            self._replanned[bound, index] = replanned
        binder = replanned.binder

        def attempt(variant: Routine | Sections) -> Sequence[Any]:
            if not isinstance(variant, Routine):
                return replanned.run(variant, places, self._cpu, context)
            if self.enter(bound.variant(index, variant), places) == _MISSED:
                raise self._failed_guard(variant, binder)
            return ()

        routine.recipes[index].run(binder.values, attempt, context)
        self.run.budget = -1

    def _failed_guard(self, variant: Routine, binder: Binder) -> Exception:
        values = binder.extended(self._known(variant.source.symbols[: self.run.measured])).values
        if variant.plan.guards.admit(values):
            return LimitExceeded("A size that follows from the data of a loop is past int64.")
        found: Mapping[str, Any] = {
            name: values.get(x) for name, x in variant.plan.data_symbols.items()
        }
        return GuardFailed({name: value for name, value in found.items() if value is not None})


_ANSWER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, *[_WORD] * 4)(_Caller.answer)
_ASK = ctypes.cast(_ANSWER, ctypes.c_void_p).value
