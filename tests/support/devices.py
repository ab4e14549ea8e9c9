"""The device that the shared server runs on, and the names of its kernels.

TEST_DEVICE is cpu, cuda, or simulated for the GPU in tests/simulator.
"""

import importlib.metadata
import os

import pytest

from simulator.environment import simulated

CHOICE = os.environ.get("TEST_DEVICE", "cpu")
KIND = {"cpu": "cpu", "cuda": "cuda", "simulated": "cuda"}[CHOICE]
REFERENCE, LOOPS, PRODUCT = {
    "cpu": ("numpy", "loops", "packed"),
    "cuda": ("cupy", "cuda_loops", "cublas"),
}[KIND]
OF_AN_ENCODER = {LOOPS, PRODUCT, "tiled"} if KIND == "cpu" else {LOOPS, PRODUCT}


def gpu_environment(data_dir, **simulation):
    """For a server on a GPU: the real one if the tests are for that, and else a simulated one."""
    if CHOICE == "cuda":
        return {"OPYARD_DEVICE": "cuda"}
    return simulated_environment(data_dir, **simulation)


def simulated_environment(data_dir, **simulation):
    if any(importlib.metadata.distributions(name="cupy-cuda12x")):
        pytest.skip("The simulated GPU needs the extra cuda13.")
    return {"OPYARD_DEVICE": "cuda"} | simulated(data_dir, **simulation)


def simulator_data(data_dir):
    """A real card and the simulator cannot load each other's kernels, so they share no cache."""
    return data_dir / "simulated" if CHOICE == "cuda" else data_dir
