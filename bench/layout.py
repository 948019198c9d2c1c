"""Writes layout.ld, which has the linker put the code that `serve` runs side by side.

KEYSTILE_BIN names a release build with its symbols (CARGO_PROFILE_RELEASE_STRIP=false). Needs
valgrind and nginx. See "Layout" in docs/performance.md.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness import LOOPBACK, ROOT, SECRET
from harness.client import Connection, Route
from harness.machine import PROXY_CORE
from harness.origins import BODIES
from harness.peers import KEYSTILE, Place, keystile
from harness.server import PORTS, Command, serve
from harness.stage import Settings, Stage, open_stage

REPEATS = 200
# Long enough for every periodic task to have run.
REST_SECONDS = 6
CALLGRIND = ["valgrind", "--tool=callgrind", "--callgrind-out-file=trace"]
CALLGRIND += ["--demangle=no", "--compress-strings=no", "--separate-recs=1"]
USUAL_POLICY = """\
version: 1
secrets:
  key: { env: KEY }
services:
  github: { preset: github-api, secret: key, allow: ["GET /repos/**"] }
  shop:
    hosts: [shop.test]
    secret: key
    inject: bearer
    cookies: false
    allow:
      - GET /v1/**
"""


def main() -> None:
    binary = Path(os.environ["KEYSTILE_BIN"]).resolve()
    with open_stage(Settings(binary, [KEYSTILE], runs=1, seconds=1)) as stage:
        at_rest = trace(stage, lambda _: time.sleep(REST_SECONDS))
        tiers = {
            "Each request": repeated(trace(stage, requests) - at_rest),
            "Each connection": repeated(trace(stage, connections) - at_rest),
            "The start, and timers": set(at_rest | trace_usual_start(stage)),
        }
    lines, placed = [], set[str]()
    for title, names in tiers.items():
        lines += [f"/* {title} */", *map(sections, sorted(names - placed))]
        placed |= names
    head = "/* Written by `bench/run layout`. Do not edit. */\nSECTIONS { .text : {\n"
    tail = "\n/* The rest */\n*(.text .text.*)\n} } INSERT BEFORE .init;\n"
    (ROOT / "layout.ld").write_text(head + "\n".join(lines) + tail)


def sections(name: str) -> str:
    """The compiler puts a function that it takes for rare in a section of another name."""
    return f"*(.text.{name} .text.unlikely.{name})"


def requests(route: Route) -> None:
    with Connection(route) as connection:
        for _ in range(REPEATS):
            connection.expect("/small", BODIES["/small"])


def connections(route: Route) -> None:
    for _ in range(REPEATS):
        Connection(route).socket.close()


def repeated(instructions: Counter[str]) -> set[str]:
    return {name for name, count in instructions.items() if count >= 2 * REPEATS}


def trace(stage: Stage, work: Callable[[Route], None]) -> Counter[str]:
    """The instructions that each function runs in a start, one request and `work`."""
    job, port, authority = stage.job(), next(PORTS), stage.proxy_authority
    place = Place(stage.folder / str(port), port, next(PORTS), authority, stage.settings.binary)
    place.folder.mkdir()
    command = keystile(job, place)
    words = [*CALLGRIND, *command.words]
    with serve(replace(command, words=words), port, PROXY_CORE, place.folder):
        route = Route(port, job.origin_port, authority.cert, tunnels=True)
        with Connection(route) as connection:
            connection.expect("/small", BODIES["/small"])
        work(route)
    return own_costs((place.folder / "trace").read_text(), place.binary)


def trace_usual_start(stage: Stage) -> Counter[str]:
    """With a policy as people write it, the gateway's own CA and several threads."""
    port, binary = next(PORTS), stage.settings.binary
    folder = stage.folder / str(port)
    folder.mkdir()
    (folder / "keystile.yaml").write_text(USUAL_POLICY)
    flags = [f"--listen={LOOPBACK}:{port}", f"--admin={LOOPBACK}:{next(PORTS)}", "--threads=2"]
    words = [*CALLGRIND, binary, "serve", "--policy=keystile.yaml", "--state-dir=state", *flags]
    with serve(Command(words, {"KEY": SECRET}), port, PROXY_CORE, folder):
        time.sleep(REST_SECONDS)
    return own_costs((folder / "trace").read_text(), binary)


def own_costs(trace: str, binary: Path) -> Counter[str]:
    costs: Counter[str] = Counter()
    is_ours, name = False, ""
    # The line after a call has the callee's cost.
    for line in re.sub(r"\ncalls=.*\n.*", "", trace).splitlines():
        if line.startswith("ob="):
            is_ours = line == f"ob={binary}"
        elif line.startswith("fn="):
            name = pattern(line.removeprefix("fn="))
        elif is_ours and name and (cost := re.fullmatch(r"[-+*\d]+ (\d+)", line)):
            costs[name] += int(cost[1])
    return costs


def pattern(symbol: str) -> str:
    """Leaves out what changes from build to build. Empty for code that has no name."""
    if not re.fullmatch(r"[A-Za-z_][\w$.]*", symbol):
        return ""
    symbol = re.sub(r"17h[0-9a-f]{16}E.*|(\.(llvm|part|isra|constprop)\.\d+)+$", "*", symbol)
    return re.sub(r"^aws_lc_[\d_]+?_(?=\D)|(?<=Cs)[0-9A-Za-z]+_", "*", symbol)


if __name__ == "__main__":
    main()
