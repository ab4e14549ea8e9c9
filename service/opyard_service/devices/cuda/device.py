"""One GPU as a device."""

from opyard_service.compiler.plan import Plan
from opyard_service.devices.cuda.executable import CudaExecutable
from opyard_service.devices.cuda.gpu import Gpu


class CudaDevice(Gpu):
    def load(self, plan: Plan) -> CudaExecutable:
        with self.current():
            return CudaExecutable(plan, self)
