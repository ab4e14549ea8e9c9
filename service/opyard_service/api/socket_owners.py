"""Which user of this machine made a connection, according to Linux's tables of TCP sockets."""

import ipaddress
import os
import struct
from pathlib import Path
from typing import NamedTuple, TypeAlias

_Endpoint: TypeAlias = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


class _Socket(NamedTuple):
    local: _Endpoint
    remote: _Endpoint
    uid: int


def is_from_own_user(inode: int) -> bool:
    """Whether this process's user owns the far end of our socket that has this inode.

    It reads every socket of the machine, which is too slow for a call.
    """
    sockets = _open_sockets()
    if not (ours := sockets.get(inode)):
        return False
    far_end = _Socket(ours.remote, ours.local, os.geteuid())
    # If our end was reset during the first reading, a new connection may have had its ports.
    return far_end in sockets.values() and inode in _open_sockets()


def _open_sockets() -> dict[int, _Socket]:
    """By inode. A socket that its process has closed has none, and may be listed as root's."""
    tables = filter(Path.exists, _TABLES)  # a kernel may have no IPv6
    lines = (line for table in tables for line in table.read_text().splitlines()[1:])
    return {
        int(inode): _Socket(_endpoint(local), _endpoint(remote), int(uid))
        for _, local, remote, _, _, _, _, uid, _, inode, *_ in map(str.split, lines)
        if inode != "0"
    }


def _endpoint(text: str) -> _Endpoint:
    """An address is written as 32-bit words in the machine's byte order."""
    host, _, port = text.partition(":")
    words = struct.iter_unpack("!I", bytes.fromhex(host))
    address = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
    # Java's clients reach an IPv4 address from an IPv6 socket.
    return getattr(address, "ipv4_mapped", None) or address, int(port, 16)
