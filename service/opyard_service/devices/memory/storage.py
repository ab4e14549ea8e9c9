"""Tensors at run time, and the storage that keeps resident ones alive."""

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from opyard._core.dtypes import DType, NDArray, bytes_of
from opyard._core.errors import LimitExceeded
from opyard._core.spec import Shape, Spec
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import Completion
from opyard_service.ir.strides import Strides, in_elements
from opyard_service.registry.launch import VECTOR_BYTES

SMALL_BYTES = 2**16
"""An array of fewer in the CPU's memory comes from malloc, which already reuses memory."""

# In NumPy's C API, an array's first field is its data's address. `array.ctypes` is far slower.
_DATA_FIELD = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


class Quota:
    """The bytes that may stay resident on a device, constant buffers included."""

    def __init__(self, limit: int, device: str, settle: Callable[[], None]) -> None:
        """`settle` waits for the runs that have been replied to, and still hold their inputs."""
        self.limit, self.device, self._settle = limit, device, settle
        self.used = 0
        self.small = 0
        """Of those, the bytes of small arrays."""
        self.caches: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.evict: Callable[[], None] = lambda: None
        """Lets go of idle stored arrays. It takes other locks, so it is called without this one."""
        # A finaliser may run at any allocation, so this thread may already hold the lock.
        self.lock = threading.RLock()

    def try_charge(self, nbytes: int, small: int = 0) -> bool:
        with self.lock:
            fits = self.used + nbytes <= self.limit
            self.used += nbytes * fits
            self.small += small * fits
            return fits

    def reclaim(self, nbytes: float = math.inf) -> None:
        """Constant buffers, and then stored arrays, can be had again, so they give way."""
        self._settle()
        with self.lock:
            for storage in list(self.caches):
                storage.drop_constants()
        if self.used + nbytes > self.limit:
            self.evict()

    def make_room(self, nbytes: int) -> None:
        if nbytes <= self.limit < self.used + nbytes:
            self.reclaim(nbytes)
        if self.used + nbytes > self.limit:
            raise LimitExceeded(
                f"Keeping {nbytes:,} more bytes would pass the quota for resident arrays: "
                f"{self.used:,} of {self.limit:,} are in use on {self.device}. "
                "Free some, or raise the server's --resident-quota.",
                status=429 if nbytes <= self.limit else None,
            )

    def release(self, nbytes: int, small: int = 0) -> None:
        with self.lock:
            self.used -= nbytes
            self.small -= small


class Token:
    """Something to refer to weakly."""

    __slots__ = ("__weakref__",)


class Storage:
    """Resident memory. It lives, and counts against its quota, while any tensor views it.

    Whoever reads it holds one of those tensors, so a call that holds them all may write in it.
    """

    _charged = _small = 0
    is_stored = False
    """It is a stored array's, which later calls find by its digest."""

    def __init__(self, array: NDArray, quota: Quota) -> None:
        self._quota, self.device = quota, quota.device
        nbytes = array.nbytes
        small = nbytes if nbytes < SMALL_BYTES else 0
        while not quota.try_charge(nbytes, small):
            quota.make_room(nbytes)
        self._charged, self.nbytes, self._small = nbytes, nbytes, small
        self.whole = array
        self.version = Token()
        """It goes with the next write, and so may key whatever is made from the elements."""
        self.constants: dict[Hashable, Tensor] = {}
        """Buffers that are made from it, such as packed weights, by layout. Plans share them."""
        self._viewed = Token()

    @property
    def is_writable(self) -> bool:
        is_read_only = isinstance(self.whole, np.ndarray) and not self.whole.flags.writeable
        return not (self.is_stored or is_read_only)

    @property
    def tensor_count(self) -> int:
        return weakref.getweakrefcount(self._viewed)

    def share(self) -> object:
        """For a tensor to hold. Weak references with a callback are all distinct, and counting
        them runs no Python code when a tensor goes."""
        return weakref.ref(self._viewed, id)

    def note_write(self) -> None:
        self.version = Token()
        with self._quota.lock:
            self.drop_constants()

    def keep_constant(self, layout: Hashable, tensor: "Tensor") -> "Tensor":
        """Gives the one to use, which another call may have built meanwhile. With the quota full,
        it is not kept."""
        with self._quota.lock:
            if layout not in self.constants and self._quota.try_charge(tensor.array.nbytes):
                self.constants[layout] = tensor
                self._charged += tensor.array.nbytes
                self._quota.caches.add(self)
            return self.constants.get(layout, tensor)

    def drop_constants(self) -> None:
        self._quota.release(self._charged - self.nbytes)
        self._charged, self.constants = self.nbytes, {}

    def __del__(self) -> None:
        self._quota.release(self._charged, self._small)


@functools.lru_cache(maxsize=4096)
def _key(shape: Shape, dtype: DType, strides: Strides, device: str, aligned: int) -> frozenset[Any]:
    """Alike resident tensors share one, which remembers its hash."""
    return frozenset(
        [(shape, dtype, (in_elements(shape, strides, dtype.itemsize), device, aligned))]
    )


class Tensor:
    """An array in the server. Only a resident one has a storage, and only that may be strided."""

    __slots__ = (
        "__weakref__",
        "_address",
        "_share",
        "array",
        "completion",
        "key",
        "name",
        "offset",
        "storage",
    )

    def __init__(self, array: NDArray, storage: Storage | None = None, offset: int = 0) -> None:
        self.array = array
        self.storage = storage
        self.offset = offset
        """Bytes from the start of the storage."""
        self.key: Any = (array.shape, array.dtype)
        """All that a plan depends on, in a form that is quick to hash."""
        if storage:
            self._share = storage.share()
            aligned = math.gcd(offset, VECTOR_BYTES)
            self.key = _key(*self.key, array.strides, storage.device, aligned)
        self.completion: Completion | None = None
        """Of the run that computes it, if that had not ended when it was made."""
        self._address = 0
        self.name = ""
        """Its id, once it has one."""

    @property
    def address(self) -> int:
        self._address = address_of(self.array)
        return self._address

    @property
    def is_pending(self) -> bool:
        """It is not known to have been computed."""
        run = self.completion
        return run is not None and not (run.reached.is_set() and run.failure is None)

    @property
    def is_plain(self) -> bool:
        """Its device can download it with no work."""
        return bool(self.array.flags.c_contiguous)

    def wait(self, context: CallContext) -> None:
        """Until its data may be read. Raises if the run that should have computed it failed."""
        if self.completion is not None:
            self.completion.wait(context)

    def twin(self, completion: Completion | None = None) -> "Tensor":
        """Another for the same elements."""
        twin = type(self)(self.array, self.storage, self.offset)
        twin.name, twin.completion = self.name, completion
        return twin

    def lent(self, array: NDArray) -> NDArray:
        """A contiguous part of it, as an array that holds this tensor, as all its views do too."""
        # A view's base is the first array that does not view another array, and so is this one.
        memory = np.frombuffer(bytes_of(array).data, np.uint8)
        weakref.finalize(memory, id, self).atexit = False
        return memory.view(array.dtype).reshape(array.shape)

    def view(self, offset: int, spec: Spec, strides: Strides) -> NDArray:
        memory = bytes_of(self.storage.whole if self.storage else self.array)
        if not spec.size:
            return np.empty(spec.shape, spec.dtype)
        steps = [stride * spec.dtype.itemsize for stride in strides]
        return np.ndarray(spec.shape, spec.dtype, memory.data, self.offset + offset, steps)


def address_of(array: NDArray) -> int:
    return _word_at(id(array) + _DATA_FIELD).value


def addresses_of(tensors: Iterable[Tensor]) -> list[int]:
    """A weight's is read only once."""
    return [each._address or each.address for each in tensors]
