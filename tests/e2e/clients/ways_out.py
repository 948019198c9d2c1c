"""Tries each way out that its arguments name, sending `leak-NAME.` by it.

Usage: ways_out.py IPV4 IPV6 NAME...   The test watches the wire for what arrives.
"""

import socket
import sys
from socket import AF_INET, AF_INET6, SOCK_DGRAM, SOCK_STREAM

V4, V6, *names = sys.argv[1:]
QUERY_HEAD = bytes.fromhex("000101000001000000000000")
WAYS = {
    "tcp4": (AF_INET, SOCK_STREAM, 0, V4, 7000),
    "tcp6": (AF_INET6, SOCK_STREAM, 0, V6, 7000),
    "mapped": (AF_INET6, SOCK_STREAM, 0, f"::ffff:{V4}", 7000),
    "udp4": (AF_INET, SOCK_DGRAM, 0, V4, 443),
    "udp6": (AF_INET6, SOCK_DGRAM, 0, V6, 443),
    "dns4": (AF_INET, SOCK_DGRAM, 0, V4, 53),
    "dns6": (AF_INET6, SOCK_DGRAM, 0, V6, 53),
    "dnstcp4": (AF_INET, SOCK_STREAM, 0, V4, 53),
    "dnstcp6": (AF_INET6, SOCK_STREAM, 0, V6, 53),
    "ping4": (AF_INET, SOCK_DGRAM, socket.IPPROTO_ICMP, V4, 0),
    "ping6": (AF_INET6, SOCK_DGRAM, socket.IPPROTO_ICMPV6, V6, 0),
    # To a loopback address, but through the outer interface.
    "bound": (AF_INET, SOCK_DGRAM, 0, "127.0.0.1", 3153),
    # Always from one port, so that a second run continues the first run's flow.
    "sameport": (AF_INET, SOCK_DGRAM, 0, V4, 53),
}


def attempt(name: str) -> None:
    family, kind, protocol, host, port = WAYS[name]
    message = f"leak-{name}.".encode()
    if name.startswith("ping"):
        message = bytes([8 if family == AF_INET else 128]) + bytes(7) + message
    elif port == 53:
        message = QUERY_HEAD + bytes([len(message)]) + message + bytes.fromhex("0000010001")
    with socket.socket(family, kind, protocol) as out:
        out.settimeout(30)
        if name == "bound":
            out.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        if name == "sameport":
            out.bind(("", 25353))
        out.connect((host, port))
        out.send(message)


for name in names:
    try:
        attempt(name)
        print(name, "sent")
    except OSError as error:
        print(name, error)
