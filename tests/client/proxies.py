"""Something between a client and its server, which a test can watch and meddle with."""

import contextlib
import select
import socket
import socketserver
import threading


class Proxy(socketserver.ThreadingTCPServer):
    """Passes bytes to a server. `intercept(data)` may give an answer in the server's place."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port = port
        self.sent = bytearray()
        self.secured = lambda client: client
        self.intercept = lambda data: None
        self.edit_request = self.edit_reply = lambda data: data

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError), self.secured(client) as client:
                while self._pass_one(client, server):
                    pass

    def _pass_one(self, client, server):
        source = select.select([client, server], [], [])[0][0]
        if not (data := source.recv(2**20)):
            return False
        if source is server:
            client.sendall(self.edit_reply(data))
        elif (answer := self.intercept(data)) is not None:
            client.sendall(answer)
            return False
        else:
            self.sent += data
            server.sendall(self.edit_request(data))
        return True


@contextlib.contextmanager
def proxy_to(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def answer(status, body=b"", content_type="text/html", headers=""):
    head = f"HTTP/1.1 {status} Proxy\r\nContent-Type: {content_type}\r\nConnection: close\r\n"
    return f"{head}{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
