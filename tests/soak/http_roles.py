"""What clients do on a bare socket: send at once and in chunks, and what no good client would."""

import contextlib
import socket
import time

import opyard
from server.doors import connect, head
from server.peers import FORMATS, in_chunks, negation, replies_in, rest_of
from soak.roles import Wrong, same

_PATIENCE_SECONDS = 100
_CHUNKED = {"Transfer-Encoding": "chunked"}
_CLOSING = head("GET /healthz", {"Connection": "close"})


@contextlib.contextmanager
def _socket(visit):
    try:
        with connect(visit.yard.url) as connection:
            connection.settimeout(_PATIENCE_SECONDS)
            yield connection
    except TimeoutError:
        raise opyard.Timeout("A bare socket got no answer.") from None
    except OSError as error:
        raise opyard.Unavailable(repr(error)) from None


def _replies(connection, statuses):
    replies = replies_in(rest_of(connection))
    found = [each.status_code for each in replies]
    if len(found) < len(statuses) or 503 in found:
        raise opyard.Unavailable(f"The server left after {found}.")
    if found != statuses:
        raise Wrong(f"The statuses {found} should be {statuses}")
    return replies


def bad_http_calls(visit):
    """A malformed, an oversized and an abandoned one, beside a slow one that must be answered."""
    x = visit.numbers(visit.random.choice([32, 2**15]))
    call = negation(visit.random.choice(FORMATS), x)
    whole, cut = call.whole(), visit.random.integers(1, len(call.body))
    with _socket(visit) as slow:
        slow.sendall(whole[:-cut])
        for data, status in (
            (call._replace(body=call.body[:-cut]).whole(), 400),
            (call.head(_CHUNKED) + b"zz\r\n", 400),
            (negation("msgpack", x).head({"Content-Length": 2**50}), 413),
        ):
            with _socket(visit) as bad:
                bad.sendall(data)
                bad.shutdown(socket.SHUT_WR)
                _replies(bad, [status])
        with _socket(visit) as abandoned:
            abandoned.sendall(whole[: visit.random.choice([cut, len(whole)])])
            time.sleep(visit.random.uniform(0, 0.005))
        slow.sendall(whole[-cut:] + call.head(_CHUNKED) + in_chunks(call.body, 999) + _CLOSING)
        for reply in _replies(slow, [200] * 3)[:2]:
            same(call.result(reply), -x)
