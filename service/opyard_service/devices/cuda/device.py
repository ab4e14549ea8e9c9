"""One GPU as a device."""

from opyard_service.compiler.plan import Plan
from opyard_service.devices.cuda.executable import CudaPlan
from opyard_service.devices.cuda.gpu import Gpu
from opyard_service.devices.queue.call_context import CallContext


class CudaDevice(Gpu):
    def load(self, plan: Plan, context: CallContext) -> CudaPlan:
        with self.current():
            return CudaPlan(plan, self, context)
