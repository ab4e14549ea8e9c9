"""Kernels, functions, expanders and adaptations, and the library that collects them with ops.

Declaring only records. Everything is checked when a registry loads the library, so that one broken
declaration neither stops an import nor hides the others.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from opyard._core.schema import EXPANSION
from opyard_service.registry.call_classes import CallClass
from opyard_service.registry.conditions import Condition
from opyard_service.registry.forms import Form
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Op
from opyard_service.registry.signatures import Parameter, Signature
from opyard_service.registry.timings import Timings

F = TypeVar("F", bound=Callable[..., Any])
Stage: TypeAlias = Literal["import", "select"]
Precision: TypeAlias = Literal["exact", "tf32", "bfloat16"]
"""What a product may round its float32 factors to. Each keeps fewer bits than the last."""

FALLBACK, DEFAULT, OPTIMIZED, EXPERIMENTAL = -10, 0, 10, 100
PRIORITIES = {
    "fallback": FALLBACK,
    "default": DEFAULT,
    "optimized": OPTIMIZED,
    "experimental": EXPERIMENTAL,
}
GENERATED = DEFAULT + 5
"""Above the reference, and below `optimized`, so that these ops still fuse."""

_parsed = functools.lru_cache(maxsize=256)(Condition)  # hundreds of kernels share a few


@dataclass(eq=False, kw_only=True)
class Conditional:
    op: str
    origin: str
    when: str = "True"
    unknown_options: Sequence[str] = ()
    """Those that its declaration misspelled, for the registry to report."""

    @functools.cached_property
    def condition(self) -> Condition:
        return _parsed(self.when)


@dataclass(eq=False, kw_only=True)
class Kernel(Conditional):
    name: str
    device: str
    build: Callable[[Site], Launch | None]
    """Gives None to ask for contiguous inputs."""
    priority: int = DEFAULT
    precision: Precision = "exact"
    """A call must allow at least as much rounding, or pin it."""
    unavailable: str | None = None
    """Why it cannot run on this machine, if it cannot."""
    compiles: bool = False
    """Its first call waits for a compiler, so it does not serve as a reference."""
    takes_lengths: bool = False
    """It builds one launch for all values of symbolic lengths. Any other kernel is asked again for
    each, with plain ints."""
    takes_epilogue: bool = False
    """It also runs the elementwise ops that follow it, which it finds in `Call.epilogue`."""
    beats_loops: bool = False
    """It runs every call that it takes better than the op's decomposition would."""
    is_built_in: bool = False
    """A device declared it, and no plugin or client."""
    published: "Published | None" = None

    @property
    def pinned_name(self) -> str:
        return f"{self.name}@{self.published.version}" if self.published else self.name

    @property
    def is_current(self) -> bool:
        return self.published is None or self.published.is_current

    def is_named(self, spelled: str | None) -> bool:
        return spelled == self.pinned_name or (spelled == self.name and self.is_current)


class Published(NamedTuple):
    """What sets apart a kernel that came from a client."""

    version: int
    revision: int
    """Of the store, when it came. The newest wins a tie."""
    is_current: bool
    forms: frozenset[Form]
    """The only calls that it is given, which are those that verification saw it get right."""
    is_pending: bool = False
    """This machine has yet to verify it."""
    failed: frozenset[CallClass] = frozenset()
    """The classes of calls on which it has given a wrong result, and that it no longer gets."""
    timings: Timings = Timings({})
    is_measured: bool = False
    """It takes only the classes on which its timings show it to be faster."""


@dataclass(eq=False, kw_only=True)
class Expander(Conditional):
    """Array code that computes a composite op from others. `when` is its validator."""

    body: Callable[..., Any]


@dataclass(eq=False, kw_only=True)
class Adaptation(Conditional):
    """Replaces a node's op. The target keeps the node's name, outputs and other attributes."""

    target: str
    device: str | None = None
    """None is every device."""
    dynamic: bool | None = None
    """Whether it is for the nodes that follow a length which depends on data. None is for all."""
    stage: Stage = "select"
    constants: Mapping[str, str | None] = field(default_factory=dict)
    """Inputs that must all be constant, and the attribute that each becomes. None drops one.
    Unless `when` asks for its value, each is a host-memory input, since the node may keep it."""
    needs_kernel: bool = False

    @property
    def key(self) -> tuple[str, str | None, bool | None]:
        return self.op, self.device, self.dynamic


@dataclass(eq=False, kw_only=True)
class Import(Adaptation):
    """Adapts an op type of another system, which is no op of ours and so has no shape rule.

    `body` is array code. Its positional parameters are the foreign node's inputs, and those that
    are not tensors must be constants, which become typed attributes. It may also take the node's
    `opset` and its count of `outputs`. `when` sees the attributes.
    """

    body: Callable[..., Any]
    stage: Stage = "import"

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.body, any_order=True)

    @functools.cached_property
    def inputs(self) -> Sequence[Parameter]:
        return self.signature.parameters[: inspect.unwrap(self.body).__code__.co_argcount]


@dataclass(eq=False)
class Function:
    """An overload of a name: array code, or a signature by which an op is called."""

    name: str
    origin: str
    declaration: Callable[..., Any] | Op | Import
    scalars: Sequence[str] = ()
    """The op's inputs that must be numbers here."""

    @property
    def is_the_ops_own(self) -> bool:
        return isinstance(self.declaration, Op) and not self.scalars

    @functools.cached_property
    def signature(self) -> Signature:
        declared = self.declaration
        if isinstance(declared, Import):
            return declared.signature
        if not isinstance(declared, Op):
            return Signature.of(declared)
        return Signature(
            tuple(
                replace(each, type="Scalar") if each.name in self.scalars else each
                for each in declared.signature.parameters
            )
        )

    def __str__(self) -> str:
        return f"{self.name}{self.signature}"


@dataclass(frozen=True)
class Current:
    """The version of an op that its bare name means."""

    op: Op


Declaration: TypeAlias = Op | Kernel | Function | Expander | Adaptation
Publication: TypeAlias = Op | Current | Expander | Kernel


class Library:
    """Declarations in the order in which they were written, with a decorator for each kind."""

    def __init__(self, **defaults: Any) -> None:
        """`defaults` are options for all of its ops."""
        self._defaults = defaults
        self._declarations: list[Declaration] = []

    def __iter__(self) -> Iterator[Declaration]:
        return iter(self._declarations)

    def op(self, name: str | None = None, **rules: Any) -> Callable[[Callable[..., Any]], Op]:
        def declare(infer: Callable[..., Any]) -> Op:
            described = {"doc": infer.__doc__ or "", "origin": origin_of(infer)}
            described |= self._defaults | rules
            self._declarations.append(
                op := Op(name or infer.__name__, infer, **_sifted(Op, described))
            )
            return op

        return declare

    def kernel(self, op: Op | str, *, device: str = "cpu", **options: Any) -> Callable[[F], F]:
        """Decorates Python code, `(*inputs, out, **attributes)`, which writes its result to `out`.
        Its arrays are NumPy's on the CPU, and CuPy's on a GPU."""

        def declare(code: F) -> F:
            build = functools.wraps(code)(lambda site: Launch(site.node.call.bound(code)))
            planner(self, op if isinstance(op, str) else op.name, device=device, **options)(build)
            return code

        return declare

    def function(self, name: str) -> Callable[[F], F]:
        """Decorates array code as an overload. It is tried before the op's own signature."""

        def declare(body: F) -> F:
            self._declarations.append(Function(name, origin_of(body), body))
            return body

        return declare

    def expander(self, op: Op | str, *, when: str = "True") -> Callable[[F], F]:
        def declare(body: F) -> F:
            name = op if isinstance(op, str) else op.name
            self._declarations.append(
                Expander(op=name, origin=origin_of(body), when=when, body=body)
            )
            return body

        return declare

    def adaptation(self, op: str, *, target: str, **options: Any) -> None:
        options = _sifted(Adaptation, options)
        self._declarations.append(
            Adaptation(op=op, target=target, origin=origin_of_caller(), **options)
        )

    def imports(self, op: str, *, target: str = EXPANSION, **options: Any) -> Callable[[F], F]:
        """Decorates the array code for a foreign op type, such as "onnx.Relu"."""

        def declare(body: F) -> F:
            named = {"origin": origin_of(body), **_sifted(Import, options)}
            self._declarations.append(Import(op=op, target=target, body=body, **named))
            return body

        return declare


def planner(library: Library, op: str, *, device: str, **options: Any) -> Callable[[F], F]:
    """Decorates `build(site) -> Launch`. The kernel takes the function's name."""

    def declare(build: F) -> F:
        named = {"name": build.__name__, "origin": origin_of(build), **options}
        kernel = Kernel(op=op, device=device, build=build, **_sifted(Kernel, named))
        library._declarations.append(kernel)
        return build

    return declare


def overload_for_numbers(library: Library, op: Op, *inputs: str) -> None:
    """A further signature of the op, which binds only where these inputs are numbers."""
    library._declarations.append(Function(op.name, op.origin, op, inputs))


def _sifted(kind: type[Op | Conditional], options: dict[str, Any]) -> dict[str, Any]:
    """Set aside the options that `kind` lacks, which would otherwise stop the import."""
    unknown = sorted(options.keys() - {each.name for each in fields(kind)})
    return {k: v for k, v in options.items() if k not in unknown} | {"unknown_options": unknown}


def origin_of(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return _place(code.co_filename, code.co_firstlineno)


def origin_of_caller() -> str:
    """Where the function that asks was called from."""
    frame = sys._getframe(2)
    return _place(frame.f_code.co_filename, frame.f_lineno)


def _place(filename: str, line: int) -> str:
    """Callers see origins in errors, and have no business with the server's folders."""
    return f"{'/'.join(Path(filename).parts[-2:])}:{line}"
