"""A workload's test bed: running origins, and proxies that can be started in front of them."""

import os
import resource
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from . import Failure
from .certificates import Authority, make_authority
from .client import Route
from .machine import LOAD_CORE, PROXY_CORE
from .origins import Origins, start_origins
from .peers import PEERS, Instance, Job
from .server import PORTS, Server, serve

# Some peers size their tables by the limit on open files, so it is fixed here.
OPEN_FILES = 8192
TURNS = 4

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    binary: Path
    peers: list[str]
    runs: int
    seconds: float
    quick: bool

    def scaled(self, size: int) -> int:
        """A workload's size, which a quick run cuts to a fiftieth."""
        return max(1, size // 50) if self.quick else size


@dataclass(frozen=True)
class Proxy:
    server: Server
    route: Route
    admin_port: int

    def cost(self, work: Callable[[], float]) -> float:
        """The proxy's CPU seconds for each unit of work that `work` reports."""
        seconds, units = self.spend(work)
        return seconds / units

    def spend(self, work: Callable[[], float]) -> tuple[float, float]:
        before = self.server.cpu()
        units = work()
        return self.server.cpu() - before, units


@dataclass(frozen=True)
class Testbed:
    settings: Settings
    folder: Path
    origins: Origins
    origin_authority: Authority
    proxy_authority: Authority

    def job(self, origin_port: int | None = None) -> Job:
        return Job(origin_port or self.origins.files, self.origin_authority.cert)

    def direct(self, port: int) -> Route:
        return Route(port, port, self.origin_authority.cert, tunnels=False, has_secret=True)

    def each_peer(
        self, job: Job, measure: Callable[[Proxy], T], among: Collection[str] = PEERS
    ) -> dict[str, list[T]]:
        """Measures a fresh process for each run. Peers take turns, so drift is shared."""
        samples: dict[str, list[T]] = {name: [] for name in self.settings.peers if name in among}
        for _ in range(self.settings.runs):
            for name, runs in samples.items():
                with self.start(name, job) as proxy:
                    runs.append(measure(proxy))
        return samples

    def in_turns(
        self, job: Job, measure: Callable[["Testbed", Proxy], T], among: Collection[str] = PEERS
    ) -> dict[str, list[T]]:
        """Splits each run into short turns, since a shared host changes speed within seconds."""
        seconds = self.settings.seconds / TURNS
        brief = replace(self, settings=replace(self.settings, seconds=seconds))
        samples: dict[str, list[T]] = {name: [] for name in self.settings.peers if name in among}
        for _ in range(self.settings.runs):
            with ExitStack() as stack:
                proxies = {name: stack.enter_context(self.start(name, job)) for name in samples}
                for name, proxy in list(proxies.items()) * self.settings.scaled(TURNS):
                    samples[name].append(measure(brief, proxy))
        return samples

    @contextmanager
    def start(self, name: str, job: Job) -> Iterator[Proxy]:
        peer, port, authority = PEERS[name], next(PORTS), self.proxy_authority
        instance = Instance(
            self.folder / str(port), port, next(PORTS), authority, self.settings.binary
        )
        instance.folder.mkdir()
        route = Route(port, job.origin_port, authority.cert, peer.intercepts)
        try:
            with serve(peer.command(job, instance), port, PROXY_CORE, instance.folder) as server:
                yield Proxy(server, route, instance.admin_port)
        except (Failure, OSError) as error:
            raise Failure(f"{name}: {error}") from error
        finally:
            shutil.rmtree(instance.folder)


@contextmanager
def open_testbed(settings: Settings) -> Iterator[Testbed]:
    os.sched_setaffinity(0, [LOAD_CORE])
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    # Workers that have given up root must still read their files.
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="keystile-bench-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        origin, proxy = make_authority(folder, "origin"), make_authority(folder, "proxy")
        with start_origins(folder, origin.leaf) as origins:
            yield Testbed(settings, folder, origins, origin, proxy)
