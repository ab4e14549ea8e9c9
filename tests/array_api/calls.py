"""Random calls that the standard defines, for each of its functions and operators.

Their arrays and dtypes are NumPy's, and each library converts them to its own.
"""

import inspect
import math

import numpy as np

from support.ops_values import DTYPES, HALVES, edges, extreme, ordinary, spiked

STANDARD = [dtype for dtype in DTYPES if dtype not in HALVES]
ANY, NUMERIC, REAL, FLOATING, INTEGER = "biufc", "iufc", "iuf", "fc", "iu"

UNARY = {
    FLOATING: "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 reciprocal "
    "sin sinh sqrt tan tanh",
    NUMERIC: "abs conj isfinite isinf isnan negative positive real round sign square "
    "__abs__ __neg__ __pos__",
    REAL: "ceil floor trunc",
    "biu": "bitwise_invert __invert__",
    "b": "logical_not",
    "f": "signbit",
    "c": "imag",
}
BINARY = {
    ANY: "equal not_equal __eq__ __ne__",
    NUMERIC: "add subtract multiply pow __add__ __sub__ __mul__ __pow__",
    FLOATING: "divide __truediv__",
    REAL: "floor_divide remainder maximum minimum greater greater_equal less less_equal "
    "__floordiv__ __mod__ __gt__ __ge__ __lt__ __le__",
    "biu": "bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__",
    INTEGER: "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
    "b": "logical_and logical_or logical_xor",
    "f": "atan2 copysign hypot logaddexp nextafter",
}
COMPARISONS = ["__eq__", "__ne__", "__gt__", "__ge__", "__lt__", "__le__"]


def kinds_by_name(table):
    return {name: kinds for kinds, names in table.items() for name in names.split()}


def dtypes_of(kinds):
    return [dtype for dtype in STANDARD if dtype.kind in kinds]


def special_values(dtype):
    if dtype.kind != "c":
        return edges(dtype)
    parts = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5], np.finfo(dtype).dtype)
    return np.stack(np.meshgrid(parts, parts), axis=-1).view(dtype).ravel()


def defined_for(name, x2):
    """The standard leaves negative shifts, and negative powers of integers, undefined."""
    if not ("shift" in name or "pow" in name) or np.asarray(x2).dtype.kind != "i":
        return x2
    return max(x2, 0) if type(x2) is int else np.where(x2 < 0, 0, x2)


class Draw:
    def __init__(self, rng):
        self.rng = rng

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def bool(self):
        return self.choice(False, True)

    def some(self, **options):
        """Each is left to its default now and then."""
        return {name: value for name, value in options.items() if self.int(0, 3)}

    def dtype(self, kinds=ANY):
        return self.choice(*dtypes_of(self.choice(*kinds)))

    def relative(self, dtype, kinds=ANY):
        """A dtype that the standard promotes with `dtype`."""
        family = next(each for each in ("b", INTEGER, FLOATING) if dtype.kind in each)
        related = (each for each in dtypes_of(family) if each.kind in kinds)
        return self.choice(*(x for x in related if np.result_type(x, dtype).kind in family))

    def shape(self, least=0, most=3, *, empty=True):
        lengths = (0, 1, 1, 2, 2, 3, 3, 4, 5)[not empty :]
        return tuple(self.choice(*lengths) for _ in range(self.int(least, most)))

    def smaller(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.choice(n, n, 1) for n in shape[self.choice(0, self.int(0, len(shape))) :])

    def array(self, dtype=ANY, shape=None, fills=(ordinary, extreme)):
        dtype = self.dtype(dtype) if isinstance(dtype, str) else dtype
        return self.choice(*fills)(self.rng, self.shape() if shape is None else shape, dtype)

    def summable(self, dtype, shape=None):
        """Its sums do not depend on their order, beyond rounding."""
        return self.array(dtype, shape, (ordinary, spiked))

    def with_ties(self, dtype, shape=None):
        x = self.array(dtype, shape)
        return np.asarray(self.rng.choice(x.ravel()[: 1 + x.size // 2], x.shape)) if x.size else x

    def number(self, dtype):
        return self.array(dtype, ()).item()

    def axis(self, ndim):
        return self.int(-ndim, ndim - 1)

    def axes(self, ndim, count=None):
        chosen = self.rng.permutation(ndim)[: self.int(0, ndim) if count is None else count]
        return tuple(int(axis) - self.choice(0, ndim) for axis in chosen)

    def over(self, ndim):
        return self.choice(None, self.axes(ndim), self.axis(ndim) if ndim else None)

    def indices(self, length, shape):
        return np.asarray(self.rng.integers(-length, length, shape), self.choice("int64", "int32"))

    def operands(self, kinds):
        dtype, shape = self.dtype(kinds), self.shape()
        other = self.array(self.relative(dtype, kinds), self.smaller(shape))
        return self.array(dtype, shape), self.choice(other, other, self.number(dtype))

    def key(self, shape):
        def item(n):
            start, stop = (self.choice(None, self.int(-n, max(n - 1, 0))) for _ in range(2))
            part = slice(start, stop, self.choice(None, 1, 2, -1, -2))
            return self.choice(part, self.int(-n, n - 1)) if n else slice(None)

        items = [item(n) for n in shape]
        start = self.int(0, len(items))
        if self.bool():
            items[start : self.int(start, len(items))] = [...]
        return tuple(items)


def call(*args, **kwargs):
    return args, kwargs


def unary(kinds):
    return lambda d: call(d.array(kinds))


def binary(name, kinds):
    def draw(d):
        x1, x2 = d.operands(kinds)[:: 1 if name.startswith("__") else d.choice(1, -1)]
        return call(x1, defined_for(name, x2))

    return draw


def reflected(name, kinds):
    def draw(d):
        x = defined_for(name, d.array(kinds))
        return call(x, d.number(x.dtype))

    return draw


def in_place(name, kinds):
    def draw(d):
        (x1, x2), _ = binary(name, kinds)(d)
        return call(x1.astype(np.result_type(x1, x2)), x2)

    return draw


def reduction(kinds, *, empty=True, **options):
    def draw(d):
        x = d.summable(kinds, d.shape(empty=empty))
        extras = {name: option(d, x) for name, option in options.items()}
        return call(x, **d.some(axis=d.over(x.ndim), keepdims=d.bool(), **extras))

    return draw


def total_dtype(d, x):
    return d.choice(None, np.result_type(x, d.relative(x.dtype)))


def scan(d):
    """The reference multiplies by its initial 1, which gives a complex infinity a NaN part."""
    x = d.choice(d.summable(REAL, d.shape(1)), d.array(NUMERIC, d.shape(1), [ordinary]))
    axis = d.choice(None, -1) if x.ndim == 1 else d.axis(x.ndim)
    dtype = np.result_type(x, d.relative(x.dtype, REAL + x.dtype.kind))
    return call(x, axis=axis, **d.some(dtype=dtype, include_initial=d.bool()))


def position(d):
    x = d.with_ties(REAL, d.shape(1, empty=False))
    return call(x, **d.some(axis=d.choice(None, d.axis(x.ndim)), keepdims=d.bool()))


def ordering(d):
    x = d.with_ties(REAL, d.shape(1))
    return call(x, **d.some(axis=d.axis(x.ndim), descending=d.bool(), stable=True))


def filled(d):
    return call(d.choice(d.shape(), d.int(0, 4)), **d.some(dtype=d.dtype()))


def filled_like(d):
    return call(d.array(), **d.some(dtype=d.dtype()))


def triangle(d):
    return call(d.array(shape=d.shape(2)), **d.some(k=d.int(-6, 6)))


CALLS = {
    **{name: unary(kinds) for name, kinds in kinds_by_name(UNARY).items()},
    **{name: binary(name, kinds) for name, kinds in kinds_by_name(BINARY).items()},
    **{
        f"__{letter}{name[2:]}": form(name, kinds)
        for name, kinds in kinds_by_name(BINARY).items()
        for letter, form in (("r", reflected), ("i", in_place))
        if name.startswith("__") and name not in COMPARISONS
    },
    **dict.fromkeys(["sum", "prod"], reduction(NUMERIC, dtype=total_dtype)),
    **dict.fromkeys(["max", "min"], reduction(REAL, empty=False)),
    **dict.fromkeys(["all", "any", "count_nonzero"], reduction(ANY)),
    **dict.fromkeys(["var", "std"], reduction("f", correction=lambda d, _: d.choice(0, 0.5, 1))),
    "mean": reduction(FLOATING),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], scan),
    **dict.fromkeys(["argmax", "argmin"], position),
    **dict.fromkeys(["sort", "argsort"], ordering),
    **dict.fromkeys(["zeros", "ones", "empty"], filled),
    **dict.fromkeys(["zeros_like", "ones_like", "empty_like"], filled_like),
    **dict.fromkeys(["tril", "triu"], triangle),
    **{
        f"unique_{part}": lambda d: call(d.with_ties(ANY))
        for part in ("all", "counts", "inverse", "values")
    },
    "nonzero": lambda d: call(d.with_ties(ANY, d.shape(1))),
    "from_dlpack": lambda d: call(d.array(), **d.some(copy=d.choice(None, True))),
    "matrix_transpose": lambda d: call(d.array(shape=d.shape(2))),
    "__bool__": lambda d: call(d.array(ANY, ())),
    "__complex__": lambda d: call(d.array(ANY, ())),
    "__float__": lambda d: call(d.array("biuf", ())),
    "__int__": lambda d: call(d.array("biuf", (), [ordinary])),
    "__index__": lambda d: call(d.array(INTEGER, ())),
}


def draws(*names):
    def register(draw):
        CALLS.update(dict.fromkeys(names, draw))

    return register


@draws("asarray")
def _(d):
    x = d.array()
    dtype = np.result_type(x, d.relative(x.dtype))
    options = d.some(copy=d.choice(None, True))
    return call(d.choice(x, x.tolist()), dtype=dtype, **options) if x.size else call(x, **options)


@draws("astype")
def _(d):
    x = d.array(fills=[ordinary])
    x = np.asarray(np.abs(x)) if x.dtype.kind == "f" else x
    return call(x, d.dtype("c" if x.dtype.kind == "c" else ANY), **d.some(copy=d.bool()))


@draws("full")
def _(d):
    dtype = d.dtype()
    return call(d.shape(), d.array(dtype, (), [ordinary]).item(), **d.some(dtype=dtype))


@draws("full_like")
def _(d):
    x = d.array()
    dtype = d.choice(None, d.dtype())
    return call(x, d.number(x.dtype if dtype is None else dtype), dtype=dtype)


@draws("arange")
def _(d):
    if d.bool():
        bounds = (d.int(-9, 9), d.int(-9, 30), d.choice(1, 3, -2))
        return call(*bounds[: d.int(1, 3)], **d.some(dtype=d.dtype("if")))
    bounds = (*d.rng.uniform(-5, 5, 2).tolist(), d.choice(0.1, 1, -0.7))
    return call(*bounds[: d.int(1, 3)], **d.some(dtype=d.dtype("f")))


@draws("linspace")
def _(d):
    dtype = d.dtype(FLOATING)
    ends = [d.choice(d.array(dtype, (), [ordinary]).item(), d.int(-9, 9)) for _ in range(2)]
    return call(*ends, d.int(0, 9), **d.some(dtype=dtype, endpoint=d.bool()))


@draws("eye")
def _(d):
    return call(*d.shape(1, 2), **d.some(k=d.int(-6, 6), dtype=d.dtype()))


@draws("meshgrid")
def _(d):
    dtype = d.dtype(NUMERIC)
    vectors = [d.array(dtype, (length,)) for length in d.shape(1)]
    return call(*vectors, **d.some(indexing=d.choice("xy", "ij")))


@draws("clip")
def _(d):
    x = d.array(REAL)
    low, high = np.sort(d.array(x.dtype, (2, *d.smaller(x.shape))), axis=0)[:, ..., None]
    bounds = (bound[..., 0] if bound.size != 1 else bound.item() for bound in (low, high))
    return call(x, **d.some(**dict(zip(("min", "max"), bounds, strict=True))))


@draws("where")
def _(d):
    x1, x2 = d.operands(ANY)
    return call(d.array("b", d.smaller(x1.shape)), *(x1, x2)[:: d.choice(1, -1)])


@draws("isin")
def _(d):
    x1 = d.with_ties(INTEGER)
    other = d.array(d.relative(x1.dtype), (3,))
    x2 = d.choice(np.concat([x1.ravel()[::3], other]), other[:0], d.number(x1.dtype))
    return call(*(x1, x2)[:: d.choice(1, -1)], **d.some(invert=d.bool()))


@draws("searchsorted")
def _(d):
    x1 = d.with_ties(REAL, d.shape(1, 1))
    x2 = d.choice(x1[::-1].copy(), d.array(x1.dtype), d.number(x1.dtype))
    side = d.some(side=d.choice("left", "right"))
    return d.choice(call(np.sort(x1), x2, **side), call(x1, x2, sorter=np.argsort(x1), **side))


@draws("take")
def _(d):
    x = d.array(shape=d.shape(1, empty=False))
    axis = d.axis(x.ndim)
    indices = d.indices(x.shape[axis], d.shape(1, 1))
    return call(x, indices, axis=d.choice(axis, None) if x.ndim == 1 else axis)


@draws("take_along_axis")
def _(d):
    x = d.array(shape=d.shape(1, empty=False))
    axis, shape = d.axis(x.ndim), list(x.shape)
    shape[axis] = d.int(0, 4)
    return call(x, d.indices(x.shape[axis], shape), axis=axis)


@draws("diff")
def _(d):
    x = d.summable(NUMERIC, d.shape(1))
    axis, shape = d.axis(x.ndim), list(x.shape)
    shape[axis] = d.int(0, 2)
    ends = {name: d.summable(x.dtype, tuple(shape)) for name in ("prepend", "append")}
    return call(x, axis=axis, **d.some(n=d.int(0, 3), **ends))


@draws("broadcast_to")
def _(d):
    shape = d.shape()
    return call(d.array(shape=d.smaller(shape)), shape)


@draws("broadcast_arrays")
def _(d):
    shape = d.shape()
    return call(*(d.array(shape=d.smaller(shape)) for _ in range(d.int(1, 3))))


@draws("broadcast_shapes")
def _(d):
    shape = d.shape()
    return call(*(d.smaller(shape) for _ in range(d.int(0, 3))))


@draws("concat")
def _(d):
    x = d.array(shape=d.shape(1))
    axis, shape = d.axis(x.ndim), list(x.shape)
    shape[axis] = d.int(0, 3)
    return call([x, d.array(d.relative(x.dtype), tuple(shape)), x], axis=d.choice(axis, None))


@draws("stack")
def _(d):
    x = d.array()
    return call((x, d.array(d.relative(x.dtype), x.shape)), **d.some(axis=d.axis(x.ndim + 1)))


@draws("unstack")
def _(d):
    x = d.array(shape=d.shape(1))
    return call(x, **d.some(axis=d.axis(x.ndim)))


@draws("expand_dims")
def _(d):
    x = d.array()
    return call(x, axis=d.choice(d.axis(x.ndim + 1), d.axes(x.ndim + 2, 2)))


@draws("squeeze")
def _(d):
    x = d.array()
    axis = d.choice(d.axis(x.ndim + 1), d.axes(x.ndim + 2, 2))
    return call(np.expand_dims(x, axis), axis)


@draws("flip")
def _(d):
    x = d.array()
    return call(x, **d.some(axis=d.over(x.ndim)))


@draws("moveaxis")
def _(d):
    x = d.array(shape=d.shape(1, 4))
    count = d.int(0, x.ndim)
    return call(x, *(d.axes(x.ndim, count) if count else d.axis(x.ndim) for _ in range(2)))


@draws("permute_dims")
def _(d):
    x = d.array()
    return call(x, d.axes(x.ndim, x.ndim))


@draws("reshape")
def _(d):
    x = d.array()
    shape = d.choice(x.shape[::-1], (math.prod(x.shape[:2]), 1, *x.shape[2:]), (-1,))
    return call(x, shape, **d.some(copy=d.choice(None, True, not x.size)))


@draws("roll")
def _(d):
    x = d.array()
    axis = d.over(x.ndim) or None
    shifts = tuple(d.int(-7, 7) for _ in axis) if isinstance(axis, tuple) else 1
    return call(x, d.choice(d.int(-7, 7), shifts), axis=axis)


@draws("tile")
def _(d):
    return call(d.array(), d.shape(0, 4))


@draws("repeat")
def _(d):
    x = d.array(shape=d.shape(1))
    axis = d.choice(None, d.axis(x.ndim))
    length = d.choice(1, *[x.size if axis is None else x.shape[axis]] * 2)
    counts = d.rng.integers(0, 4, length).astype(d.dtype(INTEGER))
    return call(x, d.choice(d.int(0, 3), counts, counts), axis=axis)


def factors(d, first, second):
    dtype = d.dtype(NUMERIC)
    return d.array(dtype, first, [ordinary]), d.array(d.relative(dtype), second, [ordinary])


@draws("matmul", "__matmul__", "__rmatmul__")
def _(d):
    batch, (n,) = d.shape(0, 2), d.shape(1, 1)
    square = (*d.smaller(batch), n, n)
    return call(*factors(d, d.choice(square, (n,)), d.choice((*batch, n, n), (n,))))


@draws("__imatmul__")
def _(d):
    shape = d.shape(2)
    x1, x2 = factors(d, shape, shape[-1:] * 2)
    return call(x1.astype(np.result_type(x1, x2)), x2)


@draws("vecdot")
def _(d):
    shape = d.shape(1)
    axis = d.int(-len(shape), -1)
    return call(*factors(d, shape, (*d.smaller(shape[:axis]), *shape[axis:])), axis=axis)


@draws("tensordot")
def _(d):
    summed, rows, columns = (d.shape(0, 2) for _ in range(3))
    x1, x2 = factors(d, rows + summed, summed + columns)
    pairs = (tuple(range(-len(summed), 0))[::-1], tuple(range(len(summed)))[::-1])
    return call(x1, x2, axes=d.choice(len(summed), pairs))


@draws("result_type")
def _(d):
    x = d.array()
    return call(x, *(d.relative(x.dtype), d.number(x.dtype))[: d.int(0, 2)])


@draws("can_cast")
def _(d):
    x = d.array()
    return call(d.choice(x, x.dtype), d.choice(d.dtype(), d.relative(x.dtype)))


@draws("isdtype")
def _(d):
    names = ["bool", "signed integer", "unsigned integer", "integral", "numeric"]
    kinds = [d.choice(*names, "real floating", "complex floating", d.dtype()) for _ in range(2)]
    return call(d.dtype(), d.choice(kinds[0], tuple(kinds)))


CALLS["finfo"] = lambda d: call(d.choice(d.dtype(FLOATING), d.array(FLOATING)))
CALLS["iinfo"] = lambda d: call(d.choice(d.dtype(INTEGER), d.array(INTEGER)))


def mask_of(d, x):
    return d.array("b", tuple(d.choice(0, n, n, n, n) for n in x.shape[: d.int(0, x.ndim)]))


@draws("__getitem__")
def _(d):
    x = d.array()
    keys = [d.key(x.shape), (None, *d.key(x.shape), None), mask_of(d, x)]
    if x.ndim and x.size:
        shape = d.shape(1, 2)
        keys.append(tuple(d.indices(length, d.smaller(shape) or (1,)) for length in x.shape))
    return call(x, d.choice(*keys))


@draws("__setitem__")
def _(d):
    x = d.array()
    key = d.choice(d.key(x.shape), mask_of(d, x))
    return call(x, key, d.choice(d.number(x.dtype), d.array(x.dtype, d.smaller(x[key].shape))))


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
