"""What both ends ask about a host."""

import functools
import ipaddress

READY = "opyard ready on "
"""A server prints this and its URL once it takes calls."""


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None, if the host is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@functools.lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"
