"""An add for Triton's Python back end, which runs this file in an interpreter of its own."""

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self._add(request) for request in requests]

    def _add(self, request):
        a, b = (triton.get_input_tensor_by_name(request, x).as_numpy() for x in ("x1", "x2"))
        return triton.InferenceResponse([triton.Tensor("out", a + b)])
