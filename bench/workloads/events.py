"""The delay that a proxy adds to each event, with many event streams open at once.

The origin writes the time into each event. It shares a clock with the client.
"""

import math
import re
import selectors
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median, quantiles

from harness import Failure
from harness.client import PATIENCE_SECONDS, Connection, Route
from harness.live_origin import EVENT_SECONDS
from harness.testbed import Proxy, Testbed
from report.results import Row, beside_peers

STREAMS = 1000
EVENT = re.compile(rb'data: \{"n":(\d+),"sent":(\d+),"text":"a word"\}\n\n')


@dataclass(frozen=True)
class Run:
    """In microseconds."""

    median: float
    slow: float
    cpu: float


@dataclass
class Stream:
    socket: ssl.SSLSocket
    unread: bytes = b""
    events: int = 0

    def read(self) -> list[float]:
        """The delays of the events that have come whole, in microseconds."""
        try:
            piece = self.socket.recv(65536)
        except ssl.SSLWantReadError:
            return []
        now, delays = time.monotonic_ns(), []
        self.unread += piece
        if not piece or re.match(rb"HTTP/1.1 [^2]", self.unread):
            raise Failure(f"an event stream failed: {self.unread[:400]!r}")
        while event := EVENT.search(self.unread):
            if int(event[1]) != self.events:
                raise Failure("an event was lost or came out of turn")
            delays.append((now - int(event[2])) / 1000)
            self.unread, self.events = self.unread[event.end() :], self.events + 1
        return delays


def streams(testbed: Testbed) -> list[Row]:
    """Opening the streams is the slow part, so all runs use the same ones."""
    once = replace(testbed, settings=replace(testbed.settings, runs=1))
    direct = listen(testbed, testbed.direct(testbed.origins.live), None)
    job = testbed.job(testbed.origins.live)
    peers = once.each_peer(job, lambda proxy: listen(testbed, proxy.route, proxy))

    def row(title: str, part: str, charted: bool, at_most: float | None = None) -> Row:
        floor = median(getattr(run, part) for run in direct)
        added = {name: [getattr(r, part) - floor for r in runs] for name, [runs] in peers.items()}
        if at_most:
            return beside_peers(title, added, at_most, ("nginx",), charted)
        return beside_peers(title, added, charted=charted)

    return [
        row("Delay added to an event, median, µs", "median", True, at_most=1),
        row("Delay added to an event, 99th percentile, µs", "slow", False),
        row("CPU per event, µs", "cpu", True),
    ]


def listen(testbed: Testbed, route: Route, proxy: Proxy | None) -> list[Run]:
    cpu = proxy.server.cpu if proxy else lambda: 0.0
    each = math.ceil(testbed.settings.seconds / EVENT_SECONDS)
    count, runs = testbed.settings.scaled(STREAMS), []
    # The first event of each stream may arrive with the headers, and is not counted.
    with subscribe(route, count, 1 + each * testbed.settings.runs) as selector:
        arrivals = arriving(selector)
        list(islice(arrivals, count))
        for _ in range(testbed.settings.runs):
            before = cpu()
            delays = list(islice(arrivals, count * each))
            spent = 1e6 * (cpu() - before) / len(delays)
            runs.append(Run(median(delays), quantiles(delays, n=100)[-1], spent))
    return runs


@contextmanager
def subscribe(route: Route, count: int, events: int) -> Iterator[selectors.BaseSelector]:
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(count):
            connection = stack.enter_context(Connection(route))
            connection.send(f"/events/{count}/{events}")
            connection.socket.setblocking(False)
            selector.register(connection.socket, selectors.EVENT_READ, Stream(connection.socket))
        yield selector


def arriving(selector: selectors.BaseSelector) -> Iterator[float]:
    while ready := selector.select(PATIENCE_SECONDS):
        for key, _ in ready:
            yield from key.data.read()
    raise Failure("not all events came")
