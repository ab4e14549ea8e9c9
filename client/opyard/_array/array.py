"""`Array`: NumPy's operators, methods and protocols over a `Symbol`."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array import memory
from opyard._array.functions import call_function
from opyard._array.functions.creation import TAKING_LIKE, made_like
from opyard._array.functions.shapes import flatten
from opyard._array.functions.table import checked_order
from opyard._array.indexing import get_item, set_item
from opyard._array.iteration import Flat, ReadAhead
from opyard._array.layout_inference import with_layout
from opyard._array.lenses import LENSES
from opyard._array.namespace.module import REVISIONS, TRACED
from opyard._array.operands import require_castable
from opyard._array.outputs import store
from opyard._array.symbol import (
    RECORDING,
    Stored,
    Symbol,
    Tracer,
    View,
    apply,
    copied_from,
    ghost_of,
    is_scalar,
    is_view,
    lineage,
    link,
    spec_of,
    value_of,
    xp,
)
from opyard._array.ufuncs import call_ufunc
from opyard._array.writes import write, writes_to, writing
from opyard._core.dlpack import CPU, exported
from opyard._core.dtypes import DType, NDArray, as_dtype
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.sbp import Sharding, checked_placement
from opyard._core.spec import Shape

_RETURN_IT = "Return it from the function first."
_NO_SHARED_MEMORY = "The data is on the server, and copy=False forbids a download."


def _operator(op: str, *, reflected: bool = False) -> Callable[..., Any]:
    ufunc = getattr(np, op)

    def method(self: "Array", *others: Any) -> Any:
        if others and (others[0] is None or isinstance(others[0], str)):
            if op not in ("equal", "not_equal"):
                return NotImplemented
            return with_layout(_Uniform(self, op == "not_equal"), np.isnan, (self,), {})
        if others and type(others[0]) is int:
            others = (_beside(self, op, others[0]),)
        operands = (*others, self) if reflected else (self, *others)
        return with_layout(apply(op, *operands), ufunc, operands, {})

    return method


def _beside(array: "Array", op: str, number: int) -> float:
    """NumPy takes an int of any size where it computes in floats."""
    is_small = -(2**63) <= number < 2**64
    return number if is_small or (op != "divide" and array.dtype.kind in "biu") else float(number)


def _in_place(op: str) -> Callable[..., Any]:
    def method(self: "Array", other: Any) -> Any:
        is_captured = self._backend is not (RECORDING.get() or self._backend)
        if not is_captured and is_scalar(self):
            return NotImplemented  # so `+=` makes a new one
        other = _beside(self, op, other) if type(other) is int else other
        with writing(self):
            return store(apply(op, self, other), self, op, fixed_axes=None if op == "matmul" else 0)

    return method


def _operators(op: str) -> tuple[Callable[..., Any], ...]:
    return _operator(op), _operator(op, reflected=True), _in_place(op)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Array", *args: Any, **kwargs: Any) -> Any:
        return call_function(function, (self, *args), kwargs)

    method.__name__ = function.__name__
    method.__doc__ = f"As `numpy.{function.__name__}`."
    return method


class Array(Symbol):
    """An array that lives on a server, or stands for one while a function is traced.

    NumPy's operators, methods, indexing, ufuncs and functions work on it.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        return spec_of(self).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        memory.set_shape(self, shape)

    @property
    def dtype(self) -> DType:
        return spec_of(self).dtype

    @property
    def ndim(self) -> int:
        return spec_of(self).ndim

    @property
    def size(self) -> int:
        return spec_of(self).size

    @property
    def nbytes(self) -> int:
        return spec_of(self).nbytes

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that NumPy would give it. The server may keep it in another order."""
        return memory.strides_of(self)

    @property
    def flags(self) -> memory.Flags:
        return memory.Flags(self)

    @property
    def base(self) -> Any:
        return lineage(self)[0] if is_view(self, exactly=True) else None

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        Flat(self)[:] = values

    @property
    def real(self) -> Any:
        return call_function(np.real, (self,), {})

    @real.setter
    def real(self, values: Any) -> None:
        self[...] = memory.complex_of(values, self.imag, self) if self.dtype.kind == "c" else values

    @property
    def imag(self) -> Any:
        return call_function(np.imag, (self,), {})

    @imag.setter
    def imag(self, values: Any) -> None:
        if self.dtype.kind != "c":
            raise InvalidType("A real array has no imaginary part to set.")
        self[...] = memory.complex_of(self.real, values, self)

    @property
    def id(self) -> str:
        """The name of this array in the server's `/v1/tensors`. Reading it waits for the queued
        calls, and each later call on this array waits too."""
        return self._stored("Reading its id").shared_id()

    @property
    def device(self) -> str:
        """Such as "cpu", "cuda:0" or "cluster". That of an array with no data yet is "traced"."""
        return self._value.device if isinstance(self._value, Stored) else TRACED

    @property
    def sbp(self) -> str | None:
        """On a cluster: "S(axis)" if it is split, "B" if broadcast, or "P" for partial sums."""
        return self._sharding and str(self._sharding.sbp)

    @property
    def placement(self) -> tuple[int, ...] | None:
        """On a cluster, the ids of the workers that hold its shards."""
        return self._sharding and self._sharding.placement

    @property
    def shard_shapes(self) -> list[Shape]:
        """The shape on each of those workers. An array that is not sharded is one shard."""
        if self._sharding is None:
            return [self.shape]
        return self._sharding.sbp.shapes(self.shape, len(self._sharding.placement))

    @property
    def _sharding(self) -> Sharding | None:
        return value_of(self).sharding if isinstance(self._value, Stored) else None

    def to_sbp(self, sbp: str, placement: Sequence[int] | None = None) -> Any:
        """A copy that lies so on the cluster, by default on the same workers."""
        workers = None if placement is None else checked_placement(placement)
        if RECORDING.get() is None:
            return self._stored("Sharding it").resharded(sbp, workers)
        return xp.to_sbp(self, sbp, workers)

    def numpy(self) -> NDArray:
        """Download a copy."""
        return self._download("Converting it to NumPy")

    def to_numpy(self) -> NDArray:
        """As `numpy`, by the name that Matplotlib and xarray look for."""
        return self._download("Converting it to NumPy")

    def to_device(self, device: str, *, stream: None = None) -> "Array":
        """This array on `device`: itself, if that is where it is."""
        if stream is not None:
            raise InvalidValue("The server orders its own work, so to_device takes no stream.")
        is_there = device in (self.device, self.device.partition(":")[0], TRACED)
        if is_there:
            return self
        moved: Array = with_layout(self._stored("Moving it").moved(device), np.copy, (self,), {})
        return moved

    def wait(self) -> "Array":
        """This array, once it is computed and the queued calls have run."""
        self._stored("Waiting for it").wait()
        return self

    def free(self) -> None:
        """Give the memory back now, rather than when this object is collected."""
        self._stored("Freeing it").free()
        self._view, self._read_only = None, "This array was freed."

    def _stored(self, action: str, advice: str = _RETURN_IT) -> Stored:
        if not isinstance(self._value, Stored):
            raise InvalidType(
                f"This array is being traced, so it has no data yet. {action} needs data. {advice}"
            )
        stored: Stored = value_of(self)
        return stored

    def _download(self, action: str, advice: str = _RETURN_IT) -> NDArray:
        stored = self._stored(action, advice)
        if (trace := RECORDING.get()) and isinstance(trace, Tracer):
            trace.note_download(lineage(self)[0])
        return stored.download()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise InvalidValue(_NO_SHARED_MEMORY)
        advice = (
            "A library that does so must be called outside the function, or replaced by NumPy's "
            "own functions."
        )
        return np.asarray(self._download("Converting it to NumPy", advice), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *REVISIONS):
            raise InvalidValue(f"api_version is one of {REVISIONS}, not {api_version!r}.")
        return self._backend.namespace

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        """Download a copy, for another library's `from_dlpack`."""
        if copy is False:
            raise BufferError(_NO_SHARED_MEMORY)
        return exported(
            self._download("Exporting it"),
            stream=stream,
            max_version=max_version,
            dl_device=dl_device,
            copy=copy,
        )

    def __dlpack_device__(self, /) -> tuple[int, int]:
        """This process's CPU, since that is where `__dlpack__` puts the data."""
        return CPU, 0

    def __bool__(self) -> bool:
        advice = (
            "A library cannot do that, nor a function of yours unless Python has its source. Use "
            "np.where, np.sort, np.argmin or opyard.cond."
        )
        return bool(self._download("Branching on it", advice))

    def __float__(self) -> float:
        return float(self._download("float()", _KEEP_AN_ARRAY).item())

    def __int__(self) -> int:
        return int(self._download("int()", _KEEP_AN_ARRAY).item())

    def __complex__(self) -> complex:
        return complex(self._download("complex()", _KEEP_AN_ARRAY).item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._download("round()", _KEEP_AN_ARRAY).item(), digits)

    def __index__(self) -> int:
        advice = (
            "A traced integer can be an index, a slice bound, a length or a bound of a range. For "
            "anything else, pass an int."
        )
        self._stored(action := "Using it as a Python value", advice)
        if self.ndim or self.dtype.kind not in "iu":
            raise InvalidType(f"Only a 0-d integer array is an index, not {spec_of(self)}.")
        return int(self._download(action))

    def item(self, *index: Any) -> Any:
        return self._download("item()", _KEEP_AN_ARRAY).item(*index)

    def tolist(self) -> Any:
        return self._download("tolist()", _KEEP_AN_ARRAY).tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        ordered = self if order == "C" else flatten(self, order)
        return ordered._download("tobytes()").tobytes()

    def tofile(self, *args: Any, **kwargs: Any) -> None:
        self._download("tofile()").tofile(*args, **kwargs)

    def dump(self, file: Any) -> None:
        self._download("dump()").dump(file)

    def dumps(self) -> bytes:
        return self._download("dumps()").dumps()

    def __str__(self) -> str:
        """Its values, if NumPy would print them all."""
        has_data = isinstance(self._value, Stored) and RECORDING.get() is None
        is_shown = has_data and self.size <= np.get_printoptions()["threshold"]
        return str(self._download("Printing it")) if is_shown else repr(self)

    def __repr__(self) -> str:
        if isinstance(self._value, Stored):
            return f"Array({spec_of(self)}, device={self.device!r}, id={value_of(self).id!r})"
        return f"Array({spec_of(self)}, traced)"

    def __format__(self, spec: str) -> str:
        return format(self._download("Formatting it", _KEEP_AN_ARRAY), spec) if spec else str(self)

    def __copy__(self, _: object = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __contains__(self, value: Any) -> bool:
        return bool(xp.any(self == value))

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidType("A 0-d array has no len().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """As in NumPy, a vector gives scalars. Those of a resident one are downloaded in blocks."""
        rows = range(len(self))
        if RECORDING.get() or not isinstance(self._value, Stored):
            return map(self.__getitem__, rows)
        if self.ndim == 1:
            return map(ReadAhead(self).__getitem__, rows)
        return map(self.__getitem__, rows) if self._value.sharding else _Row.all_of(self)

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])

    def __getitem__(self, key: Any) -> "Array":
        result: Array = get_item(self, key)
        return result

    __setitem__ = set_item

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, **kwargs)

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if function in TAKING_LIKE:
            return made_like(self, function, args, kwargs)
        return call_function(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and callable(getattr(np.ndarray, name, None)):
            raise _MissingMethod(f"The method {name} is not supported on an opyard.Array.")
        raise AttributeError(f"An opyard.Array has no attribute {name!r}.")

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")

    def __divmod__(self, other: Any) -> tuple["Array", "Array"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Array", "Array"]:
        return other // self, other % self

    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    var, std, max, min = _method(np.var), _method(np.std), _method(np.max), _method(np.min)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    any, all, clip, round = _method(np.any), _method(np.all), _method(np.clip), _method(np.round)
    dot = _method(np.dot)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, repeat, nonzero = _method(np.take), _method(np.repeat), _method(np.nonzero)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    argpartition, searchsorted = _method(np.argpartition), _method(np.searchsorted)
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    put = _method(np.put)

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
        *,
        device: str | None = None,
    ) -> Any:
        """As `numpy.ndarray.astype`."""
        if casting != "unsafe":
            require_castable(self.dtype, as_dtype(dtype), casting)
        cast = call_function(np.astype, (self, dtype), {"copy": copy, "device": device})
        if (order := checked_order(order)) == "K":
            return cast
        if cast is self:
            flags = ghost_of(self).flags
            is_ordered = flags.forc if order == "A" else flags[order]  # type: ignore[index]
            return self if is_ordered else self.copy(order)
        return with_layout(cast, np.copy, (self,), {"order": order})

    def copy(self, order: str = "C") -> Any:
        """As `numpy.ndarray.copy`."""
        copy = copied_from(self, xp.copy(self))
        if checked_order(order) == "C":
            return copy
        return with_layout(copy, np.copy, (self,), {"order": order})

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call_function(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        memory.resize(self, shape)

    def view(self, dtype: Any = None) -> Any:
        return memory.viewed_as(self, dtype)

    def byteswap(self, inplace: bool = False) -> Any:
        swapped = memory.byteswapped(self)
        if not inplace:
            return with_layout(swapped, np.copy, (self,), {"order": "A"})
        self[...] = swapped
        return self

    def setflags(self, write: bool | None = None) -> None:
        if write is not None:
            self.flags.writeable = write

    def choose(self, *choices: Any, **options: Any) -> Any:
        return call_function(
            np.choose, (self, choices[0] if len(choices) == 1 else choices), options
        )

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return call_function(np.compress, (condition, self, *args), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return xp.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return flatten(self, order)

    def conj(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        with writing(self):
            write(self, call_function(np.sort, (self, operator.index(axis), *args), kwargs))

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        with writing(self):
            given = (self, kth, operator.index(axis), *args)
            write(self, call_function(np.partition, given, kwargs))


class _Row(Array):
    """A view that iteration gives. The server takes it when an op first reads it, and a download
    comes with those of the next rows."""

    __slots__ = ("_at", "_rows")
    _at: int
    _rows: ReadAhead

    @classmethod
    def all_of(cls, array: Array) -> Iterator[Array]:
        rows, described = ReadAhead(array), array._value.released(array.shape[1:])
        for at in range(len(array)):
            row = cls(array._backend, described)
            row._rows, row._at = rows, at
            link(row, View(array, xp.slice, LENSES["slice"], ((at,),), {}, None))
            yield row

    def _download(self, action: str, advice: str = _RETURN_IT) -> NDArray:
        base = self._rows.array if hasattr(self, "_rows") else None
        if RECORDING.get() or self._view is None or self._view.base is not base:
            return super()._download(action, advice)
        return np.array(self._rows[self._at])


class _Uniform(Array):
    """What `x == None` gives. It also has a truth value, so that `x in (None, "auto")` works."""

    __slots__ = ("_truth",)

    def __init__(self, like: Array, truth: bool) -> None:
        filled = xp.full_like(like, truth, dtype=bool)
        super().__init__(filled._backend, filled._value)
        self._truth = truth

    def __bool__(self) -> bool:
        return super().__bool__() if writes_to(self) else self._truth


class _MissingMethod(InvalidType, AttributeError):
    """A `TypeError` like that for any function we lack, which `hasattr` also understands."""


_KEEP_AN_ARRAY = "Use NumPy's functions on it, or return it from the function."
