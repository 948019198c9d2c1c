"""The delay that a proxy adds to each event, with many event streams open at once.

The origin writes the time into each event. It shares a clock with the client.
"""

import math
import re
import selectors
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from statistics import median, quantiles

from harness import Failure
from harness.client import PATIENCE_SECONDS, Connection, Route
from harness.live_origin import EVENT_SECONDS
from harness.testbed import Proxy, Testbed
from report.results import Row, beside_peers

STREAMS = 1000
# The events of one turn. It is short, since a shared host changes speed within seconds.
TURN = 20
DIRECT = "direct"
EVENT = re.compile(rb'data: \{"n":(\d+),"sent":(\d+),"text":"a word"\}\n\n')


@dataclass(frozen=True)
class Run:
    """In microseconds."""

    median: float
    slow: float
    cpu: float


@dataclass
class Stream:
    route: str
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
    """All proxies hold their streams at once, and take turns. A round visits every stream."""
    count, settings = testbed.settings.scaled(STREAMS), testbed.settings
    rounds = math.ceil(settings.runs * settings.seconds / (count * EVENT_SECONDS))
    job = testbed.job(testbed.origins.live)
    with ExitStack() as stack:
        proxies = {name: stack.enter_context(testbed.start(name, job)) for name in settings.peers}
        routes = {name: proxy.route for name, proxy in proxies.items()}
        routes[DIRECT] = testbed.direct(testbed.origins.live)
        # The first event of each stream may arrive with the headers, and is not counted.
        arrivals = arriving(stack.enter_context(subscribe(routes, count, 1 + rounds)))
        runs = list(islice(measure_rounds(arrivals, proxies, count), 1, 1 + rounds))

    def row(title: str, part: str, charted: bool, at_most: float | None = None) -> Row:
        added = {
            name: [getattr(run[name], part) - getattr(run[DIRECT], part) for run in runs]
            for name in proxies
        }
        if at_most:
            return beside_peers(title, added, at_most, ("nginx",), charted)
        return beside_peers(title, added, charted=charted)

    return [
        row("Delay added to an event, median, µs", "median", True, at_most=1),
        row("Delay added to an event, 99th percentile, µs", "slow", False),
        row("CPU per event, µs", "cpu", True),
    ]


def measure_rounds(
    arrivals: Iterator[tuple[str, float]], proxies: Mapping[str, Proxy], count: int
) -> Iterator[dict[str, Run]]:
    delays: dict[str, list[float]] = {name: [] for name in [*proxies, DIRECT]}
    while True:
        before = {name: proxy.server.cpu() for name, proxy in proxies.items()}
        # While one proxy lags, the others' events of the next round wait in their lists.
        while any(len(own) < count for own in delays.values()):
            name, delay = next(arrivals)
            delays[name].append(delay)
        spent = {name: proxy.server.cpu() - before[name] for name, proxy in proxies.items()}
        whole = {name: own[:count] for name, own in delays.items()}
        delays = {name: own[count:] for name, own in delays.items()}
        yield {
            name: Run(median(own), quantiles(own, n=100)[-1], 1e6 * spent.get(name, 0) / count)
            for name, own in whole.items()
        }


@contextmanager
def subscribe(
    routes: Mapping[str, Route], count: int, events: int
) -> Iterator[selectors.BaseSelector]:
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for name, route in list(routes.items()) * (count // TURN):
            for _ in range(TURN):
                connection = stack.enter_context(Connection(route))
                connection.send(f"/events/{count * len(routes)}/{events}")
                connection.socket.setblocking(False)
                stream = Stream(name, connection.socket)
                selector.register(connection.socket, selectors.EVENT_READ, stream)
        yield selector


def arriving(selector: selectors.BaseSelector) -> Iterator[tuple[str, float]]:
    while ready := selector.select(PATIENCE_SECONDS):
        for key, _ in ready:
            yield from ((key.data.route, delay) for delay in key.data.read())
    raise Failure("not all events came")
