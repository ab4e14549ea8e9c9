"""What the ops on stacks of matrices share. As in NumPy, they work in doubles."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opyard._core.dtypes import COMPLEXES, FLOAT64, DType, NDArray, kind_of, result_type
from opyard._core.errors import InvalidMatrix
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import AxisRule, all_but
from opyard_service.ops.common import BUILTINS
from opyard_service.ops.reductions import accumulator
from opyard_service.registry.op import Call, Layout, Sample, sample

_PANEL_WIDTH = 512  # of the blocks that LAPACK and BLAS pack


def _to_inexact(call: Call) -> list[DType | None]:
    dtypes = [x.dtype if kind_of(x.dtype) in "fc" else FLOAT64 for x in call.given]
    return [result_type(*dtypes)] * len(dtypes)


def _work(call: Call) -> int:
    """That on one matrix, since LAPACK takes a stack in turn. A complex product is four."""
    products = min(call[0].shape[-2:]) * sum(math.prod(x.shape[-2:]) for x in call.given)
    return products * (4 if call[0].dtype.kind == "c" else 1)


def lapack_workspace(*, copies: int, squares: int = 0) -> Callable[[Call, Layout], int]:
    """NumPy holds all the operands in doubles. For the matrix that LAPACK works on, it takes so
    many more `copies` of the largest operand, and `squares` of the shorter side."""

    def workspace(call: Call, _: Layout) -> int:
        x, rank = call[0], call[0].ndim - 2
        itemsize = max(accumulator(each.dtype).itemsize for each in (x, call.out))
        results = sum(each.size * itemsize for each in call.outputs)
        if np.finfo(x.dtype).dtype != FLOAT64:
            results += sum(each.nbytes for each in call.outputs)
            results += sum(2 * each.nbytes for each in call.given)
        largest = max(math.prod(each.shape[rank:][-2:]) for each in (*call.given, *call.outputs))
        side = min(x.shape[-2:])
        masks = 2 * x.size  # of the values that are not finite
        return max(results, masks) + itemsize * (
            copies * largest + (squares * side + _PANEL_WIDTH) * side
        )

    return workspace


def _stack_axes(call: Call) -> AxisRule:
    return AxisRule((all_but(call[0], -2, -1),))


matrix_op = functools.partial(
    BUILTINS.op,
    dtypes=("float32", "float64", *COMPLEXES),
    promote=_to_inexact,
    non_contiguous=True,
    blas_work=_work,
    checks_data=lambda _: True,
    axis_rule=_stack_axes,
)


def matrices(x: Spec) -> tuple[Shape, int, int]:
    """The shape of the stack, and the rows and columns of each matrix."""
    if x.ndim < 2:
        raise InvalidMatrix(f"A matrix has two axes, and this array has {x.ndim}.")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def square_matrices(x: Spec) -> tuple[Shape, int]:
    stack, rows, columns = matrices(x)
    if rows != columns:
        raise InvalidMatrix(f"The matrix must be square, not {rows} by {columns}.")
    return stack, rows


def real_dtype(x: Spec) -> DType:
    return np.finfo(x.dtype).dtype


@contextlib.contextmanager
def fails_as(cause: str) -> Iterator[None]:
    """LAPACK and cuSOLVER word the same failure differently."""
    try:
        yield
    except np.linalg.LinAlgError:
        raise InvalidMatrix(cause) from None


def converging(
    xp: Any, x: Any, what: str, *, is_lower: bool = False
) -> contextlib.AbstractContextManager[None]:
    """An iteration may never end on a number that is not finite."""
    is_bad = ~xp.isfinite(x)
    if (xp.tril(is_bad) if is_lower else is_bad).any():
        raise InvalidMatrix(f"{what} did not converge: the matrix holds a NaN or an infinity.")
    return fails_as(f"{what} did not converge.")


def deliver(results: Sequence[Any], out: Sequence[Any]) -> None:
    for result, target in zip(results, out, strict=True):
        target[...] = result


def definite(shape: Shape, dtype: DType) -> NDArray:
    """For samples: Hermitian matrices whose diagonals dominate, in any dtype."""
    real, imaginary = np.random.default_rng(0).integers(0, 3, (2, *shape))
    below = np.tril(real + 1j * imaginary if kind_of(dtype) == "c" else real, -1)
    below *= kind_of(dtype) != "b"
    diagonal = np.diag(np.arange(4 * shape[-1], 5 * shape[-1]))
    return np.asarray(below + below.mT.conj() + diagonal).astype(dtype)


def invertible(shape: Shape, dtype: DType) -> NDArray:
    """For samples: matrices that are well conditioned, and whose rows need exchanging."""
    return np.roll(definite(shape, dtype), 1, axis=-2)


SQUARE_SHAPES = ((6, 6), (2, 3, 4, 4), (1, 1), (2, 0, 0), (0, 3, 3))


def definite_samples(dtype: DType) -> Iterator[Sample]:
    return (sample(definite(shape, dtype)) for shape in SQUARE_SHAPES)


def invertible_samples(dtype: DType) -> Iterator[Sample]:
    return (sample(invertible(shape, dtype)) for shape in SQUARE_SHAPES)
