"""CPU for moving large bodies."""

import zlib
from functools import partial

from harness import GIB, MIB, ROOT
from harness.client import Connection
from harness.oha import Load
from harness.origins import BODIES
from harness.peers import KEYSTILE
from harness.stage import Proxy, Stage
from report.results import Row, beside_peers

CONNECTIONS = 4
UPLOAD_BYTES = 16 * MIB


def downloads(stage: Stage) -> list[Row]:
    body = BODIES["/large"]
    load = Load("/large", len(body), CONNECTIONS)

    def measure(stage: Stage, proxy: Proxy) -> float:
        with Connection(proxy.route) as connection:
            connection.expect(load.path, body)
        return seconds_per_gib(stage, proxy, load, len(body))

    samples = stage.in_turns(stage.job(), measure)
    return [beside_peers("CPU per GiB downloaded, s", samples, 0.7, ("haproxy",))]


def uploads(stage: Stage) -> list[Row]:
    """Without Squid, which broke most of these off."""
    load, job = upload(stage), stage.job(stage.origins.live)
    samples = stage.in_turns(job, partial(upload_cost, load=load), (KEYSTILE, "nginx", "haproxy"))
    return [beside_peers("CPU per GiB uploaded, s", samples)]


def upload(stage: Stage) -> Load:
    """Of source code: agents mostly send that, and to the leak guard it is full of near misses."""
    text = b"".join(path.read_bytes() for path in sorted(ROOT.glob("src/proxy/*.rs")))
    body = (text * (UPLOAD_BYTES // len(text) + 1))[:UPLOAD_BYTES]
    file = stage.folder / "upload"
    file.write_bytes(body)
    return Load(f"/upload/{zlib.crc32(body)}", 0, CONNECTIONS, ["-m", "POST", "-D", str(file)])


def upload_cost(stage: Stage, proxy: Proxy, load: Load) -> float:
    with Connection(proxy.route) as connection:
        connection.expect("/ready", b"")
    return seconds_per_gib(stage, proxy, load, UPLOAD_BYTES)


def seconds_per_gib(stage: Stage, proxy: Proxy, load: Load, size: int) -> float:
    return proxy.cost(lambda: load.run(proxy.route, stage.settings.seconds) * size / GIB)
