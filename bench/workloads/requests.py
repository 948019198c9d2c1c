"""CPU for a request on a connection that is already open."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from harness import SECRET, Failure
from harness.client import Connection
from harness.oha import Load
from harness.origins import BODIES
from harness.peers import KEYSTILE, PEERS, Job
from harness.stage import Proxy, Stage
from report.results import Row, Samples, beside_peers

HTTP1 = Load("/small", len(BODIES["/small"]), connections=32)
HTTP2 = replace(HTTP1, connections=4, streams=8)


def http1(stage: Stage) -> list[Row]:
    samples = per_request(stage, stage.job(), HTTP1, PEERS)
    return [beside_peers("CPU per kept-alive request, µs", samples, 0.9, ("nginx", "haproxy"))]


def http2(stage: Stage) -> list[Row]:
    """Squid has no HTTP/2, and nginx has none towards an origin."""
    front = replace(stage.job(), http2_from_client=True)
    both = replace(front, origin_port=stage.origins.files_over_http2, http2_to_origin=True)
    for name in {KEYSTILE, "haproxy"}.intersection(stage.settings.peers):
        with stage.start(name, both) as proxy, Connection(proxy.route) as connection:
            connection.expect("/protocol", b"HTTP/2.0")
    from_client = per_request(stage, front, HTTP2, (KEYSTILE, "nginx", "haproxy"))
    throughout = per_request(stage, both, HTTP2, (KEYSTILE, "haproxy"))
    return [
        beside_peers("CPU per request, HTTP/2 from the client, µs", from_client),
        beside_peers("CPU per request, HTTP/2 on both sides, µs", throughout, charted=False),
    ]


def compressed(stage: Stage) -> list[Row]:
    """Of the peers, only nginx can replace text in a compressed reply."""

    def row(title: str, path: str) -> Row:
        masked = BODIES[path].replace(SECRET.encode(), b"*" * len(SECRET))

        def measure(proxy: Proxy) -> float:
            with Connection(proxy.route) as connection:
                size = connection.expect(path, masked).size
            load = Load(path, size, connections=8, options=["-H", "Accept-Encoding: gzip"])
            return microseconds(stage, proxy, load)

        samples = stage.each_peer(stage.job(), measure, (KEYSTILE, "nginx"))
        return beside_peers(title, samples, charted=False)

    return [
        row("CPU per gzip reply of 64 KiB, searched, µs", "/gzip/clean"),
        row("CPU per gzip reply of 64 KiB, with a secret masked, µs", "/gzip/echo"),
    ]


def per_request(stage: Stage, job: Job, load: Load, among: Collection[str]) -> Samples:
    return stage.in_turns(job, partial(microseconds, load=load), among)


def microseconds(stage: Stage, proxy: Proxy, load: Load) -> float:
    """oha cannot keep connections from one run to the next, so their cost is taken off."""
    load.touch(proxy.route)
    opening, first = proxy.spend(lambda: load.touch(proxy.route))
    # On a busy machine, a short run may end before it has got past the handshakes.
    for seconds in (stage.settings.seconds * 2**n for n in range(5)):
        cpu, replies = proxy.spend(partial(load.run, proxy.route, seconds))
        if replies >= 10 * first:
            return 1e6 * (cpu - opening) / (replies - first)
    raise Failure("too few requests got through; is the machine busy?")
