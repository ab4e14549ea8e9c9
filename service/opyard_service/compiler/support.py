"""Whether an op can run at all, for questions that name no shapes."""

from opyard._dtypes import as_dtype
from opyard._errors import InvalidCall
from opyard_service.compiler.lower import lower
from opyard_service.registry.conditions import Lookup
from opyard_service.registry.declarations import Kernel
from opyard_service.registry.examples import example_program
from opyard_service.registry.facts import facts_of, facts_of_dtype
from opyard_service.registry.op import Op
from opyard_service.registry.program import Program
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot

_LIKELIEST_FIRST = ("float32", "int64", "bool", "float64", "complex64")


def can_run(snapshot: Snapshot, op: Op, device: str, dtype: str | None) -> bool:
    """Whether some call could run: by a kernel of the op's own, or by its expansion."""
    selector = Selector(snapshot, device)
    if dtype is None:
        if selector.rank(op.name, facts_of_dtype(None)).kernel:
            return True
        dtypes = [each for each in _LIKELIEST_FIRST if each in op.dtypes] or op.dtypes
        return any(can_run(snapshot, op, device, each) for each in dtypes)
    try:
        example, facts = _example(snapshot, op, dtype)
        if selector.rank(op.name, facts).kernel:
            return True
        nodes = lower(example, selector).nodes if example else None
    except InvalidCall:
        return False
    return nodes is not None and all(selector.choose(node.call).kernel for node in nodes)


def may_take(snapshot: Snapshot, kernel: Kernel, dtype: str) -> bool:
    """Whether a call on `dtype` could reach this kernel."""
    try:
        _, facts = _example(snapshot, snapshot.ops[kernel.op], dtype)
    except InvalidCall:
        return False
    return kernel.condition.first_unmet(facts) is None


def _example(snapshot: Snapshot, op: Op, dtype: str) -> tuple[Program | None, Lookup]:
    """A sample call, and facts that know only the dtype that kernels see after promotion."""
    example = example_program(snapshot, op, as_dtype(dtype))
    return example, facts_of_dtype(facts_of(example.nodes[-1].call)("dtype") if example else dtype)
