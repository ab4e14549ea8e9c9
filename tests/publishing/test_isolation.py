"""A C kernel that passed verification, and then misbehaves, harms only its own call."""

import gc
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import opyard
from support.native import DOUBLE, F32, c_kernel, native_server, new_op, ran, workers_of
from support.processes import has_ended
from support.waiting import eventually

heavy = pytest.mark.heavy
LARGE = 2**16
WHEN = f"{F32} and ndim == 1 and (size < 20 or size == {LARGE})"
CRASH, HANG, FAIL, REMEMBER, STRAY, WRITE_INPUT, WAIT, LOCATE = range(1001, 1009)
"""What the kernel does when its input starts with two of these, which verification never draws."""
SOURCE = c_kernel(
    f"""static float *remembered;
  if ((uintptr_t)x % 64 || (uintptr_t)y % 64) abort();
  {DOUBLE}
  if (n < 2 || x[0] != x[1] || fabsf(x[0]) > 2000) return 0;
  switch ((int)x[0]) {{
    case {CRASH}: *(volatile int *)0 = 1;
    case {HANG}: prctl(PR_SET_NAME, "waiting"); for (;;) pause();
    case {FAIL}: return 5;
    case {REMEMBER}: remembered = y; break;
    case {STRAY}: remembered[5] = -1; break;
    case {WRITE_INPUT}: ((float *)x)[5] = -1; break;
    case {WAIT}: {{
      signal(SIGUSR1, release);
      prctl(PR_SET_NAME, "waiting");
      while (!is_released) usleep(1000);
      break;
    }}
    case {LOCATE}: y[0] = (uintptr_t)x % 4096, y[1] = (uintptr_t)y % 4096;
  }}""",
    """#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>
static volatile sig_atomic_t is_released;
static void release(int number) { is_released = 1; }""",
)


def asking(what, size=8):
    return np.full(size, what, np.float32)


X = np.arange(8, dtype=np.float32)


@pytest.fixture(scope="module")
def yard(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


@pytest.fixture(scope="module")
def published(yard):
    return with_kernel(yard)


@pytest.fixture
def op(yard, published):
    yard.enable_kernel(published, "risky")
    return published


def with_kernel(yard):
    yard.register_kernel(op := new_op(yard), "risky", SOURCE, when=WHEN, priority="optimized")
    return op


def waiting_workers(server, count=1):
    def waiting():
        children = psutil.Process(server.process.pid).children(recursive=True)
        return [child for child in children if child.name() == "waiting"]

    eventually(lambda: len(waiting()) == count)
    return waiting()


def shared_bytes(server):
    for path in Path(f"/proc/{server.process.pid}/fd").iterdir():
        if os.path.realpath(path).startswith("/memfd:opyard "):
            return path.stat().st_blocks * 512
    raise AssertionError("the server has no shared file")


@pytest.mark.parametrize(
    ("what", "says"), [(CRASH, "SIGSEGV"), pytest.param(HANG, "within 3 s", marks=heavy)]
)
def test_a_crash_or_a_hang_fails_its_call_and_disables_the_kernel(yard, op, what, says):
    with opyard.connect(yard.url) as other:
        held = other.put(X)
        with pytest.raises(opyard.KernelFailed, match=f"risky@1.*{says}"):
            yard.ops[op](asking(what))
        assert_array_equal(held.numpy(), X)
    (kernel,) = yard.kernels(op)
    assert not kernel.available
    assert says in kernel.reason
    assert_array_equal(yard.ops[op](asking(what)), asking(2 * what))
    yard.enable_kernel(op, "risky")
    assert ran(yard, op, X) == "risky@1"


@pytest.mark.parametrize("count", [1, 2], ids=["on one thread", "on every thread"])
def test_a_kernel_that_hangs_holds_up_no_other_call(yard, open_server, op, count):
    table = yard.put(np.zeros((4, 8), np.float32))
    table[0] = X
    with ThreadPoolExecutor(count) as threads:
        hung = [threads.submit(ran, yard, op, asking(WAIT, 9)) for _ in range(count)]
        workers = waiting_workers(open_server, count)
        assert_array_equal(yard.ops.add(X, X), 2 * X)
        table[0] = 3 * X
        assert_array_equal(table.numpy()[0], 3 * X)
        assert (ran(yard, op, X), yard.ops[op](X).tolist()) == ("risky@1", (2 * X).tolist())
        assert not any(each.done() for each in hung)
        for worker in workers:
            worker.send_signal(signal.SIGKILL)
        assert all(isinstance(each.exception(), opyard.KernelFailed) for each in hung)


def test_calls_that_run_at_once_get_their_own_results(yard, op):
    def doubles(first):
        xs = np.arange(first, first + 20, dtype=np.float32)[:, None] + X
        assert_array_equal([yard.using(batch=False).ops[op](x) for x in xs], 2 * xs)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(doubles, range(0, 400, 100)))


def test_a_code_fails_the_call_and_leaves_the_kernel_in_dispatch(yard, op):
    with pytest.raises(opyard.KernelFailed, match="code 5"):
        yard.ops[op](asking(FAIL))
    assert ran(yard, op, X) == "risky@1"


def test_a_stray_store_cannot_reach_the_result_of_another_client(yard, op):
    with opyard.connect(yard.url) as other:
        held = other.ops[op](other.put(asking(REMEMBER, LARGE)))
        with pytest.raises(opyard.KernelFailed, match="SIGSEGV"):
            yard.ops[op](asking(STRAY))
        assert_array_equal(held.numpy(), asking(2 * REMEMBER, LARGE))


def test_a_store_cannot_reach_a_resident_input(yard, op):
    small, large = (yard.put(asking(WRITE_INPUT, size)) for size in (8, LARGE))
    yard.ops[op](small)
    with pytest.raises(opyard.KernelFailed, match="SIGSEGV"):
        yard.ops[op](large)
    assert (small.numpy() == WRITE_INPUT).all()
    assert (large.numpy() == WRITE_INPUT).all()


def test_a_large_tensor_is_used_where_it_lies(yard, op):
    yard.ops[op](np.arange(LARGE, dtype=np.float32))  # so that the next is no checked call
    view = yard.put(asking(LOCATE, 2 * LARGE))[48 : 48 + LARGE]
    assert yard.ops[op](view).numpy()[:2].tolist() == [4 * 48, 0]


@pytest.mark.parametrize("size", [8, LARGE])
def test_strided_and_misaligned_inputs_arrive_contiguous_and_aligned(yard, op, size):
    whole = np.arange(2 * size, dtype=np.float32)
    resident, pinned = yard.put(whole), yard.using(kernel="risky").ops[op]
    for key in (np.s_[::2], np.s_[1 : size + 1], np.s_[4 : size + 4], np.s_[size:0:-1]):
        assert_array_equal(pinned(resident[key]).numpy(), 2 * whole[key])


def test_a_worker_that_is_killed_while_idle_is_replaced(yard, open_server, op):
    yard.ops[op](X)
    workers = workers_of(open_server)
    assert workers
    for worker in workers:
        worker.kill()
    eventually(lambda: all(has_ended(each) and len(each.threads()) == 1 for each in workers))
    assert ran(yard, op, X) == "risky@1"


def test_a_call_in_flight_finishes_on_a_kernel_that_is_removed(yard, open_server):
    op = with_kernel(yard)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(ran, yard, op, asking(WAIT))
        (worker,) = waiting_workers(open_server)
        yard.remove_kernel(op, "risky")
        worker.send_signal(signal.SIGUSR1)
        assert call.result() == "risky@1"
    eventually(lambda: not worker.is_running())
    assert "risky" not in ran(yard, op, X)


@heavy
def test_nothing_leaks_from_crashes_rejections_and_removals(yard, open_server):
    def cycle():
        op = with_kernel(yard)
        with pytest.raises(opyard.Rejected):
            yard.register_kernel(op, "wrong", c_kernel(""), when=WHEN)
        for _ in range(3):
            with pytest.raises(opyard.KernelFailed):
                yard.ops[op](asking(CRASH, LARGE))
            yard.enable_kernel(op, "risky")
        yard.ops[op](asking(1, LARGE))
        yard.remove_op(op)

    process = psutil.Process(open_server.process.pid)
    gc.collect()  # the arrays of earlier tests, which the next call frees
    yard.ops.add(X, X)
    children, descriptors = set(process.children()), process.num_fds()
    cycle()
    assert set(process.children()) <= children
    eventually(lambda: process.num_fds() <= descriptors)
    assert shared_bytes(open_server) > 2**18
    eventually(lambda: shared_bytes(open_server) <= 2**18)


@heavy
def test_across_a_restart_kernels_stay_disabled_or_are_verified_again(tmp_path):
    with native_server(tmp_path) as server, opyard.connect(server.url) as yard:
        crashed, working = with_kernel(yard), new_op(yard, None, signature="(n)->(n)")
        yard.register_kernel(working, "risky", SOURCE, when=WHEN, cases=[((X,), 2 * X)])
        with pytest.raises(opyard.KernelFailed):
            yard.ops[crashed](asking(CRASH))
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(yard.ops[working], asking(HANG))
            (worker,) = waiting_workers(server)
            server.stop()
            eventually(lambda: has_ended(worker))
            assert isinstance(call.exception(), opyard.Unavailable)

        (verdicts,) = {path.parent for path in tmp_path.rglob("*.verified")}
        shutil.rmtree(verdicts)
        server.start()
        assert ran(yard, working, X) == "risky@1"
        assert "SIGSEGV" in yard.kernels(crashed)[0].reason
        yard.enable_kernel(crashed, "risky")
        assert ran(yard.using(kernel="risky"), crashed, X) == "risky@1"
