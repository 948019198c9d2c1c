"""CPU for moving large bodies."""

import zlib
from functools import partial

from harness import GIB, MIB
from harness.client import Connection
from harness.load import Load
from harness.origins import BODIES
from harness.packages import CODE
from harness.peers import KEYSTILE
from harness.testbed import Proxy, Testbed
from report.results import Row, beside_peers

CONNECTIONS = 4
UPLOAD_BYTES = 16 * MIB


def downloads(testbed: Testbed) -> list[Row]:
    body = BODIES["/large"]
    load = Load("/large", len(body), CONNECTIONS)

    def measure(testbed: Testbed, proxy: Proxy) -> float:
        with Connection(proxy.route) as connection:
            connection.expect(load.path, body)
        return seconds_per_gib(testbed, proxy, load, len(body))

    samples = testbed.in_turns(testbed.job(), measure)
    return [beside_peers("CPU per GiB downloaded, s", samples, 0.95, ("nono", "nginx", "haproxy"))]


def uploads(testbed: Testbed) -> list[Row]:
    """Leaves out Squid, which aborted most of these transfers, and nono."""
    load, job = upload(testbed), testbed.job(testbed.origins.live)
    among = (KEYSTILE, "nginx", "haproxy")
    samples = testbed.in_turns(job, partial(upload_cost, load=load), among)
    return [beside_peers("CPU per GiB uploaded, s", samples)]


def upload(testbed: Testbed) -> Load:
    """Uploads source code, as agents mostly do. It has many near misses for the leak guard."""
    size = testbed.settings.scaled(UPLOAD_BYTES)
    body = (CODE * (size // len(CODE) + 1))[:size]
    file = testbed.folder / "upload"
    file.write_bytes(body)
    return Load(f"/upload/{zlib.crc32(body)}", 0, CONNECTIONS, upload=file)


def upload_cost(testbed: Testbed, proxy: Proxy, load: Load) -> float:
    with Connection(proxy.route) as connection:
        connection.expect("/ready", b"")
    return seconds_per_gib(testbed, proxy, load, testbed.settings.scaled(UPLOAD_BYTES))


def seconds_per_gib(testbed: Testbed, proxy: Proxy, load: Load, size: int) -> float:
    return proxy.cost(lambda: load.run(testbed.settings, proxy.route) * size / GIB)
