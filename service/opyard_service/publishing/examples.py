"""Calls of an op to show to a person: one small enough to read, and one large enough to fuse."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NAMES, DType, NDArray, as_dtype, kind_of, name_of
from opyard._core.errors import CALLER_ERRORS
from opyard._core.spec import Spec
from opyard._core.wire.literals import as_literal, decode_literal
from opyard_service.compiler.pipeline import Target
from opyard_service.publishing import formats
from opyard_service.publishing.catalog import Catalog
from opyard_service.registry.op import Op, Sample
from opyard_service.runtime.residents import Owner
from opyard_service.runtime.work import op_work

MAX_EXAMPLE_ELEMENTS = 4096
"""An example with more gives only specs."""

_LIKELIEST_FIRST = tuple(dict.fromkeys(["float32", "int64", "bool", "complex64", *NAMES]))
_READABLE_ELEMENTS = 64
_FUSING_ELEMENTS = 2**17
_MOST_SAMPLES = 8
_LONGEST_KEPT = 3  # shorter axes are often a window's or a colour's, which do not grow with data

Lengths = Mapping[int, int]


class Example(NamedTuple):
    """As a request writes it."""

    args: list[Any]
    kwargs: dict[str, Any]


class Examples(NamedTuple):
    small: Example
    large: Example
    runs: bool
    """Whether `small` can be run as it stands. If not, it can be inferred."""


def examples_of(catalog: Catalog, op: Op, owner: Owner) -> Examples | None:
    """For the likeliest dtype that has a call with a plan, or failing that, with valid specs."""
    engine = catalog.engine

    def passes(check: Callable[..., object], sample: Sample) -> bool:
        try:
            check(op_work(op.schema, *_written(op, sample), engine.inputs(owner)))
        except CALLER_ERRORS:
            return False
        return True

    def plans(sample: Sample) -> bool:
        return passes(lambda work: engine.planner.explain(work, Target()), sample)

    def infers(sample: Sample) -> bool:
        return passes(engine.planner.infer, sample)

    for is_valid, dtype in itertools.product((plans, infers), map(as_dtype, _LIKELIEST_FIRST)):
        samples = list(_samples(catalog, op, dtype))
        forms = [(form, each) for each in samples for form in (_shrunk(op, each), each)]
        for small, origin in sorted(forms, key=lambda pair: _awkwardness(op, pair[0])):
            if is_valid(small):
                large = next(filter(is_valid, _grown(op, origin)), small)
                is_filled = _elements(op, small) <= MAX_EXAMPLE_ELEMENTS
                runs = is_valid is plans and is_filled and not op.mutable_inputs
                return Examples(_written(op, small, fill=is_filled), _written(op, large), runs)
    return None


def _samples(catalog: Catalog, op: Op, dtype: DType) -> Iterator[Sample]:
    """The op's own, and the specs of its kernels' cases, which meet those kernels' conditions."""
    most = 1 if op.version else _MOST_SAMPLES  # a second guess at a body's inputs may take minutes
    with contextlib.suppress(*CALLER_ERRORS):
        yield from itertools.islice(op.sample_rule(dtype) if op.sample_rule else (), most)
    kernels = [r for r in catalog.records.get(op.name, ()) if r.kind == "kernel" and r.is_current]
    for record in [each for each in kernels if each.op_key == op.key][-_MOST_SAMPLES:]:
        with contextlib.suppress(*CALLER_ERRORS):
            specs = formats.arrays_of(record.definition)
            for case in formats.decode_kernel(record.definition).cases[:1]:
                inputs = [specs[digest] if digest else None for digest in case.inputs]
                if op.version and inputs and inputs[0] and inputs[0].dtype == dtype:
                    attrs = {name: decode_literal(value) for name, value in case.attrs.items()}
                    yield Sample(tuple(op.arrange(inputs)), attrs)


def _mapped(op: Op, sample: Sample, change: Callable[[Spec | NDArray], Any]) -> Sample:
    def tensor(given: Any, _: object) -> Any:
        return change(given) if isinstance(given, Spec | np.ndarray) else given

    args, kwargs = op.schema.convert(*sample, tensor, lambda value: value)
    return Sample(tuple(args), kwargs)


def _shapes(op: Op, sample: Sample) -> list[Sequence[int]]:
    found: list[Sequence[int]] = []
    _mapped(op, sample, lambda tensor: found.append(tensor.shape))
    return found


def _elements(op: Op, sample: Sample) -> int:
    return sum(map(math.prod, _shapes(op, sample)))


def _lengths(op: Op, sample: Sample) -> list[int]:
    return sorted({n for shape in _shapes(op, sample) for n in shape if n > 1})


def _awkwardness(op: Op, sample: Sample) -> tuple[bool, int]:
    """Among calls that are short enough, the op's first sample is its most typical."""
    is_trivial = any(0 in shape for shape in _shapes(op, sample)) or not _lengths(op, sample)
    is_trivial = is_trivial and bool(op.schema.inputs)
    return is_trivial, max(_elements(op, sample), _READABLE_ELEMENTS)


def _shrunk(op: Op, sample: Sample) -> Sample:
    if op.data_dependent or (sample.args and isinstance(sample.args[0], np.ndarray)):
        return sample  # its values matter, as a definite matrix's do
    every = _lengths(op, sample)
    lengths = {n: 3 if n == every[-1] else 2 for n in every}

    def shrunk(tensor: Spec | NDArray) -> Spec | NDArray:
        shape = _resized(tensor.shape, lengths)
        if isinstance(tensor, Spec):
            return Spec(shape, tensor.dtype)
        # These are indices or a mask, and 0 and 1 are indices into any axis that is left.
        corner = np.asarray(tensor[tuple(map(slice, shape))])
        return np.asarray(corner % 2) if kind_of(tensor.dtype) in "iu" else corner

    return _mapped(op, sample, shrunk)


def _grown(op: Op, sample: Sample) -> Iterator[Sample]:
    """Best first. Equal lengths stay equal, and unequal ones keep their order."""
    every, shapes = _lengths(op, sample), _shapes(op, sample)
    long = [n for n in every if n > _LONGEST_KEPT]
    for growing in (long if len(long) > 1 else [], every[-2:], every[-1:]):
        # A model's inputs are small beside what it computes from them.
        for start in (32,) if op.described else (2**power for power in range(3, 18)):
            lengths = {n: start * (rank + 1) for rank, n in enumerate(growing)}
            largest = max((math.prod(_resized(each, lengths)) for each in shapes), default=0)
            if growing and (op.described or largest >= _FUSING_ELEMENTS):
                yield _as_specs(op, sample, lengths)
                break


def _as_specs(op: Op, sample: Sample, lengths: Lengths) -> Sample:
    return _mapped(op, sample, lambda tensor: Spec(_resized(tensor.shape, lengths), tensor.dtype))


def _resized(shape: Sequence[int], lengths: Lengths) -> list[int]:
    return [lengths.get(n, n) for n in shape]


def _written(op: Op, sample: Sample, *, fill: bool = False) -> Example:
    """With `fill`, each spec is given values."""
    offsets = itertools.count(1)

    def tensor(given: Any, _: object) -> Any:
        if isinstance(given, Spec):
            if not fill:
                return {"dtype": name_of(given.dtype), "shape": list(given.shape)}
            given = _values(given, next(offsets), may_index=bool(op.version))
        if not isinstance(given, np.ndarray):
            return _literal(given)
        return {"dtype": name_of(given.dtype), "shape": list(given.shape), "data": given.copy()}

    return Example(*op.schema.convert(*sample, tensor, _literal))


def _literal(value: Any) -> Any:
    literal = as_literal(value)
    return {"complex": [literal.real, literal.imag]} if isinstance(literal, complex) else literal


def _values(spec: Spec, offset: int, *, may_index: bool) -> NDArray:
    """Short to print, exact in every dtype, and inside most functions' domains. A built-in
    op's samples spell their indices out, but any integers of a client's op may be some."""
    counts = np.arange(offset, offset + spec.size).reshape(spec.shape)
    kind = kind_of(spec.dtype)
    if kind == "b" or (kind in "iu" and may_index):
        return np.asarray(counts % 2).astype(spec.dtype)
    return np.asarray((counts * 3 % 7 + 1) / (1 if kind in "iu" else 8)).astype(spec.dtype)
