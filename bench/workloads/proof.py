"""Shows, before anything is measured, that no peer is quick because it skips part of the job.

The rest is checked as the workloads run: the origins answer 401 without the secret, the clients
trust only the proxy's authority, and every response's status and size are known beforehand.
"""

import time
from dataclasses import replace

from harness import Failure
from harness.client import Connection, Route
from harness.origins import BODIES
from harness.peers import KEYSTILE, PEERS
from harness.testbed import Proxy, Testbed


def check(testbed: Testbed) -> None:
    for port in (testbed.origins.files, testbed.origins.live):
        if status(replace(testbed.direct(port), has_secret=False), "/small") != 401:
            raise Failure("an origin serves a client that lacks the secret")
    for name in testbed.settings.peers:
        with testbed.start(name, testbed.job()) as proxy:
            with Connection(proxy.route) as connection:
                connection.expect("/small", BODIES["/small"])
            if log := PEERS[name].log:
                wait_for_record(proxy, log)
            if name == KEYSTILE and status(proxy.route, "/private/file") != 403:
                raise Failure("it ignores its rules")
        with testbed.start(
            name, replace(testbed.job(), trust=testbed.proxy_authority.cert)
        ) as proxy:
            if status(proxy.route, "/small") < 500:
                raise Failure("it does not verify the origin's certificate")


def status(route: Route, path: str) -> int:
    with Connection(route) as connection:
        connection.send(path)
        return connection.receive().status


def wait_for_record(proxy: Proxy, log: str) -> None:
    deadline = time.monotonic() + 30
    while b"/small" not in (proxy.server.folder / log).read_bytes():
        if time.monotonic() > deadline:
            raise Failure("it does not log requests")
        time.sleep(0.02)
