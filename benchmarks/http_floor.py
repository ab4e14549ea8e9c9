"""The floor for a call over HTTP: a server that reads the request, and sends stored bytes.

The body of a PUT is the whole reply to it and to every POST after it. It serves one connection at
a time.
"""

import mmap
import re
import socket

_FIRST_READ = 4096
_MOST_BYTES = 2**24
_LENGTH = re.compile(rb"\ncontent-length: (\d+)", re.IGNORECASE)


def serve() -> None:
    pages = mmap.mmap(-1, _MOST_BYTES, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    buffer, reply = memoryview(pages), b""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            with listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while first := connection.recv(_FIRST_READ):
                    head, _, early = first.partition(b"\r\n\r\n")
                    length, done = int(_LENGTH.search(head)[1]), len(early)
                    buffer[:done] = early
                    while done < length:
                        done += connection.recv_into(buffer[done:length])
                    if head.startswith(b"PUT"):
                        reply = bytes(buffer[:length])
                    connection.sendall(reply)


if __name__ == "__main__":
    serve()
