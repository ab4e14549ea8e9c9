"""One GPU as a device."""

from opyard_service.compiler.plan import Plan
from opyard_service.devices.cuda.executable import CudaExecutable
from opyard_service.devices.cuda.gpu import Gpu
from opyard_service.devices.queue.call_context import CallContext


class CudaDevice(Gpu):
    def load(self, plan: Plan, context: CallContext) -> CudaExecutable:
        with self.current():
            return CudaExecutable(plan, self, context)
