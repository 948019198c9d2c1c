"""A server under measurement: how it starts and stops, and what it has used."""

import itertools
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from . import LOOPBACK, ROOT, Failure

START_SECONDS = 120
# Below the ports that the kernel hands to clients. The network namespace is ours alone.
PORTS = itertools.count(10_000)


@dataclass(frozen=True)
class Command:
    words: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Server:
    """A process with its children, such as nginx's worker and Squid's certificate helper."""

    pid: int
    folder: Path
    # By `time.monotonic`.
    started: float

    @cached_property
    def family(self) -> list[int]:
        """Found at first use, which must come after the server has answered a request."""
        listing = subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True, check=False)
        return [self.pid, *map(int, listing.stdout.split())]

    def cpu(self) -> float:
        """CPU seconds so far, from the clock of clock_getcpuclockid(3): exact, unlike ticks."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.family)

    def resident(self) -> int:
        return self.bytes_of("Rss")

    def peak_resident(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0])

    def private(self) -> int:
        """The resident bytes that no file backs."""
        return self.bytes_of("Anonymous")

    def bytes_of(self, kind: str) -> int:
        text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.family)
        return 1024 * sum(map(int, re.findall(rf"\n{kind}: +(\d+) kB", text)))


@contextmanager
def serve(command: Command, port: int, core: int, folder: Path) -> Iterator[Server]:
    """Runs `command` on one core, and waits until it listens on `port`."""
    output, started = folder / "output", time.monotonic()
    with output.open("wb") as sink:
        child = subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *map(str, command.words)],
            cwd=folder,
            env={"PATH": os.environ["PATH"], **command.env},
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
        )
    try:
        deadline = started + START_SECONDS
        while not listens(port):
            if child.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"{command.words[0]} did not start:\n{output.read_text()[-1500:]}")
            time.sleep(0.001)
        yield Server(child.pid, folder, started)
    finally:
        child.terminate()
        try:
            child.wait(30)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def configure(name: str, folder: Path, /, **values: object) -> Path:
    """Copies conf/NAME into `folder`, with each `<key>` filled in."""
    template = (ROOT / "bench/conf" / name).read_text()
    path = folder / name
    path.write_text(re.sub(r"<(\w+)>", lambda key: str(values[key[1]]), template))
    return path


def nginx(site: str, folder: Path, /, **values: object) -> Command:
    main = configure("nginx.conf", folder, site=configure(site, folder, **values))
    return Command(["nginx", "-e", "stderr", "-p", folder, "-c", main])
