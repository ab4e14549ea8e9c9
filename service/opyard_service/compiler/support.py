"""Whether an op can run at all, for questions that name no shapes."""

from dataclasses import dataclass, field

from opyard._core.dtypes import as_dtype
from opyard._core.errors import Error, InvalidType
from opyard_service.compiler.passes.adapt import adapted
from opyard_service.compiler.passes.lower import lower
from opyard_service.compiler.transforms.gradient import differentiate
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.examples import example_programs
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite
from opyard_service.registry.conditions import Lookup
from opyard_service.registry.declarations import Kernel
from opyard_service.registry.facts import facts_of, facts_of_dtype
from opyard_service.registry.op import Op
from opyard_service.registry.selection import Choice, Selector
from opyard_service.registry.snapshot import Finding, Snapshot

_LIKELIEST_FIRST = ("float32", "int64", "bool", "float64", "complex64")


@dataclass
class _NotingSelector(Selector):
    consulted: set[str] = field(default_factory=set)
    """The keys of the ops whose kernels it has ranked, on any device."""

    def rank(self, op: Op, facts: Lookup) -> Choice:
        self.consulted.add(op.key)
        return super().rank(op, facts)


def can_run(snapshot: Snapshot, op: Op, device: str, dtype: str | None) -> bool:
    """Whether some call could run: by a kernel of the op's own, or by what it is rewritten to."""
    if op.cpu_only and device != "cpu":
        return False
    if dtype is None:
        if (op.key, device) not in snapshot.runnable:
            snapshot.runnable[op.key, device] = _can_ever_run(op, Selector(snapshot, device))
        return snapshot.runnable[op.key, device]
    if (key := (op.key, device, dtype)) not in snapshot.findings:
        selector = _NotingSelector(snapshot, device, consulted={op.key})
        answer = _can_run_on(op, dtype, selector)
        snapshot.findings[key] = Finding(answer, frozenset(selector.consulted))
    return snapshot.findings[key].can_run


def _can_run_on(op: Op, dtype: str, selector: Selector) -> bool:
    try:
        if selector.rank(op, _facts(selector.snapshot, op, dtype)).kernel:
            return True
        examples = example_programs(selector.snapshot, op, as_dtype(dtype))
        return any(_runs(example, selector) for example in examples)
    except Error:
        return False


def _can_ever_run(op: Op, selector: Selector) -> bool:
    snapshot, device = selector.snapshot, selector.device
    if selector.rank(op, facts_of_dtype(None)).kernel:
        return True
    if op.uses is not None:
        used = [snapshot.ops[name] for name in op.uses if name in snapshot.ops]
        is_whole = all(name in snapshot.functions for name in op.uses)
        return is_whole and all(
            can_run(snapshot, each, "cpu" if each.cpu_only else device, None) for each in used
        )
    dtypes = dict.fromkeys(
        [*_LIKELIEST_FIRST, *op.dtypes] if op.sample_rule and not op.version else ()
    )
    return any(can_run(snapshot, op, device, each) for each in dtypes if each in op.dtypes)


def may_take(snapshot: Snapshot, kernel: Kernel, dtype: str) -> bool:
    """Whether a call on `dtype` could reach this kernel."""
    try:
        facts = _facts(snapshot, snapshot.ops[kernel.op], dtype)
    except Error:
        return False
    return kernel.condition.first_unmet(facts) is None


def _facts(snapshot: Snapshot, op: Op, dtype: str) -> Lookup:
    """They know only the dtype that kernels see, after any promotion that a sample shows."""
    if example := next(example_programs(snapshot, op, as_dtype(dtype)), None):
        return facts_of_dtype(facts_of(example.nodes[-1].call)("dtype"))
    if dtype not in op.dtypes:
        raise InvalidType(f"{op.name} does not take {dtype}.")
    return facts_of_dtype(dtype)


def _runs(example: Program, selector: Selector) -> bool:
    builder = Builder(selector.snapshot)

    def imported(node: Node) -> Fragment | None:
        return adapted(node, "import", Scope(), builder, selector, [])

    lowered = lower(differentiate(rewrite(example, imported), builder), selector, builder)
    return all(selector.at(node).choose(node.call).kernel for node in lowered.all_nodes())
