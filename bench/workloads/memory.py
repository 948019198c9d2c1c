"""Memory at rest, and for connections that are open and silent."""

import time
from contextlib import ExitStack
from dataclasses import replace

from harness import KIB, MIB
from harness.origins import BODIES
from harness.pairs import Call
from harness.peers import KEEPING_ALIVE
from harness.testbed import Proxy, Testbed
from report.results import Row, beside_peers

IDLE_CONNECTIONS = 2000
SETTLE_SECONDS = 1


def at_rest(testbed: Testbed) -> list[Row]:
    def measure(proxy: Proxy) -> tuple[int, int]:
        rest(proxy)
        return proxy.server.resident(), proxy.server.private()

    both = testbed.each_peer(testbed.job(), measure)
    resident, private = (
        {name: [run[part] / MIB for run in runs] for name, runs in both.items()} for part in (0, 1)
    )
    return [
        beside_peers("Resident at rest, MiB", resident, 0.8, ("haproxy",)),
        beside_peers("Of that, not backed by a file, MiB", private, charted=False),
    ]


def idle_connections(testbed: Testbed) -> list[Row]:
    count = testbed.settings.scaled(IDLE_CONNECTIONS)

    def measure(proxy: Proxy) -> float:
        rest(proxy)
        before = proxy.server.resident()
        with ExitStack() as stack:
            idle = [stack.enter_context(Call().connect(proxy.route)) for _ in range(count)]
            time.sleep(SETTLE_SECONDS)
            grown = proxy.server.resident() - before
            # A proxy that had dropped the connections would appear to use less memory.
            for connection in idle:
                connection.send("/small")
                connection.receive_quickly(BODIES["/small"])
        return grown / count / KIB

    # It is slow to measure, and an average over all the connections already.
    once = replace(testbed, settings=replace(testbed.settings, runs=1))
    samples = once.each_peer(testbed.job(), measure, KEEPING_ALIVE)
    return [beside_peers("Memory per idle connection, KiB", samples, 0.8, ("haproxy",))]


def rest(proxy: Proxy) -> None:
    Call().connect(proxy.route).socket.close()
    time.sleep(SETTLE_SECONDS)
