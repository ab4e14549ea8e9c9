"""What clients do. Each role takes one step, on fresh random data, and checks it against NumPy."""

import asyncio
import contextlib
import secrets
import time
from dataclasses import dataclass

import httpx
import numpy as np

import opyard
from server.doors import array_of, open_door, run
from soak.ledger import Ledger, Promise

TWICE, KERNEL = "soak.twice", "c"
"""The op that has a client's C kernel."""
ARRAY_LENGTH = 2**12
_KEPT = 0.2  # of what is registered; the rest is removed, so that the store stays small


class Wrong(Exception):
    pass


@dataclass
class Visit:
    """A client's connection, for some steps."""

    yard: opyard.Client
    random: np.random.Generator
    ledger: Ledger

    def numbers(self, *shape):
        """Whole and small, so that sums and products are exact in any order."""
        return self.random.integers(-8, 9, shape, np.int8).astype(np.float32)


def same(actual, expected):
    actual = np.asarray(actual)
    if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
        raise Wrong(f"{actual!r} should be {expected!r}")


def small_calls(visit):
    for _ in range(5):
        x, y = visit.numbers(2, 16)
        same(visit.yard.ops.add(x, y), x + y)


def large_transfers(visit):
    x = visit.numbers(2**20)
    same(visit.yard.ops.negative(x), -x)


def _layer(x, w):
    h = np.maximum(x @ w, 0)
    return h - h.max(axis=-1, keepdims=True)


def traced_layers(visit):
    x, w = visit.numbers(visit.random.choice([1, 8, 64]), 128), visit.numbers(128, 128)
    same(visit.yard.jit(_layer)(x, visit.yard.put(w)), _layer(x, w))


def variables(visit):
    """An update that was applied twice, or not at all, would show."""
    expected = visit.numbers(2**14)
    variable = visit.yard.put(expected)
    for update in visit.numbers(3, 2**14):
        variable += update
        expected = expected + update
    same(variable, expected)


def deadlines(visit):
    """Many of these calls run out of time, and the next must not get their replies."""
    x = visit.numbers(256, 256)
    with contextlib.suppress(opyard.Timeout):
        same(visit.yard.using(timeout=visit.random.uniform(0.001, 0.05)).ops.matmul(x, x), x @ x)
    same(visit.yard.ops.sum(x, axis=1), x.sum(axis=1))


def c_kernels(visit):
    x = visit.numbers(2**14)
    same(visit.yard.using(kernel=KERNEL).ops[TWICE](x), x + x)


def awaited_calls(visit):
    async def gather():
        async with opyard.AsyncClient(visit.yard.url, transport=visit.yard.transport) as yard:
            calls = (yard.ops.square(row) for row in x)
            return await asyncio.gather(*calls, return_exceptions=True)

    x = visit.numbers(4, 64)
    for result, row in zip(asyncio.run(gather()), x, strict=True):
        if isinstance(result, Exception):
            raise result
        same(result, row * row)


@contextlib.contextmanager
def bare_http():
    try:
        yield
    except httpx.HTTPError as error:
        kind = opyard.Timeout if isinstance(error, httpx.TimeoutException) else opyard.Unavailable
        raise kind(repr(error)) from None


def rest_calls(visit):
    x, way = visit.numbers(32).astype(np.int64), visit.random.choice(["json", "msgpack"])
    with bare_http(), open_door(way, visit.yard.url) as door:
        same(array_of(run(door, "multiply", x.tolist(), 3)), 3 * x)


def kserve_calls(visit):
    x = visit.numbers(32)
    inputs = [{"name": "x", "datatype": "FP32", "shape": [32], "data": x.tolist()}]
    with bare_http(), open_door("json", visit.yard.url) as door:
        response = door.client.post("/v2/models/negative/infer", json={"inputs": inputs})
    if not response.is_success:
        raise (opyard.Unavailable if response.status_code == 503 else opyard.Error)(response.text)
    same(np.array(response.json()["outputs"][0]["data"], np.float32), -x)


def registrations(visit):
    yard, number = visit.yard, int(visit.random.integers(1, 1000))
    promise = Promise(
        str(visit.random.choice(["op", "array"])), f"soak.n{secrets.token_hex(8)}", number
    )
    is_kept = visit.random.random() < _KEPT
    if promise.kind == "op":
        yard.register_op(promise.name, lambda x: x + number)
    else:
        yard.put(np.full(ARRAY_LENGTH, number, np.float32), name=promise.name)
    if is_kept:
        visit.ledger.add(promise)
    check(yard, promise)
    if not is_kept:
        # A removal whose reply went with the server is sent again, and then finds nothing.
        with contextlib.suppress(opyard.NotFound):
            (yard.remove_op if promise.kind == "op" else yard.delete)(promise.name)
    time.sleep(1)  # each write makes the server plan every call anew


def check(yard, promise):
    expected = np.full(ARRAY_LENGTH, promise.number, np.float32)
    if promise.kind == "op":
        same(yard.ops[promise.name](np.zeros_like(expected)), expected)
    else:
        same(yard.get(promise.name), expected)


HTTP_ROLES = [
    *(small_calls, large_transfers, traced_layers, variables, deadlines),
    *(c_kernels, awaited_calls, rest_calls, kserve_calls, registrations),
]
