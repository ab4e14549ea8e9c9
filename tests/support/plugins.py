"""Plugins that a child process finds as if they were installed."""

import os
from pathlib import Path

TESTS = Path(__file__).parents[1]


def with_plugins(folder, environment=(), **entry_points):
    """The environment for a server with these plugins, whose modules are in `folder` or tests/."""
    metadata = folder / "test_plugins-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugins\nVersion: 1\n")
    lines = (f"{name} = {value}\n" for name, value in entry_points.items())
    (metadata / "entry_points.txt").write_text("[opyard.plugins]\n" + "".join(lines))
    environment = dict(environment)
    paths = [environment.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(folder), str(TESTS)]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
