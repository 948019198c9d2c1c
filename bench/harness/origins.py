"""The origins, and the bodies that go to and from them."""

import gzip
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import KIB, MIB, ROOT, SECRET
from .machine import LOAD_CORE
from .server import PORTS, Command, nginx, serve


def listing(note: str) -> bytes:
    """64 KiB of JSON that compresses as an API's does, with `note` in the middle."""
    chance = random.Random(1)
    items = [
        {"id": f"{chance.getrandbits(64):016x}", "title": f"Item {n} of the list", "state": "open"}
        for n in range(838)
    ]
    items[len(items) // 2]["note"] = note
    return json.dumps(items).encode()


BODIES = {
    "/small": random.Random(2).randbytes(KIB),
    "/large": random.Random(3).randbytes(MIB) * 64,
    "/gzip/clean": listing("nothing to hide"),
    "/gzip/echo": listing(SECRET),
}


@dataclass(frozen=True)
class Origins:
    """The origins' ports."""

    files: int
    files_over_http2: int
    # See live_origin.py.
    live: int


@contextmanager
def start_origins(folder: Path, leaf: Path) -> Iterator[Origins]:
    ports = Origins(next(PORTS), next(PORTS), next(PORTS))
    (folder / "files/gzip").mkdir(parents=True)
    for path, body in BODIES.items():
        if path.startswith("/gzip/"):
            path, body = f"{path}.gz", gzip.compress(body)
        (folder / f"files{path}").write_bytes(body)
    values = {"port": ports.files, "http2_port": ports.files_over_http2}
    files = nginx("origin.conf", folder, leaf=leaf, secret=SECRET, **values)
    live = Command(
        [sys.executable, "-B", "-m", "harness.live_origin", ports.live, leaf],
        {"PYTHONPATH": str(ROOT / "bench"), "OPENSSL_CONF": str(ROOT / "bench/conf/openssl.cnf")},
    )
    (folder / "live").mkdir()
    with (
        serve(files, ports.files, LOAD_CORE, folder),
        serve(live, ports.live, LOAD_CORE, folder / "live"),
    ):
        yield ports
