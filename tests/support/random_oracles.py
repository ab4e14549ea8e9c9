"""The random ops in Python's own integers, one element at a time, from their definitions."""

import math

import ml_dtypes
import numpy as np

from support.ops_values import rounded

WORD = 2**32
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def threefry_block(key, counter):
    """Threefry-2x32-20, of Salmon, Moraes, Dror and Shaw (2011)."""
    keys = [*divmod(key % WORD**2, WORD)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = divmod(counter % WORD**2, WORD)
    for step in range(21):
        if step % 4 == 0:
            turn = step // 4
            a, b = (a + keys[turn % 3]) % WORD, (b + keys[(turn + 1) % 3] + turn) % WORD
        if step < 20:
            a = (a + b) % WORD
            b = sum(divmod(b << ROTATIONS[step % 8], WORD)) ^ a
    return a * WORD + b


def _integers(x):
    if x.dtype.kind not in "iu":
        raise TypeError("Seeds and counters are integers.")
    return x.astype(object)


def threefry(key, counter):
    bits = np.frompyfunc(threefry_block, 2, 1)(_integers(key), _integers(counter))
    return np.asarray(bits, np.uint64)


def _bits(seed, shape, stream):
    key = threefry_block(_integers(np.asarray(seed)).item(), stream)
    return [threefry_block(key, key + at) for at in range(np.prod(shape, dtype=int))]


def random_uniform(seed, shape, dtype="float64", stream=0):
    kept = ml_dtypes.finfo(dtype).nmant + 1
    numbers = [(bits >> 64 - kept) / 2**kept for bits in _bits(seed, shape, stream)]
    return np.reshape(numbers, shape).astype(dtype)


def random_normal(seed, shape, dtype="float64", stream=0):
    u, v = (random_uniform(seed, shape, stream=each) for each in (stream, stream + 2**63))
    numbers = np.sqrt(-2 * np.log1p(-u)) * np.cos(math.tau * v)
    return rounded(np.asarray(numbers), np.dtype(dtype))


def random_integers(seed, shape, low, high, dtype="int64", stream=0):
    span = high - low
    first, second = (_bits(seed, shape, each) for each in (stream, stream + 2**63))
    fractions = (a << 64 | b * (span > WORD) for a, b in zip(first, second, strict=True))
    return np.array([low + (span * each >> 128) for each in fractions], dtype).reshape(shape)
