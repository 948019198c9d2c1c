"""CPU for a request on a connection that is already open."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from harness import SECRET, Failure
from harness.client import Connection
from harness.oha import Load
from harness.origins import BODIES
from harness.peers import KEYSTILE, PEERS, Job
from harness.testbed import Proxy, Testbed
from report.results import Row, Samples, beside_peers

HTTP1 = Load("/small", len(BODIES["/small"]), connections=32)
HTTP2 = replace(HTTP1, connections=4, streams=8)


def http1(testbed: Testbed) -> list[Row]:
    samples = per_request(testbed, testbed.job(), HTTP1, PEERS)
    return [beside_peers("CPU per kept-alive request, µs", samples, 0.9, ("nginx", "haproxy"))]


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
        beside_peers("CPU per request, HTTP/2 on both sides, µs", throughout, charted=False),
    ]


def compressed(testbed: Testbed) -> list[Row]:
    """Of the peers, only nginx can replace text in a compressed response."""

    def row(title: str, path: str) -> Row:
        masked = BODIES[path].replace(SECRET.encode(), b"*" * len(SECRET))

        def measure(proxy: Proxy) -> float:
            with Connection(proxy.route) as connection:
                size = connection.expect(path, masked).size
            load = Load(path, size, connections=8, options=["-H", "Accept-Encoding: gzip"])
            return microseconds(testbed, proxy, load)

        samples = testbed.each_peer(testbed.job(), measure, (KEYSTILE, "nginx"))
        return beside_peers(title, samples, charted=False)

    return [
        row("CPU per gzip response of 64 KiB, searched, µs", "/gzip/clean"),
        row("CPU per gzip response of 64 KiB, with a secret masked, µs", "/gzip/echo"),
    ]


def per_request(testbed: Testbed, job: Job, load: Load, among: Collection[str]) -> Samples:
    return testbed.in_turns(job, partial(microseconds, load=load), among)


def microseconds(testbed: Testbed, proxy: Proxy, load: Load) -> float:
    """oha cannot keep connections from one run to the next, so their cost is subtracted."""
    load.touch(proxy.route)
    opening, first = proxy.spend(lambda: load.touch(proxy.route))
    # On a busy machine, a short run may end before it has got past the handshakes.
    for seconds in (testbed.settings.seconds * 2**n for n in range(5)):
        cpu, responses = proxy.spend(partial(load.run, proxy.route, seconds))
        if responses >= 10 * first:
            return 1e6 * (cpu - opening) / (responses - first)
    raise Failure("too few requests got through; is the machine busy?")
