"""The origins, and the bodies that go to and from them."""

import gzip
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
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
    """The origins' ports, and the folders that workloads fill."""

    files: int
    files_over_http2: int
    # See live_origin.py.
    live: int
    # These two are public, as registries and forges mostly are.
    registry: int
    git: int
    packages: Path
    repositories: Path


@contextmanager
def start_origins(folder: Path, leaf: Path) -> Iterator[Origins]:
    a, b, c, d, e = islice(PORTS, 5)
    ports = Origins(a, b, c, d, e, folder / "packages", folder / "repositories")
    for made in (folder / "files/gzip", folder / "live", ports.packages, ports.repositories):
        made.mkdir(parents=True)
    for path, body in BODIES.items():
        if path.startswith("/gzip/"):
            path, body = f"{path}.gz", gzip.compress(body)
        (folder / f"files{path}").write_bytes(body)
    values = {"port": ports.files, "http2_port": ports.files_over_http2, "registry": ports.registry}
    files = nginx("origin.conf", folder, leaf=leaf, secret=SECRET, **values)

    def python(module: str, port: int) -> Command:
        env = {
            "PYTHONPATH": str(ROOT / "bench"),
            "OPENSSL_CONF": str(ROOT / "bench/conf/openssl.cnf"),
            "GIT_PROJECT_ROOT": str(ports.repositories),
        }
        return Command([sys.executable, "-B", "-m", f"harness.{module}", port, leaf], env)

    with (
        serve(files, ports.files, LOAD_CORE, folder),
        serve(python("live_origin", ports.live), ports.live, LOAD_CORE, folder / "live"),
        serve(python("git_origin", ports.git), ports.git, LOAD_CORE, ports.repositories),
    ):
        yield ports
