"""A GPU beside its own copies, and beside PyTorch in this process.

A kernel here takes about as long as a round trip, so kernels are compared by the GPU's own clock,
and our time from the client is listed apart.
"""

import inspect
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import httpx
import numpy as np
from ml_dtypes import bfloat16

import opyard
from benchmarks import expressions, generation, random_llama
from benchmarks.functions import FUNCTIONS, gelu_by, softmax
from benchmarks.method import Bench, Peer, seconds, speed_at_least
from benchmarks.random_minilm import random_weights
from examples.embed_text import encode

SHAPE = (16384, 4096)
PRODUCTS = {"matmul 4096³": (4096, 4096), "matmul 32 × 1024³": (32, 1024, 1024)}
ATTENTION = (8, 32, 4096, 128)
EVERYDAY_SIDE = 8192
TOKENS = (1, 16)
PRECISION_SIDE, PRECISION_TOKENS = 4096, (8, 128)
UPLOAD_BYTES = 2**26

_CHECKED_ROWS = 16
_CALLS = 50
_PAUSE_CYCLES = 400_000
# As a share of the largest value. A fused group rounds each of its ops to the dtype.
_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_OF_PRECISIONS = {"tf32": 5e-3, "bfloat16": 4e-2}


def run(bench: Bench) -> None:
    with bench.server("gpu", device="auto") as (url, _), opyard.connect(url) as yard:
        server = httpx.get(f"{url}/v1/server", trust_env=False).json()
        compiler = server["compilers"][1]
        if not compiler["available"]:
            bench.not_run.append(f"Everything on a GPU. {compiler['detail']}")
            return
        import cupy

        torch_peer, card = _torch_peer(bench), server["devices"][1]
        software = [compiler["detail"], f"CuPy {cupy.__version__}"]
        software += [f"torch {version('torch')}"] if torch_peer else []
        bench.gpu = (
            f"{card['model']}, {card['total_memory'] / 2**30:.0f} GiB; {', '.join(software)}."
        )
        suite = _Suite(bench, yard.using(wait=True), cupy, torch_peer)
        for dtype in (np.float32, bfloat16):
            suite.fused(np.dtype(dtype))
        for dtype in (np.float32, np.float16, bfloat16):
            suite.products(np.dtype(dtype))
        suite.precision()
        suite.encoder()
        suite.generation()
        suite.upload()
        suite.attention()
        suite.everyday()


def _torch_peer(bench: Bench) -> ModuleType | None:
    if find_spec("torch"):
        from benchmarks import torch_peer

        if torch_peer.has_gpu():
            return torch_peer
    bench.not_run.append("torch.compile and PyTorch. No CUDA build of torch is installed.")
    return None


@dataclass
class _Suite:
    bench: Bench
    yard: opyard.Client
    cupy: ModuleType
    torch: ModuleType | None

    def fused(self, dtype: np.dtype) -> None:
        workloads = {label: f"{label}, {SHAPE[0]} × {SHAPE[1]} {dtype}" for label in FUNCTIONS}
        if not (wanted := [label for label in FUNCTIONS if self.bench.wants(workloads[label])]):
            return
        arrays = _normal(dtype, SHAPE, SHAPE, SHAPE[-1:], SHAPE[-1:])
        resident = [self.yard.put(array) for array in arrays]
        for label in wanted:
            function, workload = FUNCTIONS[label], workloads[label]
            count = len(inspect.signature(function).parameters)
            # SciPy's erf would give doubles for bfloat16, and PyTorch's does not.
            traced = partial(gelu_by, self.yard.ops.erf) if label == "GELU" else function
            given, ours = arrays[:count], partial(self.yard.jit(traced), *resident[:count])
            rows = (each[-_CHECKED_ROWS:] if each.ndim > 1 else each for each in given)
            check = partial(_check, function(*(each.astype(float) for each in rows)))
            self._from_client(workload, ours, check)

            # A copy reads and writes each byte, so it moves half of what the function touches.
            copy = self._copy((sum(each.nbytes for each in given) + given[0].nbytes) // 2)
            self._on_gpu(workload, "a copy of the same bytes", ours, copy, check, 0.85)
            if self.torch:
                compiled = self.torch.compiled(label, given, "cuda")
                check(self.torch.last_rows(compiled(), _CHECKED_ROWS), dtype)
                self._on_gpu(workload, "torch.compile", ours, compiled, check, 1)

    def products(self, dtype: np.dtype) -> None:
        for label, shape in PRODUCTS.items():
            if not self.bench.wants(workload := f"{label} {dtype}"):
                continue
            a, b = _normal(dtype, shape, shape)
            ours = partial(self.yard.ops.matmul, self.yard.put(a), self.yard.put(b))
            check = partial(_check, a[..., -_CHECKED_ROWS:, :].astype(float) @ b.astype(float))
            self._from_client(workload, ours, check)
            if self.torch:
                product = self.torch.product(a, b, "cuda")
                check(self.torch.last_rows(product(), _CHECKED_ROWS), dtype)
                self._on_gpu(workload, "PyTorch", ours, product, check, 0.95)

    def precision(self) -> None:
        """Beside our own exact float32, with each one's error."""
        shape = (PRECISION_SIDE, PRECISION_SIDE)
        for precision, tolerance in _OF_PRECISIONS.items():
            rough = self.yard.using(precision=precision)
            if self.bench.wants(workload := f'matmul {shape[0]}³, precision="{precision}"'):
                factors = list(map(self.yard.put, _normal(np.dtype(np.float32), shape, shape)))
                sides = [partial(each.ops.matmul, *factors) for each in (rough, self.yard)]
                self._beside_exact(workload, *sides, tolerance)
            size = " × ".join(map(str, PRECISION_TOKENS))
            if self.bench.wants(workload := f'MiniLM, {size} tokens, precision="{precision}"'):
                weights = {name: self.yard.put(x) for name, x in random_weights().items()}
                ids = np.random.default_rng(0).integers(1000, 30000, PRECISION_TOKENS)
                functions = (each.jit(partial(encode, weights)) for each in (rough, self.yard))
                sides = [partial(each, ids, np.ones_like(ids)) for each in functions]
                self._beside_exact(workload, *sides, tolerance)
        if self.bench.wants(workload := f"matmul {shape[0]}³ int8"):
            levels = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
            x, floats = self.yard.put(levels), self.yard.put(levels.astype(np.float32))
            ours = partial(self.yard.ops.quantized_matmul, x, x)
            self._beside_exact(workload, ours, partial(self.yard.ops.matmul, floats, floats), 1e-5)

    def _beside_exact(
        self, workload: str, ours: Callable[[], Any], exact: Callable[[], Any], tolerance: float
    ) -> None:
        found, wanted = (np.asarray(each()).astype(float) for each in (ours, exact))
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        self.bench.record(f"{workload}: error", 100 * error, "%", most=100 * tolerance)
        self.bench.compare(
            f"{workload}, GPU time",
            ours,
            Peer("opyard in float32", exact, None, self._our_clock),
            check=lambda *results: np.testing.assert_equal(*(each.shape for each in results)),
            clock=self._our_clock,
            needs_cores=False,
        )

    def encoder(self) -> None:
        workload = f"MiniLM on the GPU, {TOKENS[0]} × {TOKENS[1]} tokens"
        if not self.bench.wants(workload):
            return
        weights = random_weights()
        ids = np.random.default_rng(0).integers(1000, 30000, TOKENS)
        tokens = ids, np.ones_like(ids)
        resident = {name: self.yard.put(array) for name, array in weights.items()}
        ours = partial(self.yard.jit(partial(encode, resident)), *tokens)
        check = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
        if not self.torch:
            self._from_client(workload, ours, partial(check, encode(weights, *tokens)))
            return
        theirs = partial(self.torch.encoder(weights, "cuda"), *tokens)
        peer = Peer("PyTorch eager", theirs, speed_at_least(2))
        self.bench.compare(workload, ours, peer, check=check, needs_cores=False)

    def generation(self) -> None:
        workload = f"SmolLM2's shapes on the GPU, {generation.TOKENS:,} tokens"
        if not self.bench.wants(workload):
            return
        config, prompt = random_llama.SMOLLM2, np.arange(1000, 1040)
        task = generation.Generation(config, random_llama.random_weights(config), prompt)
        peers = (
            [Peer("PyTorch eager", task.in_torch("cuda"), speed_at_least(4))] if self.torch else []
        )
        task.compare(self.bench, workload, self.yard, peers)

    def upload(self) -> None:
        """From an array that the server already holds, since a socket is far slower than PCIe."""
        import cupyx

        workload = f"host to device, {UPLOAD_BYTES / 2**20:g} MiB"
        if not self.bench.wants(workload):
            return
        (array,) = _normal(np.dtype(np.float32), (UPLOAD_BYTES // 4,))
        pinned, target = cupyx.empty_like_pinned(array), self.cupy.empty(array.shape, array.dtype)
        pinned[...] = array

        def copy() -> Any:
            target.data.copy_from_host_async(pinned.ctypes.data, UPLOAD_BYTES)
            self.cupy.cuda.Stream.null.synchronize()
            return target

        self.bench.compare(
            workload,
            partial(self.yard.using(device="cpu").put(array).to_device, "cuda"),
            Peer("a pinned copy", copy, speed_at_least(0.9)),
            check=lambda ours, theirs: np.testing.assert_array_equal(ours.numpy(), theirs.get()),
            needs_cores=False,
        )
        check = partial(np.testing.assert_array_equal, array)
        self._from_client(f"{workload} of NumPy's", partial(self.yard.put, array), check)

    def attention(self) -> None:
        workload = f"attention, {' × '.join(map(str, ATTENTION))} bfloat16"
        if not (self.torch and self.bench.wants(workload)):
            return
        arrays = _normal(np.dtype(bfloat16), *[ATTENTION] * 3)
        resident = [self.yard.put(array) for array in arrays]
        q, k, v = (each[-1, -1].astype(float) for each in arrays)
        for causal in (False, True):
            scores = q[-_CHECKED_ROWS:] @ k.T / math.sqrt(q.shape[-1])
            if causal:
                scores[~np.tri(len(k), dtype=bool)[-_CHECKED_ROWS:]] = -np.inf
            expected = softmax(scores) @ v
            theirs = self.torch.attention(arrays, causal)
            _check(expected, self.torch.last_rows(theirs()[-1, -1], _CHECKED_ROWS), arrays[0].dtype)
            self._on_gpu(
                workload + ", causal" * causal,
                "PyTorch's fused attention",
                partial(self.yard.ops.attention, *resident, causal=causal),
                theirs,
                lambda result, expected=expected: _check(expected, result[-1, -1]),
                0.9,
            )

    def everyday(self) -> None:
        """By the client's clock, so our time includes the round trip."""
        prefix = "everyday: "
        wanted = [label for label in expressions.EXPRESSIONS if self.bench.wants(prefix + label)]
        arrays = expressions.inputs(EVERYDAY_SIDE) if wanted else {}
        ours = {name: self.yard.put(array) for name, array in arrays.items()}
        theirs = {name: self.cupy.asarray(array) for name, array in arrays.items()}

        def finished(function: Callable[..., Any], *arguments: Any) -> Any:
            result = function(self.cupy, *arguments)
            self.cupy.cuda.Stream.null.synchronize()
            return result

        def check(found: opyard.Array, expected: Any) -> None:
            error = abs(self.cupy.asarray(found.numpy()) - expected).max()
            assert error <= _TOLERANCES["float32"] * abs(expected).max(), error

        for label in wanted:
            function = expressions.EXPRESSIONS[label]
            _, *names = inspect.signature(function).parameters
            peer = partial(finished, function, *map(theirs.get, names))
            self.bench.compare(
                prefix + label,
                partial(self.yard.jit(partial(function, np)), *map(ours.get, names)),
                Peer("CuPy", peer, speed_at_least(0.9)),
                check=check,
                needs_cores=False,
            )
        if rows := [row for row in self.bench.comparisons if row.workload.startswith(prefix)]:
            mean = statistics.geometric_mean(row.speedup for row in rows)
            self.bench.record("everyday expressions: mean speed beside CuPy's", mean, "×", least=2)

    def _from_client(self, workload: str, ours: Callable[[], Any], check: Callable) -> None:
        first = seconds(ours)
        check(ours())
        median = statistics.median(seconds(ours) for _ in range(_CALLS))
        name = f"{workload}, from the client (first call {1e3 * first:.0f} ms)"
        self.bench.record(name, 1e3 * median, "ms")

    def _on_gpu(
        self,
        workload: str,
        peer: str,
        ours: Callable[[], Any],
        theirs: Callable[[], Any],
        check: Callable,
        least_speedup: float,
    ) -> None:
        self.bench.compare(
            f"{workload}, GPU time",
            ours,
            Peer(peer, theirs, speed_at_least(least_speedup), self._peer_clock),
            check=lambda result, _: check(result),
            clock=self._our_clock,
            needs_cores=False,
        )

    def _our_clock(self, call: Callable[[], Any]) -> float:
        with self.yard.profile() as steps:
            call()
        return sum(step.seconds for step in steps)

    def _peer_clock(self, call: Callable[[], Any]) -> float:
        """As in our profile, a kernel that only waits hides the call's time in Python. A first
        call would do that too, but its heat would slow the clock for the side that comes next."""
        cuda = self.cupy.cuda
        self._pause((1,), (1,), (np.int64(_PAUSE_CYCLES),))
        start = cuda.Stream.null.record()
        call()
        end = cuda.Stream.null.record()
        end.synchronize()
        return cuda.get_elapsed_time(start, end) / 1e3

    @cached_property
    def _pause(self) -> Callable[..., None]:
        from opyard_service.devices.cuda.gpu import PAUSE

        return self.cupy.RawKernel(PAUSE, "kernel")

    def _copy(self, nbytes: int) -> Callable[[], None]:
        source, target = self.cupy.cuda.alloc(nbytes), self.cupy.cuda.alloc(nbytes)
        return partial(target.copy_from_device_async, source, nbytes)


def _normal(dtype: np.dtype, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Drawn on the GPU, since the CPU takes seconds for each."""
    import cupy

    rng = cupy.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype).get() for shape in shapes]


def _check(expected: np.ndarray, result: Any, dtype: np.dtype | None = None) -> None:
    """`expected` is the last rows, in float64."""
    atol = _TOLERANCES[str(result.dtype if dtype is None else dtype)] * np.abs(expected).max()
    rows = np.asarray(result[..., -_CHECKED_ROWS:, :]).astype(float)
    np.testing.assert_allclose(rows, expected, rtol=0, atol=atol)
