"""An op's declaration, with its rules side by side, and the call that those rules take."""

import dataclasses
import functools
import inspect
import keyword
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opyard._core.dtypes import COMPLEXES, NAMES, DType, NDArray, Scalar, name_of
from opyard._core.errors import (
    CALLER_ERRORS,
    NUMPY_ERRORS,
    Error,
    InvalidType,
    Rejected,
    from_numpy,
    within,
)
from opyard._core.schema import Arity, Attribute, Operand, Schema
from opyard._core.spec import Spec
from opyard._core.wire.frames import Allocator
from opyard_service.ir.rules import AxisRule, LoopRule, takes_complex
from opyard_service.registry.signatures import REQUIRED, Parameter, Signature

_NOT_YET: Any = object()


class Call:
    """An op, applied to specs and attributes: all that planning knows about a node.

    Equal nodes share one call, so each rule runs once for all the layers of a model.
    """

    def __init__(
        self,
        op: "Op",
        inputs: Sequence[Spec | None],
        attrs: dict[str, Any],
        scalars: Sequence[Scalar | None] | None = None,
        outputs: tuple[Spec, ...] = (),
    ) -> None:
        """`outputs` saves inferring them, where they are known."""
        self.op = op
        self.inputs = inputs
        """Flat: a variadic input adds one spec for each tensor."""
        self.attrs = attrs
        self.scalars = scalars or [None] * len(inputs)
        """The value of each input that is a constant number."""
        self.epilogue: Any = None
        """A region that its kernel runs on the result, which is the region's first input. The
        node's inputs then go on with the others, and its outputs are the region's."""
        self.variant: Any = None
        """If a pattern made it: how the code that it replaces differs from the op."""
        self._outputs: tuple[Spec, ...] = outputs or _NOT_YET
        self._named: list[tuple[str, Spec]] = _NOT_YET
        self._dtypes: Sequence[DType | None] = _NOT_YET
        self._axes: AxisRule | None = _NOT_YET
        self._loop: LoopRule | None = _NOT_YET

    def __getitem__(self, index: int) -> Spec:
        """An input that is known to be present."""
        spec = self.inputs[index]
        assert spec is not None
        return spec

    @property
    def given(self) -> list[Spec]:
        return [spec for spec in self.inputs if spec is not None]

    @property
    def out(self) -> Spec:
        return self.outputs[0]

    @property
    def outputs(self) -> tuple[Spec, ...]:
        if self._outputs is _NOT_YET:
            try:
                result = self.op.infer(*self.op.arrange(self.inputs), **self.attrs)
            except CALLER_ERRORS as error:
                raise within(str(self), from_numpy(error)) from None
            self._outputs = (result,) if isinstance(result, Spec) else tuple(result)
        return self._outputs

    @property
    def named_outputs(self) -> list[tuple[str, Spec]]:
        if self._named is _NOT_YET:
            names = self.op.schema.output_names(len(self.outputs))
            self._named = list(zip(names, self.outputs, strict=True))
        return self._named

    @property
    def promoted_dtypes(self) -> Sequence[DType | None]:
        """What to cast each input to before the op sees it. None leaves an input as it is."""
        if self._dtypes is _NOT_YET:
            dtypes = self.op.promote(self)
            leading = dtypes[self.op.typed_by] if self.op.typed_by < len(dtypes) else None
            if leading is not None and name_of(leading) not in self.op.dtypes:
                raise self.unsupported(f"It takes {', '.join(self.op.dtypes)}.")
            self._dtypes = dtypes
        return self._dtypes

    @property
    def axes(self) -> AxisRule | None:
        if self._axes is _NOT_YET:
            self._axes = self.op.axis_rule and self.op.axis_rule(self)
        return self._axes

    @axes.setter
    def axes(self, rule: AxisRule) -> None:
        self._axes = rule

    @property
    def loop(self) -> LoopRule | None:
        """The scalar code. Loops leave empty tensors alone."""
        if self._loop is _NOT_YET:
            tensors, rule = [*self.given, *self.outputs], self.op.loop_rule
            loop = rule(self) if rule and all(spec.size for spec in tensors) else None
            is_real = not any(name_of(spec.dtype) in COMPLEXES for spec in tensors)
            self._loop = loop if is_real or takes_complex(loop) else None
        return self._loop

    @property
    def is_empty(self) -> bool:
        """It has nothing to compute, and nothing to check."""
        checked = () if self.op.checked_input is None else (self[self.op.checked_input],)
        return not any(spec.size for spec in (*checked, *self.outputs))

    def reference(self, xp: Any) -> Callable[..., None]:
        """The reference kernel on the namespace `xp`."""
        assert self.op.reference_kernel is not None
        return self.bound(functools.partial(self.op.reference_kernel, xp))

    def computed(
        self,
        inputs: Sequence[Any],
        kernel: Callable[..., None] | None = None,
        allocate: Allocator = np.empty,
    ) -> list[NDArray]:
        """The outputs for arrays that are known when planning, by default by the reference."""
        arrays = [allocate(spec.shape, spec.dtype) for spec in self.outputs]
        try:
            with np.errstate(all="ignore"):
                (kernel or self.reference(np))(*inputs, *arrays)
        except NUMPY_ERRORS as error:
            raise from_numpy(error) from None
        return arrays

    def bound(self, kernel: Callable[..., Any]) -> Callable[..., None]:
        """A kernel in Python, made to take just the input arrays and then the output arrays."""
        op, attrs, count = self.op, self.attrs, len(self.inputs)
        arrange, out = op.arrange, count if op.schema.has_one_output else slice(count, None)
        # An empty tensor's other axes may be of any length, and NumPy would walk them.
        if self.is_empty:
            return lambda *_: None

        def run(*arrays: Any) -> None:
            kernel(*arrange(arrays[:count]), out=arrays[out], **attrs)

        return run

    def unsupported(self, advice: str) -> InvalidType:
        dtypes = " with ".join(dict.fromkeys(name_of(spec.dtype) for spec in self.given))
        return InvalidType(f"{self.op.name} does not take {dtypes}, on cpu or cuda. {advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.op, self.inputs, self.attrs, self.scalars)

    def __str__(self) -> str:
        shown = [str(spec) for spec in self.given[:8]] + ["..."] * (len(self.given) > 8)
        return f"{self.op.name}({', '.join(shown)})"


F = TypeVar("F", bound=Callable[..., Any])
Promote: TypeAlias = Callable[[Call], Sequence[DType | None]]
Layout: TypeAlias = Sequence[tuple[int, ...]]
"""The strides of each input, in elements."""


class Sample(NamedTuple):
    """A valid call. A Spec among the arguments stands for any values of that spec."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def sample(*args: Any, **kwargs: Any) -> Sample:
    return Sample(args, kwargs)


class Match(NamedTuple):
    result: Any
    """Of a call of the op."""
    variant: Hashable = None
    """Becomes `Call.variant`, so that a built-in kernel can follow the code where the op would
    differ."""
    corrected: Callable[[Any], Any] | None = None
    """For any other kernel: array code that makes the op's result into the code's."""


class Pattern(NamedTuple):
    op: "Op"
    term: Any
    """An `ir.terms.Term`."""
    body: Callable[..., Match | None]
    mixes_floats: bool


_FLAGS = ("non_contiguous", "view", "cpu_only", "no_grad", "data_dependent")

Samples: TypeAlias = Callable[[DType], Iterable[Sample]]


def own_dtypes(call: Call) -> list[DType | None]:
    return [spec.dtype if spec else None for spec in call.inputs]


@dataclass(eq=False)
class Op:
    """`infer` is the abstract evaluation: it takes Specs and attributes, and its annotated
    signature is the schema. A family, such as the elementwise ops, supplies the other rules.
    """

    name: str
    infer: Callable[..., Any]
    origin: str
    doc: str = ""
    outputs: tuple[str, ...] = ("out",)
    variadic_output: bool = False
    optional_outputs: int = 0
    """How many of its last outputs a call may lack, as `infer` decides."""
    dtypes: Sequence[str] = NAMES
    """What the input at `typed_by` may be, after promotion. Conditions see that as `dtype`."""
    typed_by: int = 0
    promote: Promote = own_dtypes
    dimensions: Mapping[str, Callable[[Call], int]] = field(default_factory=dict)
    """Named lengths for conditions to use."""
    blas_work: Callable[[Call], int] | None = None
    """Roughly how many multiplications its reference kernel gives BLAS or LAPACK at once."""
    non_contiguous: bool = False
    """Its kernels take strided inputs. For any other op, the plan copies them first."""
    cpu_only: bool = False
    """It runs on the CPU, and so does its expansion, whatever the call's device."""
    no_grad: bool = False
    """Gradients stop here. They also stop, with no flag, at any value that is not a float."""
    has_stream: bool = False
    """It draws random numbers. Where its attribute `stream` is None, the builder gives it one."""
    draws: bool = False
    """Its expansion draws random numbers, so each call in a function needs streams of its own."""
    checked_input: int | None = None
    """The position of an input whose values its kernels check, even with nothing to compute."""
    checks_data: Callable[[Call], bool] = lambda _: True
    """Whether its kernels may refuse some values, in a way that neither `checked_input` nor its
    loop rule shows. A client waits for such a call. By default, no built-in op does."""
    steers_sharding: bool = False
    """The shard pass reads it itself, so on a cluster it is not expanded."""
    shares_boxing: bool = True
    """False gives its inputs conversions of their own, which then go as soon as it has run."""
    buffers: int | None = None
    """The most micro-batches for which its outputs may be in flight on a cluster."""
    takes_lengths: bool = False
    """Its rules take symbolic lengths. Any other op's are given plain ints, so a plan that calls
    it serves only those."""
    folds_lengths: bool = False
    """Its reference kernel computes on symbolic integers too, held as objects."""
    has_effect: bool = False
    """It runs even if nothing reads its outputs."""
    updates: bool = False
    """Its output is its first input with some parts replaced. Its built-in kernels get the
    two as the same memory."""
    updates_at_offsets: bool = False
    """Those parts are the elements whose offsets are its second input."""
    internal: bool = False
    """Only the compiler calls it, so it is in no listing."""
    declared_signature: Signature | None = None
    version: int | None = None
    """Only an op that a client registered has one."""
    core_ranks: Sequence[int] | None = None
    """Of each input, if it has a gufunc signature. The axes before those are loop dimensions."""
    uses: Sequence[str] | None = None
    """The functions that its body calls, if it has one."""
    size: int = 1
    """How many calls its body comes to, with those in its callees' bodies."""
    calls_control_flow: bool = False
    """Its body has a loop or a branch, or a callee's body has."""
    described: Mapping[str, Operand] = field(default_factory=dict)
    """By name, what a model declares of its inputs and outputs."""
    unknown_options: Sequence[str] = ()
    """Those that its declaration misspelled, for the registry to report."""

    reference_kernel: Callable[..., Any] | None = None
    """`(xp, *inputs, out, **attributes)`, written against any NumPy-like namespace `xp`. Of a
    header-only input it gets the spec."""
    workspace_rule: Callable[[Call, Layout], int] | None = None
    """The most bytes that the reference kernel allocates on NumPy, if that grows with its operands.
    A call that needs much is run in pieces, where its axis rule allows."""
    view: Callable[..., Any] | None = None
    """For an op that only re-reads its input: `(x: Strided, **attributes)`, which gives the view,
    or None to ask for a contiguous input."""
    is_identity: Callable[[Call], bool] | None = None
    axis_rule: Callable[[Call], AxisRule] | None = None
    loop_rule: Callable[[Call], LoopRule | None] | None = None
    gradient_rule: Callable[..., Any] | None = None
    """Array code, `(g, out, *inputs, **attributes)`, where `g` is the gradient of `out`. With
    several outputs, both are lists. It gives a tuple with each input's gradient, or the only one's.
    That is None for an input that is not differentiable, and a list for a variadic one. The
    compiler sums it over any axes along which the input was broadcast, and casts it. An op with no
    rule is differentiated through its expansion."""
    takes_wanted: bool = False
    """Its gradient rule is also told the positions of the inputs whose gradients are `wanted`,
    since no pass would drop its work on the others."""
    measure_rule: Callable[..., Any] | None = None
    """For an op whose outputs have a length that depends on data: array code, `(*inputs,
    **attributes)`, that gives that length. It fills in the attribute `size` where a call leaves
    that out."""
    decomposition: Callable[..., Any] | None = None
    """Array code, `(*inputs, **attributes)`, that spells it in ops that have loops, for where those
    are generated. It gives `()` for a call that its own kernels run better."""
    region_rule: Callable[..., Any] | None = None
    """For an op whose attributes are graphs: array code, `(*inputs, **attributes)`, that traces
    those into regions, and calls the op on them."""
    part_rule: Callable[[Call, int, range], Call] | None = None
    """For an op that makes an axis from no input, and differs along it: given the axis and some of
    its rows, the call that makes just those."""
    sample_rule: Samples | None = None
    why_inlined: Callable[[], str | None] = lambda: None
    """Of a registered op whose body always takes its place, so that no kernel could run it."""
    patterns: list[Pattern] = field(default_factory=list)

    def reference(self, kernel: F) -> F:
        self.reference_kernel = kernel
        return kernel

    def workspace(self, rule: F) -> F:
        self.workspace_rule = rule
        return rule

    def axes(self, rule: F) -> F:
        self.axis_rule = rule
        return rule

    def loop(self, rule: F) -> F:
        self.loop_rule = rule
        return rule

    def gradient(self, rule: F) -> F:
        self.gradient_rule = rule
        return rule

    def measure(self, rule: F) -> F:
        self.measure_rule = rule
        return rule

    def decomposes(self, rule: F) -> F:
        self.decomposition = rule
        return rule

    def regions(self, rule: F) -> F:
        self.region_rule = rule
        return rule

    def part(self, rule: F) -> F:
        self.part_rule = rule
        return rule

    def pattern(self, term: Any, *, mixes_floats: bool = False) -> Callable[[F], F]:
        """Decorates array code that takes what a match of `term` binds, and calls this op or
        declines. With `mixes_floats`, some steps may be in float32 and others in float64."""

        def declare(body: F) -> F:
            self.patterns.append(Pattern(self, term, body, mixes_floats))
            return body

        return declare

    def samples(self, rule: F) -> F:
        self.sample_rule = rule
        return rule

    @property
    def data_dependent(self) -> bool:
        return self.measure_rule is not None

    @functools.cached_property
    def key(self) -> str:
        """What its kernels and its expander belong to: one version of it, if it has versions."""
        return self.schema.pinned_name

    @functools.cached_property
    def signature(self) -> Signature:
        return self.declared_signature or Signature.of(self.infer)

    @functools.cached_property
    def schema(self) -> Schema:
        """Raises `Rejected` if the declaration is broken."""
        signature = self.signature
        _check_names([*signature.names, *self.outputs])
        if any(each.type == "Tensors" for each in signature.inputs[:-1]):
            raise Rejected("Only the last input may be variadic.")
        required = len(self.outputs) - self.optional_outputs
        if required < 1 or (self.variadic_output and len(self.outputs) > 1):
            raise Rejected("An op has at least one output, and a variadic one stands alone.")
        if not self.dtypes or not set(self.dtypes) <= set(NAMES):
            raise Rejected(f"dtypes lists some of {', '.join(NAMES)}, not {self.dtypes!r}.")
        flags = [flag for flag in _FLAGS if getattr(self, flag)]
        arity: Arity = "variadic" if self.variadic_output else "single"
        outputs = [
            Operand(n, arity if at < required else "optional") for at, n in enumerate(self.outputs)
        ]
        return Schema(
            name=self.name,
            doc=inspect.cleandoc(self.doc),
            inputs=tuple(self.described.get(p.name) or _operand(p) for p in signature.inputs),
            outputs=tuple(self.described.get(each.name) or each for each in outputs),
            attributes=tuple(map(_attribute, signature.attributes)),
            flags=tuple(flags),
            version=self.version,
        )

    @functools.cached_property
    def _is_variadic(self) -> bool:
        return any(each.type == "Tensors" for each in self.signature.inputs)

    @functools.cached_property
    def headers(self) -> frozenset[int]:
        """The positions of the header-only inputs."""
        return frozenset(at for at, each in enumerate(self.schema.inputs) if each.header_only)

    @functools.cached_property
    def no_grad_inputs(self) -> frozenset[int]:
        return self.headers | {at for at, each in enumerate(self.schema.inputs) if each.no_grad}

    @functools.cached_property
    def host_inputs(self) -> frozenset[int]:
        return frozenset(at for at, each in enumerate(self.schema.inputs) if each.host_memory)

    @functools.cached_property
    def mutable_inputs(self) -> Sequence[int]:
        """The op's first outputs are their new values, in order."""
        return [at for at, each in enumerate(self.schema.inputs) if each.mutable]

    @functools.cached_property
    def static_inputs(self) -> frozenset[int]:
        return frozenset(at for at, each in enumerate(self.schema.inputs) if each.static)

    def arrange(self, flat: Sequence[Any]) -> Sequence[Any]:
        """A node's inputs as positional arguments: those of a variadic input make one list."""
        if not self._is_variadic:
            return flat
        singles = len(self.signature.inputs) - 1
        return [*flat[:singles], list(flat[singles:])]

    def flatten(self, arranged: Sequence[Any]) -> Sequence[Any]:
        return [*arranged[:-1], *arranged[-1]] if self._is_variadic else arranged


def _check_names(names: list[str]) -> None:
    for name in names:
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise Rejected(f"{name!r} cannot name an input, an output or an attribute.")
        if names.count(name) > 1:
            raise Rejected(f"{name!r} is used twice. Inputs, outputs and attributes share names.")


def _operand(parameter: Parameter) -> Operand:
    kind = parameter.type
    operand = Operand(
        parameter.name,
        header_only=kind == "Header",
        host_memory=kind == "Host",
        mutable=kind == "Mutable",
        no_grad=kind == "NoGrad",
    )
    if kind == "Tensors":
        return dataclasses.replace(operand, arity="variadic")
    return dataclasses.replace(operand, arity="optional") if parameter.optional else operand


def _attribute(parameter: Parameter) -> Attribute:
    if parameter.default is REQUIRED:
        return Attribute(parameter.name, parameter.spelled_type)
    try:
        parameter.coerce(parameter.default)
    except Error as error:
        raise Rejected(f"A default has the wrong type: {error}") from None
    return Attribute(parameter.name, parameter.spelled_type, False, parameter.default)
