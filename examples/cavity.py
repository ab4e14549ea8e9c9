"""Flow in a square box whose lid slides, solved on a server in one round trip.

    pip install ".[examples]"
    python examples/cavity.py [--url URL] [--out cavity.png]

`solve` is plain NumPy, and runs without opyard too. It steps the vorticity in time, and relaxes the
stream function beside it, until the flow no longer changes.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import opyard


def neighbours(a: np.ndarray) -> np.ndarray:
    return a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]


def slopes(a: np.ndarray, h: float) -> tuple[np.ndarray, np.ndarray]:
    """Along x, and along y."""
    return (a[1:-1, 2:] - a[1:-1, :-2]) / (2 * h), (a[2:, 1:-1] - a[:-2, 1:-1]) / (2 * h)


def solve(n: int, reynolds: float, tolerance: float = 1e-3) -> tuple[np.ndarray, int]:
    """The stream function on an n × n grid, and how many steps it took."""
    h = 1 / (n - 1)
    dt = min(0.1 * reynolds * h * h, 1 / reynolds)
    stream, vorticity = np.zeros((n, n)), np.zeros((n, n))
    for step in range(1, 1_000_000):
        stream[1:-1, 1:-1] = (neighbours(stream) + h * h * vorticity[1:-1, 1:-1]) / 4
        vorticity[:, 0], vorticity[:, -1] = -2 * stream[:, 1] / h**2, -2 * stream[:, -2] / h**2
        vorticity[0], vorticity[-1] = -2 * stream[1] / h**2, -2 * (stream[-2] + h) / h**2
        (stream_x, stream_y), (along_x, along_y) = slopes(stream, h), slopes(vorticity, h)
        diffusion = (neighbours(vorticity) - 4 * vorticity[1:-1, 1:-1]) / (reynolds * h * h)
        rate = diffusion - stream_y * along_x + stream_x * along_y
        vorticity[1:-1, 1:-1] += dt * rate
        if abs(rate).max() < tolerance:
            return stream, step
    raise ArithmeticError("The flow did not settle.")


def draw(stream: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    grid = np.linspace(0, 1, len(stream))
    u, minus_v = np.gradient(stream, grid, grid)
    figure = Figure(figsize=(3.6, 3.6))
    axes = figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[])
    axes.pcolormesh(grid, grid, np.hypot(u, minus_v) ** 0.5, cmap="magma", shading="gouraud")
    levels = [
        *stream.min() * np.linspace(0.99, 0.01, 12),
        *stream.max() * np.array([0.01, 0.2, 0.7]),
    ]
    axes.contour(grid, grid, stream, levels, colors="white", linewidths=0.6, linestyles="solid")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", help="of a server; with none, a private one is started")
    parser.add_argument("--size", type=int, default=129, help="of the grid")
    parser.add_argument("--reynolds", type=float, default=400.0)
    parser.add_argument("--out", type=Path, default=Path("cavity.png"))
    options = parser.parse_args()
    with opyard.connect(options.url) if options.url else opyard.local() as yard:
        remote = yard.jit(solve)
        for name, function in (("first call", remote), ("second call", remote), ("NumPy", solve)):
            began, trips = time.perf_counter(), yard.traffic.round_trips
            stream, steps = function(options.size, options.reynolds)
            seconds, trips = time.perf_counter() - began, yard.traffic.round_trips - trips
            print(f"{name}: {steps} steps, {seconds:.2f} s, round trips: {trips}")
            if name == "second call":
                draw(stream, options.out)
    print(f"The vortex's stream function is {stream.min():.4f}. See {options.out}.")


if __name__ == "__main__":
    main()
