"""Uses the client in a Python that lacks what the Python of Windows lacks. Give it a URL."""

import asyncio
import os
import select
import selectors
import signal
import socket
import sys

POSIX_MODULES = "fcntl grp pty pwd resource termios tty uvloop opyard_service"
POSIX_NAMES = {
    os: "fork forkpty register_at_fork getuid geteuid getpgid killpg setsid sched_getaffinity "
    "memfd_create pread pwrite readv writev sendfile uname fchmod chown O_NONBLOCK O_DIRECTORY",
    select: "poll epoll",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm setitimer pthread_sigmask",
    socket: "MSG_DONTWAIT MSG_NOSIGNAL SO_REUSEPORT TCP_CORK TCP_QUICKACK TCP_USER_TIMEOUT",
}


def missing(_):
    raise AttributeError("Windows has no such method.")


class LoopOfWindows(asyncio.SelectorEventLoop):
    """The proactor cannot watch a descriptor."""

    def __init__(self):
        super().__init__(selectors.SelectSelector())

    add_reader = add_writer = add_signal_handler = property(missing)


def strip():
    for name in POSIX_MODULES.split():
        sys.modules[name] = None
    for module, names in POSIX_NAMES.items():
        for name in names.split():
            vars(module).pop(name, None)
    for name in ("sendmsg", "recvmsg", "recvmsg_into"):
        setattr(socket.socket, name, property(missing))


def main(url):
    import ml_dtypes
    import numpy as np

    strip()
    import opyard
    from opyard._cli.calls import run

    large = np.random.default_rng(0).integers(0, 256, 2**24 + 1, np.uint8)
    parts = [np.full(at % 3, at, ml_dtypes.bfloat16) for at in range(200)]

    async def awaiting(transport):
        async with opyard.AsyncClient(url, transport=transport) as yard:
            held, joined = await asyncio.gather(yard.put(large), yard.ops.concat(parts))
            assert np.array_equal(await held.numpy(), large)
            assert np.array_equal(joined, np.concatenate(parts))
            print(yard.transport)

    for transport in ("stream", "http"):
        for timeout in (None, 60):
            with opyard.connect(url, timeout=timeout, transport=transport) as yard:
                assert np.array_equal(yard.put(large).numpy(), large)
                assert np.array_equal(yard.ops.concat(parts), np.concatenate(parts))
                assert yard.using(fuse=False).jit(lambda x: x + 1)(np.arange(2)).tolist() == [1, 2]
        print(yard.transport)
        with asyncio.Runner(loop_factory=LoopOfWindows) as runner:
            runner.run(awaiting(transport))
    run("add", ["1", "2"], url=url)


if __name__ == "__main__":
    main(sys.argv[1])
