"""Network namespaces, for tests of the firewall. Nothing in them leads to a real network."""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from harness.process import Arg, Process, run, wait_for

# From the ranges for documentation (RFC 5737, RFC 3849).
OUTSIDE_V4, INSIDE_V4, NETWORK_V4 = "192.0.2.1", "192.0.2.2", "192.0.2.0/24"
OUTSIDE_V6, INSIDE_V6, NETWORK_V6 = "2001:db8::1", "2001:db8::2", "2001:db8::/64"

# The names that clients/ways_out.py takes, but for `sameport`.
WAYS_OUT = ["tcp4", "tcp6", "mapped", "udp4", "udp6", "dns4", "dns6", "dnstcp4", "dnstcp6", "ping4", "ping6", "bound"]


class Namespace:
    """The network namespace of the process `pid`."""

    def __init__(self, pid: int, home: Path) -> None:
        self.pid, self._home = pid, home
        assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")

    @classmethod
    def new(cls, stack: ExitStack, home: Path) -> Self:
        assert Path("/proc/self/uid_map").read_text().split()[2] != "1", (
            "this test takes several uids, so it needs root"
        )
        script = "ip link set lo up && echo ready && exec cat"
        holder = stack.enter_context(Process(["unshare", "--net", "sh", "-c", script], home))
        holder.expect("ready")
        return cls(holder.pid, home)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes created in the block stay in this namespace."""
        with open("/proc/thread-self/ns/net") as before, open(f"/proc/{self.pid}/ns/net") as this:
            os.setns(this, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(before, os.CLONE_NEWNET)

    def run(self, *argv: Arg) -> str:
        with self.entered():
            return run(*argv, home=self._home)


class Outside:
    """The only network that `inside` can reach: a name server, two TCP ports and packet capture."""

    def __init__(self, stack: ExitStack, home: Path, inside: Namespace) -> None:
        self.namespace = Namespace.new(stack, home)
        self.names_asked: list[str] = []
        self._frames: list[bytes] = []
        self._connect(inside)
        with self.namespace.entered():
            every_protocol = socket.htons(socket.ETH_P_ALL)
            self._tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol)
            stack.enter_context(self._tap).setblocking(False)
            self._tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
            # The kernel completes handshakes, and the tap sees the data.
            for port in (53, 7000):
                stack.enter_context(
                    socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
                )
            dns = stack.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))
            dns.bind(("::", 53))
        threading.Thread(target=self._serve_dns, args=[dns], daemon=True).start()

    def leaks(self) -> set[str]:
        """The ways by which `leak-WAY.` has crossed the wire."""
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, address = self._tap.recvfrom(65536)
                if address[2] != socket.PACKET_OUTGOING:
                    self._frames.append(frame)
        return {way.decode() for way in re.findall(rb"leak-(\w+)\.", b"\n".join(self._frames))}

    def expect_leaks(self, ways: list[str]) -> None:
        """Shows that these ways are open and that the tap sees them, then forgets them."""
        wait_for(lambda: self.leaks() == set(ways), f"traffic by each of {ways}")
        self._frames.clear()
        self.names_asked.clear()

    def _connect(self, inside: Namespace) -> None:
        self.namespace.run("sh", "-ec", f"""
            ip link add wire type veth peer name eth0 netns {inside.pid}
            ip address add {OUTSIDE_V4}/24 dev wire
            ip address add {OUTSIDE_V6}/64 dev wire nodad
            ip link set wire up
        """)  # fmt: skip
        inside.run("sh", "-ec", f"""
            ip address add {INSIDE_V4}/24 dev eth0
            ip address add {INSIDE_V6}/64 dev eth0 nodad
            ip link set eth0 up
            ip route add default via {OUTSIDE_V4}
            ip route add default via {OUTSIDE_V6}
            echo 0 65535 >/proc/sys/net/ipv4/ping_group_range
        """)  # fmt: skip

    def _serve_dns(self, server: socket.socket) -> None:
        """Resolves every name to this namespace's two addresses."""
        addresses = {
            1: socket.inet_pton(socket.AF_INET, OUTSIDE_V4),
            28: socket.inet_pton(socket.AF_INET6, OUTSIDE_V6),
        }
        with contextlib.suppress(OSError):
            while True:
                query, peer = server.recvfrom(4096)
                labels, at = [], 12
                while size := query[at]:
                    labels.append(query[at + 1 : at + 1 + size].decode())
                    at += 1 + size
                self.names_asked.append(".".join(labels).lower())
                kind_and_class = query[at + 1 : at + 5]
                address = addresses[kind_and_class[1]]
                head = query[:2] + bytes.fromhex("81800001000100000000")
                answer = b"\xc0\x0c" + kind_and_class + (60).to_bytes(4) + len(address).to_bytes(2)
                server.sendto(head + query[12 : at + 5] + answer + address, peer)
