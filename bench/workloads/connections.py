"""CPU for a new connection: a full TLS handshake, one request, and the close."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness import DOMAIN, HOST
from harness.client import Route
from harness.pairs import Call
from harness.peers import KEYSTILE
from harness.testbed import Proxy, Testbed
from report.results import Row, beside_peers

CLIENTS = 8
WARM_UP = 32
# The cap for one run. Closed connections keep their ports for a minute, and ports are limited.
MOST = 10_000


def same_host(testbed: Testbed) -> list[Row]:
    samples = testbed.each_peer(
        testbed.job(), lambda p: cost(testbed, p, itertools.repeat(HOST, MOST))
    )
    return [beside_peers("CPU per new connection, µs", samples, 0.9, ("haproxy",))]


def new_hosts(testbed: Testbed) -> list[Row]:
    """Each connection needs a certificate minted, and a connection of its own to the origin."""
    hosts = [f"host{n}.{DOMAIN}" for n in range(MOST)]
    job = replace(testbed.job(), hosts=hosts)
    minting = (KEYSTILE, "squid")
    samples = testbed.each_peer(job, lambda proxy: cost(testbed, proxy, iter(hosts)), minting)
    return [beside_peers("CPU per connection to a new host, µs", samples)]


def cost(testbed: Testbed, proxy: Proxy, hosts: Iterator[str]) -> float:
    visit(proxy.route, iter(list(itertools.islice(hosts, WARM_UP))), seconds=60)
    return 1e6 * proxy.cost(lambda: visit(proxy.route, hosts, testbed.settings.seconds))


def visit(route: Route, hosts: Iterator[str], seconds: float) -> int:
    """Connects once for each host until the time is up, and returns the count."""
    deadline = time.monotonic() + seconds

    def client(_: int) -> int:
        count = 0
        for host in hosts:
            Call(host=host).connect(route).socket.close()
            count += 1
            if time.monotonic() > deadline:
                break
        return count

    with ThreadPoolExecutor(CLIENTS) as clients:
        return sum(clients.map(client, range(CLIENTS)))
