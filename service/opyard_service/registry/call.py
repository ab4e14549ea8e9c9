"""An op, applied to specs and attributes: all that planning knows about a node."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opyard._dtypes import COMPLEXES, DType, NDArray, Scalar, name_of
from opyard._errors import CALLER_ERRORS, NUMPY_ERRORS, InvalidType, from_numpy, within
from opyard._spec import Spec
from opyard._wire.frames import Allocator
from opyard_service.registry.rules import AxisRule, LoopRule

if TYPE_CHECKING:
    from opyard_service.registry.op import Op

_NOT_YET: Any = object()


class Call:
    """Equal nodes share one call, so each rule runs once for all the layers of a model."""

    def __init__(
        self,
        op: "Op",
        inputs: Sequence[Spec | None],
        attrs: dict[str, Any],
        scalars: Sequence[Scalar | None] | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        """Flat: a variadic input adds one spec for each tensor."""
        self.attrs = attrs
        self.scalars = scalars or [None] * len(inputs)
        """The value of each input that is a constant number."""
        self.structure: Hashable | None = None
        """Set where distinct calls may still be the same work, as fused groups are."""
        self.epilogue: Any = None
        """A fused group that its kernel runs on the result. The node's inputs then go on with the
        group's, and its outputs are the group's."""
        self.spelling: Any = None
        """If a pattern rebuilt it: how the code that it replaces differs from the op."""
        self._outputs: tuple[Spec, ...] = _NOT_YET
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
        """The scalar code. Loops have no complex numbers, and leave empty tensors alone."""
        if self._loop is _NOT_YET:
            tensors = [*self.given, *self.outputs]
            plain = all(spec.size and name_of(spec.dtype) not in COMPLEXES for spec in tensors)
            self._loop = self.op.loop_rule(self) if plain and self.op.loop_rule else None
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
