"""NumPy arrays that a traced function captured."""

import hashlib
import threading

import numpy as np

from opyard._array.array import Array
from opyard._client.calls import Caller
from opyard._dtypes import NDArray, bytes_of
from opyard._spec import Spec


class Snapshot:
    """A copy made at trace time. It stays in the client, to be sent again after a restart."""

    def __init__(self, caller: Caller, array: NDArray) -> None:
        self.spec = Spec.of(array)
        self._caller = caller
        self._array = array.copy()
        self._resident: Array | None = None
        self._lock = threading.Lock()

    @staticmethod
    def of(caller: Caller, array: NDArray) -> "Snapshot":
        """Equal arrays share a snapshot, across functions and traces, so each is uploaded once."""
        content = hashlib.sha256(bytes_of(np.ascontiguousarray(array)).data).digest()
        key = (Spec.of(array), caller.options.get("device"), content)
        snapshot: Snapshot | None = caller.snapshots.get(key)
        if snapshot is None:
            snapshot = caller.snapshots[key] = Snapshot(caller, array)
        return snapshot

    @property
    def id(self) -> str:
        with self._lock:
            if self._resident is None:
                self._resident = self._caller.put(self._array)
            return self._resident.id

    def lost(self, ids: frozenset[str]) -> None:
        """If the upload is among `ids`, the next use makes a new one."""
        with self._lock:
            if self._resident is not None and self._resident.id in ids:
                self._resident = None
