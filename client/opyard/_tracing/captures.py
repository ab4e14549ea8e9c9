"""NumPy arrays that a traced function captured."""

import hashlib

import numpy as np

from opyard._array.array import Array
from opyard._client.calls import Caller
from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.errors import NoKernel
from opyard._core.spec import Spec


class Capture:
    """A copy made at trace time. It stays in the client, to be sent again after a restart."""

    def __init__(self, caller: Caller, array: NDArray) -> None:
        self.spec = Spec.of(array)
        self._caller = caller
        self._array = array.copy()
        self._residents: dict[str | None, Array] = {}
        self._locks = caller.array_type._locks()

    @staticmethod
    def of(caller: Caller, array: NDArray) -> "Capture":
        """Equal arrays share a snapshot, across functions and traces, so each is uploaded once."""
        content = hashlib.sha256(bytes_of(np.ascontiguousarray(array)).data).digest()
        key = (Spec.of(array), content)
        snapshot: Capture | None = caller.snapshots.get(key)
        if snapshot is None:
            snapshot = caller.snapshots[key] = Capture(caller, array)
        return snapshot

    def id_on(self, device: str | None) -> str:
        """None is the server's default device."""
        with self._locks.own:
            if device not in self._residents:
                self._residents[device] = self._uploaded(device)
            return self._residents[device].id

    def _uploaded(self, device: str | None) -> Array:
        for resident in self._residents.values():
            if resident.device == device:
                return resident
        try:
            return self._caller.put(self._array, device)
        except NoKernel:
            # The call is refused with more to say, and `explain` works without the device.
            return self._caller.put(self._array, None)

    def lost(self, ids: frozenset[str]) -> None:
        """For each upload among `ids`, the next use makes a new one."""
        with self._locks.own:
            self._residents = {k: v for k, v in self._residents.items() if v.id not in ids}
