"""What a GPU needs of the allocator that all devices share."""

import itertools
import threading

from opyard_service.devices import pool as pools
from server.doors import PATIENCE


def pool_of(obtain):
    return pools.Pool(2**20, obtain=obtain, reclaim=lambda: None, what="memory", flag="--flag")


def test_blocks_come_out_in_one_order_however_they_went_back():
    pool, orders = pool_of(bytearray), set()
    for returned in itertools.permutations([pool.take(64) for _ in range(3)]):
        for block in returned:
            pool.give_back(block)
        orders.add(tuple(id(pool.take(64)) for _ in returned))
    assert len(orders) == 1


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
