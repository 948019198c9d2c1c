"""How long the gateway and `run` take to start."""

import shutil
import time
from pathlib import Path

from harness.command import execute
from harness.pairs import Call
from harness.peers import KEYSTILE, NONO_OFFLINE
from harness.testbed import Proxy, Testbed
from report.results import Row, alone, beside_peers

FILES, FILES_PER_FOLDER = 100_000, 20
NONO_RUN = ["nono", "run", "-s", "--allow-cwd", "--allow-domain", "a.test", "--", "true"]


def first_reply(testbed: Testbed) -> list[Row]:
    def measure(proxy: Proxy) -> float:
        with Call().connect(proxy.route):
            return 1000 * (time.monotonic() - proxy.server.started)

    samples = testbed.each_peer(testbed.job(), measure)
    return [beside_peers("From start to first reply, ms", samples, 1, ("nono",))]


def run(testbed: Testbed) -> list[Row]:
    """With the caller's PATH, one preset, and a CA that is already made."""
    empty, large, home = (testbed.folder / name for name in ("empty", "large", "nono-home"))
    for folder in (empty, large, home):
        folder.mkdir()
    fill(large, testbed.settings.scaled(FILES))
    own = [testbed.settings.binary, "run", "--preset", "anthropic"]
    own += ["--state-dir", testbed.folder / "run-state", "--"]

    def until_exit(name: str) -> float:
        if name == KEYSTILE:
            return 1000 * execute([*own, "true"], empty).seconds
        return 1000 * execute(NONO_RUN, empty, env={"HOME": str(home), **NONO_OFFLINE}).seconds

    def until_command(folder: Path) -> float:
        began = time.time_ns()
        return (int(execute([*own, "date", "+%s%N"], folder).output) - began) / 1e6

    names = [name for name in (KEYSTILE, "nono") if name in testbed.settings.peers]
    # The first turn makes the state folder and fills the page cache.
    turns = range(1 + (1 if testbed.settings.quick else 10 * testbed.settings.runs))
    times = [{name: until_exit(name) for name in names} for _ in turns][1:]
    slower = [until_command(large) - until_command(empty) for _ in turns][1:]
    shutil.rmtree(large)
    samples = {name: [turn[name] for turn in times] for name in names}
    return [
        beside_peers("`run -- true`, ms", samples, 0.5, charted=False),
        alone("What 100,000 files in the working folder add to `run`'s start, ms", slower, 50),
    ]


def fill(project: Path, files: int) -> None:
    """With source files, since names in dependency folders need fewer checks."""
    for number in range(files // FILES_PER_FOLDER):
        folder = project / f"module{number // 50}" / f"part{number}"
        folder.mkdir(parents=True)
        for file in range(FILES_PER_FOLDER):
            (folder / f"source_file{file}.py").touch()
