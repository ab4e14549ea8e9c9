"""The device that the shared server runs on, and the names of its kernels.

TEST_DEVICE is cpu, cuda, or simulated for the GPU in tests/simulator.
"""

import os

from simulator.environment import simulated

CHOICE = os.environ.get("TEST_DEVICE", "cpu")
KIND = {"cpu": "cpu", "cuda": "cuda", "simulated": "cuda"}[CHOICE]
REFERENCE, LOOPS, PRODUCT = {
    "cpu": ("numpy", "loops", "packed"),
    "cuda": ("cupy", "cuda_loops", "cublas"),
}[KIND]


def gpu_environment(data_dir, **simulation):
    """For a server on a GPU: the real one if the tests are for that, and else a simulated one."""
    return {"OPYARD_DEVICE": "cuda"} | (
        {} if CHOICE == "cuda" else simulated(data_dir, **simulation)
    )
