"""What a GPU needs of the allocator that all devices share."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.memory import pool as pools
from support.waiting import PATIENCE


def pool_of(obtain):
    return pools.Pool(2**20, obtain=obtain, reclaim=lambda: None, what="memory", flag="--flag")


def test_blocks_come_out_in_one_order_however_they_went_back():
    pool, orders = pool_of(bytearray), set()
    for returned in itertools.permutations([pool.take(64) for _ in range(3)]):
        for block in returned:
            pool.give_back(block)
        orders.add(tuple(id(pool.take(64)) for _ in returned))
    assert len(orders) == 1


def test_a_size_that_varies_takes_a_larger_idle_block_unless_that_is_far_too_large():
    pool = pool_of(bytearray)
    pool.give_back(large := pool.take(4096))
    assert pool.take(1000) is not large
    assert pool.take(100, varies=True) is not large
    assert pool.take(1000, varies=True) is large
    assert pool.used == 1024 + 128 + 4096


def test_the_pool_answers_while_the_system_takes_a_block_back(monkeypatch):
    answered, in_time = threading.Event(), []

    def ask():
        pool.take(128)
        answered.set()

    class SlowToFree(bytearray):
        def __del__(self):
            if len(self) == 64:
                threading.Thread(target=ask, daemon=True).start()
                in_time.append(answered.wait(PATIENCE))

    monkeypatch.setattr(pools, "_IDLE_SECONDS", -1)
    pool = pool_of(SlowToFree)
    pool.give_back(pool.take(64))
    pool.trim()
    assert in_time == [True]


def test_threads_that_take_shared_blocks_at_once_never_shrink_the_file(monkeypatch):
    delays, truncate = [0.05], os.ftruncate

    def slowly_at_first(file, size):
        time.sleep(delays.pop() if delays else 0)
        truncate(file, size)

    monkeypatch.setattr(os, "ftruncate", slowly_at_first)
    pool = HostPool(2**20, reclaim=lambda: None, shared=True)
    with ThreadPoolExecutor(4) as threads:
        blocks = list(threads.map(pool.take, [2**16] * 4))
    assert sorted(block.file_offset for block in blocks) == list(range(0, 2**18, 2**16))
    assert os.fstat(pool.file).st_size == 2**18
