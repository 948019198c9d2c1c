"""CPU for a new connection: a full TLS handshake, one request, and the close."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness import DOMAIN, HOST
from harness.client import Route
from harness.pairs import Call
from harness.peers import PEERS
from harness.stage import Proxy, Stage
from report.results import Row, beside_peers

CLIENTS = 8
WARM_UP = 32
# In one run. Closed connections keep their ports for a minute, and there are only so many.
MOST = 10_000


def same_host(stage: Stage) -> list[Row]:
    samples = stage.each_peer(stage.job(), lambda p: cost(stage, p, itertools.repeat(HOST, MOST)))
    return [beside_peers("CPU per new connection, µs", samples, 0.9, ("haproxy",))]


def new_hosts(stage: Stage) -> list[Row]:
    """Each connection needs a certificate minted, and a connection of its own to the origin."""
    hosts = [f"host{n}.{DOMAIN}" for n in range(MOST)]
    job = replace(stage.job(), hosts=hosts)
    minting = [name for name, peer in PEERS.items() if peer.intercepts]
    samples = stage.each_peer(job, lambda proxy: cost(stage, proxy, iter(hosts)), minting)
    return [beside_peers("CPU per connection to a new host, µs", samples)]


def cost(stage: Stage, proxy: Proxy, hosts: Iterator[str]) -> float:
    visit(proxy.route, iter(list(itertools.islice(hosts, WARM_UP))), seconds=60)
    return 1e6 * proxy.cost(lambda: visit(proxy.route, hosts, stage.settings.seconds))


def visit(route: Route, hosts: Iterator[str], seconds: float) -> int:
    """Connects once for each host until the time is up, and says how often."""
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
