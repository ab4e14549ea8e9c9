"""examples/cavity.py."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/cavity.py"
VORTEX = -0.1034
"""At a Reynolds number of 100, from Ghia, Ghia and Shin (1982)."""


@pytest.mark.heavy
def test_the_flow_is_numpys_and_the_published_one(yard):
    solve = runpy.run_path(str(EXAMPLE))["solve"]
    (ours, steps), (theirs, wanted) = yard.jit(solve)(49, 100.0), solve(49, 100.0)
    np.testing.assert_allclose(ours, theirs, atol=1e-12)
    assert (steps, ours.min()) == (wanted, pytest.approx(VORTEX, rel=0.02))


@pytest.mark.heavy
def test_the_script_draws_after_one_round_trip(server, tmp_path):
    options = ["--url", server.url, "--size", "49", "--reynolds", "100"]
    printed = subprocess.check_output([sys.executable, EXAMPLE, *options], cwd=tmp_path, text=True)
    assert printed.splitlines()[1].endswith("round trips: 1")
    assert (tmp_path / "cavity.png").read_bytes().startswith(b"\x89PNG")
