"""The resident arrays that one call updates in their own memory, all or none."""

from collections.abc import Callable

from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import Completion
from opyard_service.runtime.loaded import Loaded
from opyard_service.runtime.residents import Residents
from opyard_service.runtime.work import Inputs


class InPlace(Completion):
    """Until it ends, the id of each array that it has taken gives a tensor whose readers wait."""

    def __init__(
        self,
        residents: Residents,
        inputs: Inputs,
        context: CallContext,
        copy: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(self._give_back, lambda: None, is_brief=False)
        self._residents, self._context, self._copy = residents, context, copy
        self._inputs: Inputs | None = inputs
        self._taken: set[int] = set()
        self._copied: set[int] = set()
        """These two have positions among the inputs."""
        context.undo_log = []

    def prepare(self, loaded: Loaded) -> None:
        """Before each attempt at the call, whose plan then has sole use of the inputs that it
        updates. One that anything else may read is replaced by a copy."""
        self._context.undo_writes()
        assert self._inputs is not None
        tensors = self._inputs.tensors
        for at in loaded.placed.plan.updated_in_place - self._taken - self._copied:
            if not self._take(self._inputs, at, loaded):
                tensors[at] = self._copy(tensors[at])
                self._copied.add(at)

    def commit(self) -> None:
        """Once the ids have their new tensors."""
        self._context.undo_log = []
        self._taken.clear()

    def _take(self, inputs: Inputs, at: int, loaded: Loaded) -> bool:
        id, tensors, storage = inputs.ids[at], inputs.tensors, inputs.tensors[at].storage
        assert storage is not None
        if not storage.is_writable:
            return False
        # The other readers may all be earlier calls of this caller, which have replied early.
        loaded.device.queue.settle(self._context, reading=storage)
        tensors[at] = tensors[at].twin()
        # Readers take no lock, so they are counted only once later ones will find that they must
        # wait.
        self._residents.replace(id, tensors[at].twin(self))
        if storage.tensor_count > 2:
            self._residents.replace(id, tensors[at])
            return False
        self._taken.add(at)
        return True

    def _give_back(self) -> None:
        inputs, self._inputs = self._inputs, None
        assert inputs is not None
        try:
            self._context.undo_writes()
        except Exception:
            self._residents.free([inputs.ids[at] for at in self._taken], None)
            raise
        for at in self._taken:
            self._residents.replace(inputs.ids[at], inputs.tensors[at])
