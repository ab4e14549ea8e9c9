"""The process in which a CUDA kernel is verified. `worker.py` describes the messages.

Verification puts all of a call in one block, which goes to the GPU and comes back whole.
"""

import math
import mmap
import os
import select
import socket
import struct
import sys
import threading
from pathlib import Path

import cupy
import numpy as np

from opyard_service.native.cuda_call import CudaFunction
from opyard_service.native.worker import HEAD, REPLY

_PLACE = struct.Struct("<4q")


def serve(
    cubin: Path, server: socket.socket, memory: int, gpu: int, inputs: int, outputs: int
) -> None:
    threading.Thread(target=_exit_with, args=(server,), daemon=True).start()
    cupy.cuda.runtime.setDevice(gpu)
    function = CudaFunction(cubin.read_bytes())
    requests, reply = server.makefile("rb"), (0, 0)
    while server.send(REPLY.pack(*reply)) and (head := requests.read(HEAD.size)):
        length, *launch = HEAD.unpack(head)
        places = list(_PLACE.iter_unpack(requests.read(_PLACE.size * (inputs + outputs + 1))))
        descriptors = requests.read(length - HEAD.size - _PLACE.size * len(places))
        block, size, *_ = places[-1]
        shared = np.frombuffer(mmap.mmap(memory, size, offset=block), np.uint8)
        copy = cupy.asarray(shared)
        cupy.cuda.runtime.deviceSynchronize()
        addresses = [size and copy.data.ptr + offset for _, size, offset, _ in places]
        reply = function.call(addresses, inputs, descriptors, launch, math.inf)
        shared[:] = copy.get()


def _exit_with(server: socket.socket) -> None:
    hangup = select.poll()
    hangup.register(server, 0)
    hangup.poll()
    os._exit(0)


if __name__ == "__main__":
    path, connection, *numbers = sys.argv[1:]
    server = socket.socket(fileno=int(connection))
    try:
        serve(Path(path), server, *map(int, numbers))
    except (RuntimeError, MemoryError) as error:  # CUDA's own
        server.send(str(error).encode().ljust(REPLY.size + 1))
