"""A model repository to mount, and Triton's client calling it over HTTP and gRPC.

python triton_smoke.py HTTP_ADDRESS GRPC_ADDRESS, with the token in OPYARD_TOKEN
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import tritonclient.grpc
import tritonclient.http

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
scores (float[batch, 2] x) => (float[batch, 3] y) <float[2, 3] w = {1, 0, -1, 0, 1, 1}> {
    logits = MatMul(x, w)
    y = Relu(logits)
}"""


def write_repository(folder: Path) -> None:
    (folder / "scores/3").mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(MODEL), folder / "scores/3/model.onnx")
    (folder / "scores/config.pbtxt").write_text("max_batch_size: 4\n")
    for path in (folder, *folder.rglob("*")):  # the server is another user
        path.chmod(0o755)


def main() -> None:
    for triton, address in zip((tritonclient.http, tritonclient.grpc), sys.argv[1:], strict=True):
        headers = {"authorization": f"Bearer {os.environ['OPYARD_TOKEN']}"}  # a client adds to it
        with triton.InferenceServerClient(address) as client:
            x = triton.InferInput("x", [2, 2], "FP32")
            x.set_data_from_numpy(np.float32([[1, 2], [3, 1]]))
            y = client.infer("scores", [x], "3", headers=headers).as_numpy("y")
            np.testing.assert_array_equal(y, [[1, 2, 1], [3, 1, 0]])
    print("Triton's clients got the model's results.")


if __name__ == "__main__":
    main()
