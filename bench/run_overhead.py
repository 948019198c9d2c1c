#!/usr/bin/env python3
"""Measures the time that `keystile run` adds to a command, from start to exit.

Runs `true` bare and under `run` in turns, with the caller's PATH and home folder, one preset, and a
state folder that already has its CA. Exits 1 if the median is over the budget.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUDGET_MS = 150


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of keystile")
    parser.add_argument("--runs", type=int, default=50)
    args = parser.parse_args()
    if args.runs < 2:
        parser.error("--runs must be at least 2")

    with tempfile.TemporaryDirectory() as root:
        work = Path(root, "work")
        work.mkdir()
        jailed = [str(args.binary.resolve()), "run", "--preset", "anthropic"]
        jailed += ["--state-dir", f"{root}/state", "--", "true"]
        first = milliseconds(jailed, work)
        added = [milliseconds(jailed, work) - milliseconds(["true"], work) for _ in range(args.runs)]

    median = statistics.median(added)
    report = {
        "runs": args.runs,
        "median_ms": round(median, 1),
        "p95_ms": round(statistics.quantiles(added, n=20, method="inclusive")[-1], 1),
        "first_run_ms": round(first, 1),
        "cores": os.cpu_count(),
        "load": round(os.getloadavg()[0], 2),
    }
    print(json.dumps(report, indent=2))
    return int(median > BUDGET_MS)


def milliseconds(argv: list[str], folder: Path) -> float:
    env = os.environ | {"ANTHROPIC_API_KEY": "made-up-key-for-the-benchmark"}
    start = time.perf_counter()
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
    elapsed = time.perf_counter() - start
    if done.returncode != 0:
        print(done.stderr, file=sys.stderr)
        sys.exit(2)
    return elapsed * 1000


if __name__ == "__main__":
    sys.exit(main())
