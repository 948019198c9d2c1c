"""CPU for a request on a connection that is already open."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from harness import SECRET, Failure
from harness.client import Connection
from harness.load import Load
from harness.origins import BODIES
from harness.peers import KEYSTILE, PEERS, Job
from harness.testbed import Proxy, Testbed
from report.results import Row, Samples, beside_peers, rate_beside_peers

HTTP1 = Load("/small", len(BODIES["/small"]), connections=32)
HTTP2 = replace(HTTP1, connections=4, streams=8)
PLAIN = ("nginx", "haproxy")


@dataclass(frozen=True)
class RequestCost:
    microseconds: float
    per_second: float


def http1(testbed: Testbed) -> list[Row]:
    costs = testbed.in_turns(testbed.job(), partial(request_cost, load=HTTP1))
    rates = {name: [cost.per_second for cost in runs] for name, runs in costs.items()}
    return [
        beside_peers("CPU per request on 32 connections, µs", cpu(costs), 0.9, PLAIN),
        rate_beside_peers("Requests a second there", rates, 0.97, PLAIN),
    ]


def one_connection(testbed: Testbed) -> list[Row]:
    samples = per_request(testbed, testbed.job(), replace(HTTP1, connections=1), PEERS)
    return [beside_peers("CPU per request on one connection, µs", samples, 0.9, PLAIN)]


def http2(testbed: Testbed) -> list[Row]:
    """Squid has no HTTP/2, and nginx has none towards an origin."""
    front = replace(testbed.job(), http2_from_client=True)
    both = replace(front, origin_port=testbed.origins.files_over_http2, http2_to_origin=True)
    for name in {KEYSTILE, "haproxy"}.intersection(testbed.settings.peers):
        with testbed.start(name, both) as proxy, Connection(proxy.route) as connection:
            connection.expect("/protocol", b"HTTP/2.0")
    from_client = per_request(testbed, front, HTTP2, (KEYSTILE, "nginx", "haproxy"))
    throughout = per_request(testbed, both, HTTP2, (KEYSTILE, "haproxy"))
    return [
        beside_peers("CPU per request, HTTP/2 from the client, µs", from_client),
        beside_peers("CPU per request, HTTP/2 on both sides, µs", throughout, 1, charted=False),
    ]


def compressed(testbed: Testbed) -> list[Row]:
    """Of the peers, only nginx can replace text in a compressed response."""

    def row(title: str, path: str) -> Row:
        masked = BODIES[path].replace(SECRET.encode(), b"*" * len(SECRET))

        def measure(proxy: Proxy) -> float:
            with Connection(proxy.route) as connection:
                size = connection.expect(path, masked).size
            load = Load(path, size, connections=8, header="Accept-Encoding: gzip")
            return request_cost(testbed, proxy, load).microseconds

        samples = testbed.each_peer(testbed.job(), measure, (KEYSTILE, "nginx"))
        return beside_peers(title, samples, charted=False)

    return [
        row("CPU per gzip response of 64 KiB, searched, µs", "/gzip/clean"),
        row("CPU per gzip response of 64 KiB, with a secret masked, µs", "/gzip/echo"),
    ]


def per_request(testbed: Testbed, job: Job, load: Load, among: Collection[str]) -> Samples:
    return cpu(testbed.in_turns(job, partial(request_cost, load=load), among))


def cpu(costs: dict[str, list[RequestCost]]) -> Samples:
    return {name: [cost.microseconds for cost in runs] for name, runs in costs.items()}


def request_cost(testbed: Testbed, proxy: Proxy, load: Load) -> RequestCost:
    """oha cannot keep connections from one run to the next, so their cost is subtracted."""
    load.touch(testbed.settings, proxy.route)
    opening, first = proxy.spend(lambda: load.touch(testbed.settings, proxy.route))
    # On a busy machine, a short run may end before it has got past the handshakes.
    for seconds in (testbed.settings.seconds * 2**n for n in range(6)):
        settings = replace(testbed.settings, seconds=seconds)
        spent, responses = proxy.spend(partial(load.run, settings, proxy.route))
        if responses >= 10 * first:
            return RequestCost(1e6 * (spent - opening) / (responses - first), responses / seconds)
    raise Failure("too few requests got through; is the machine busy?")
