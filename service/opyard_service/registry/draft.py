"""The next snapshot, while declarations are added to it and checked."""

import graphlib
import itertools
import typing
from collections.abc import Iterator

from opyard._core.dtypes import as_dtype
from opyard._core.errors import AlreadyExists, Error, Rejected, within
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.examples import example_programs
from opyard_service.registry.declarations import (
    Adaptation,
    Conditional,
    Current,
    Declaration,
    Expander,
    Function,
    Import,
    Kernel,
    Publication,
    Stage,
)
from opyard_service.registry.facts import facts_of, names_for
from opyard_service.registry.op import Op
from opyard_service.registry.snapshot import Snapshot


class Draft:
    def __init__(self, base: Snapshot) -> None:
        self.ops = dict(base.ops)
        self.kernels = dict(base.kernels)
        self.functions = dict(base.functions)
        self.expanders = dict(base.expanders)
        self.adaptations = dict(base.adaptations)
        self.patterns = dict(base.patterns)
        self.snapshot = Snapshot(
            base.generation + 1,
            self.ops,
            self.kernels,
            self.functions,
            self.expanders,
            self.adaptations,
            self.patterns,
        )

    def publish(self, publication: Publication) -> None:
        match publication:
            case (Op(key=name) as op) | Current(op=Op(name=name) as op):
                self.ops[name], self.functions[name] = op, [Function(name, op.origin, op)]
            case Expander(op=key):
                self.expanders[key] = publication
            case Kernel(op=key):
                self.kernels[key] = (*self.kernels.get(key, ()), publication)

    def withdraw(self, publication: Publication) -> None:
        match publication:
            case Op(key=name) | Current(op=Op(name=name)):
                del self.ops[name], self.functions[name]
            case Expander(op=key):
                del self.expanders[key]
            case Kernel(op=key):
                self.kernels[key] = [each for each in self.kernels[key] if each is not publication]

    def add_all(self, declarations: list[Declaration]) -> Iterator[Error]:
        for declaration in declarations:
            try:
                self._add(declaration)
            except Error as error:
                yield within(label_of(declaration), error)
            except Exception as error:  # such as an annotation that does not evaluate
                yield Rejected(f"{label_of(declaration)}: {error!r}")
        # These checks need the op, which may have come later, or only now.
        new_ops = {each.name for each in declarations if isinstance(each, Op)}
        new = set(declarations)
        due = [each for each in conditionals_in(self.snapshot) if each in new or each.op in new_ops]
        for each in due:
            if each.op in self.ops and (unknown := self._unknown_names(each)):
                yield Rejected(f"{label_of(each)}: {each.op} has nothing named {min(unknown)!r}.")
            elif isinstance(each, Adaptation) and (kept := self._kept_on_a_device(each)):
                yield Rejected(
                    f"{label_of(each)}: a node keeps {kept[0]} if that is not constant. Declare it "
                    f"Host, or have `when` ask for {kept[0]}.value."
                )
        if any(not isinstance(each, Kernel) for each in due):
            yield from self._rewrite_faults()

    def _add(self, declaration: Declaration) -> None:
        if unknown := getattr(declaration, "unknown_options", None):
            raise Rejected(f"it has no option {unknown[0]!r}.")
        if isinstance(declaration, Conditional):
            _ = declaration.condition  # parses it
        match declaration:
            case Op(name=name):
                _ = declaration.schema  # checks it
                _require_free(self.ops.get(name))
                if not declaration.internal:
                    self._add(Function(name, declaration.origin, declaration))
                self.ops[name] = declaration
                for pattern in declaration.patterns:
                    for root in pattern.term.roots:
                        self.patterns[root] = (*self.patterns.get(root, ()), pattern)
            case Function(name=name):
                overloads = [*self.functions.get(name, ())]
                spelled = str(declaration)
                _require_free(next((each for each in overloads if str(each) == spelled), None))
                # The op's own signature is the most general, so it goes last.
                overloads.append(declaration)
                self.functions[name] = sorted(overloads, key=lambda each: each.is_the_ops_own)
            case Kernel(op=op):
                if not isinstance(declaration.priority, int):
                    raise Rejected(f"a priority is an integer, not {declaration.priority!r}.")
                kernels = self.kernels.get(op, ())
                key = (declaration.name, declaration.device)
                _require_free(next((k for k in kernels if (k.name, k.device) == key), None))
                self.kernels[op] = (*kernels, declaration)
            case Expander(op=op):
                _require_free(self.expanders.get(op))
                self.expanders[op] = declaration
            case Import(op=op):
                if unknown := declaration.condition.names - set(declaration.signature.names):
                    raise Rejected(f"it has nothing named {min(unknown)!r}.")
                _require_free(next(iter(self.functions.get(op, ())), None))
                self.functions[op] = [Function(op, declaration.origin, declaration)]
                self.adaptations[declaration.key] = declaration
            case Adaptation(stage=stage):
                if stage not in typing.get_args(Stage):
                    raise Rejected(f"a stage is 'import' or 'select', not {stage!r}.")
                _require_free(self.adaptations.get(declaration.key))
                self.adaptations[declaration.key] = declaration

    def _unknown_names(self, declaration: Conditional) -> set[str]:
        op = self.ops[declaration.op]
        unknown = declaration.condition.names - names_for(op)
        if isinstance(declaration, Adaptation):
            unknown |= declaration.constants.keys() - {each.name for each in op.schema.inputs}
        return unknown

    def _kept_on_a_device(self, adaptation: Adaptation) -> list[str]:
        """The inputs that it would convert, and that a GPU would hold wherever it does not."""
        inputs = self.ops[adaptation.op].schema.inputs if adaptation.op in self.ops else ()
        converted = (each for each in inputs if each.name in adaptation.constants)
        asked = adaptation.condition.names
        return [x.name for x in converted if not x.host_memory and f"{x.name}.value" not in asked]

    def _rewrite_faults(self) -> Iterator[Error]:
        """Expanders and adaptations must not lead back to the op that they start from."""
        expands_to: dict[str, set[str]] = {}
        for adaptation in self.adaptations.values():
            if adaptation.op in self.ops and adaptation.target not in self.ops:
                yield Rejected(f"{label_of(adaptation)}: there is no op {adaptation.target!r}.")
        for expander in self.expanders.values():
            try:
                expands_to[expander.op] = self._ops_used_by(expander)
            except Exception as error:  # whatever its author's code raises
                yield Rejected(f"{label_of(expander)} fails on its op's samples: {error}")
        # One device may adapt an op to another, and a second device the other way round.
        devices = dict.fromkeys([None, *(each.device for each in self.adaptations.values())])
        for device, dynamic in itertools.product(devices, (False, True)):
            sorter = graphlib.TopologicalSorter(expands_to)
            for adaptation in self.adaptations.values():
                if adaptation.device in (None, device) and adaptation.dynamic in (None, dynamic):
                    sorter.add(adaptation.op, adaptation.target)
            try:
                sorter.prepare()
            except graphlib.CycleError as error:
                cycle = " -> ".join(reversed(error.args[1]))
                yield Rejected(f"Expanders and adaptations form a cycle: {cycle}.")
                return

    def _ops_used_by(self, expander: Expander) -> set[str]:
        """In the first sample that its validator accepts. `lower` stops any cycle that hides."""
        op = self.ops.get(expander.op)
        if op is None or self._unknown_names(expander):
            return set()
        if op.sample_rule is None:
            raise Rejected("it has none, and an op with an expander needs samples.")
        for dtype in sorted(op.dtypes, key=lambda name: name != "float32"):
            for example in example_programs(self.snapshot, op, as_dtype(dtype)):
                node = example.nodes[-1]
                if not expander.condition.first_unmet(facts_of(node.call)):
                    builder = Builder(self.snapshot)
                    traced = (expander.body, op.arrange(node.inputs), node.call.attrs)
                    made = builder.fragment(Scope(), builder.trace, *traced)
                    return {each.call.op.name for each in made.nodes}
        return set()


def conditionals_in(snapshot: Snapshot) -> list[Kernel | Expander | Adaptation]:
    kernels = (kernel for group in snapshot.kernels.values() for kernel in group)
    of_ours = (each for each in snapshot.adaptations.values() if not isinstance(each, Import))
    return [*kernels, *snapshot.expanders.values(), *of_ours]


def _require_free(taken_by: Declaration | None) -> None:
    if taken_by is not None:
        raise AlreadyExists(f"it is already registered, from {taken_by.origin}.")


def label_of(declaration: Declaration) -> str:
    kind = type(declaration).__name__.lower()
    named = "" if isinstance(declaration, Expander | Adaptation) else f" {declaration.name}"
    of = f" of {declaration.op}" if isinstance(declaration, Conditional) else ""
    return f"The {kind}{named}{of}, from {declaration.origin}"
