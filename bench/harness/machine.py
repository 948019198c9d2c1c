"""The machine: the roles of its two cores, its installed programs, and its other load."""

import os
import re
import subprocess
import time
from pathlib import Path

from . import Failure

# With one core they share it, which is good enough to see that the benchmark works.
LOAD_CORE, PROXY_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    system = os.uname()
    processor = model[1] if model else system.machine
    return f"{os.cpu_count()} cores of {processor}, Linux {system.release.split('-')[0]}"


def versions(binary: Path, peers: list[str]) -> dict[str, str]:
    found = {}
    for name in peers:
        own = {"keystile": [str(binary), "--version"], "nono": ["nono", "--version"]}
        command = own.get(name, [name, "-v"])
        said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        if not (number := re.search(r"\d+(\.\d+)+", said)):
            raise Failure(f"{name} did not give its version")
        found[name] = number[0]
    return found


class Disturbance:
    """How much of the two cores went to work that is not the benchmark's."""

    def __init__(self) -> None:
        self.began, self.foreign = time.monotonic(), foreign_seconds()

    def fraction(self) -> float:
        """Call after all children have exited: only then is their CPU time counted as ours."""
        available = len({LOAD_CORE, PROXY_CORE}) * (time.monotonic() - self.began)
        return max(0, foreign_seconds() - self.foreign) / available


def foreign_seconds() -> float:
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in (f"cpu{LOAD_CORE}", f"cpu{PROXY_CORE}"):
            user, nice, system, _idle, _waiting, irq, softirq, stolen = map(int, counts[:8])
            ticks += user + nice + system + irq + softirq + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
