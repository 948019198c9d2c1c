"""Measures Keystile beside nono, nginx, HAProxy and Squid, and as its policy grows.

KEYSTILE_BIN names the binary; the default is target/release/keystile. The exit status is 0 if every
target is met, 1 if one is missed, and 2 if something could not be measured.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import ROOT, Failure, machine, peers
from harness.testbed import Settings, open_testbed
from report import chart, tables
from report.results import Results
from workloads import WORKLOADS, proof

PAGE = ROOT / "docs/performance.md"


def main() -> int:
    args = arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    results = Results.read(args.load) if args.load else measure(args)
    print(tables.render(results))
    if args.json:
        results.write(args.json)
    if args.chart:
        args.chart.write_text(chart.render(results))
    misses = [] if args.quick else results.misses()
    for row in misses:
        print(f"missed: {row.title}", file=sys.stderr)
    for failure in results.failures:
        print(f"not measured: {failure}", file=sys.stderr)
    if results.failures:
        return 2
    if args.update_docs:
        PAGE.write_text(tables.fill_in(PAGE.read_text(), results))
        PAGE.with_suffix(".svg").write_text(chart.render(results))
    return 1 if misses else 0


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/run", description=__doc__)
    add = parser.add_argument
    for flag, names in (("--workloads", list(WORKLOADS)), ("--peers", list(peers.OTHERS))):
        add(flag, nargs="*", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--skip", nargs="*", choices=WORKLOADS, default=[], metavar="NAME", help="workloads")
    add("--runs", type=int, default=3, help="runs of each measurement (default: %(default)s)")
    add("--duration", type=float, default=1.5, help="seconds in a run (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the result of every run")
    add("--chart", type=Path, metavar="FILE", help="draw the comparison as SVG")
    add("--load", type=Path, metavar="FILE", help="measure nothing: report what --json wrote")
    add("--update-docs", action="store_true", help="put tables and chart in docs/performance.md")
    add("--quick", action="store_true", help="small sizes, load from curl, and no targets")
    args = parser.parse_args()
    if args.quick and args.update_docs:
        parser.error("a --quick run gives no figures for the docs")
    if args.runs < 1 or not 0 < args.duration <= 60:
        parser.error("--runs must be at least 1, and --duration above 0 and at most 60")
    return args


def measure(args: argparse.Namespace) -> Results:
    binary = Path(os.environ.get("KEYSTILE_BIN") or ROOT / "target/release/keystile").resolve()
    if not binary.is_file():
        raise Failure(f"there is no {binary}: run `cargo build --release`, or set KEYSTILE_BIN")
    names = [peers.KEYSTILE, *(name for name in peers.OTHERS if name in args.peers)]
    results = Results(machine.hardware(), machine.versions(binary, names), args.runs, args.duration)
    disturbance = machine.Disturbance()
    settings = Settings(binary, names, args.runs, args.duration, args.quick)
    with open_testbed(settings) as testbed:
        proof.check(testbed)
        for name in (name for name in args.workloads if name not in args.skip):
            began = time.monotonic()
            try:
                results.rows += WORKLOADS[name](testbed)
            except (Failure, OSError, subprocess.SubprocessError) as error:
                results.failures.append(f"{name}: {error}")
            print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    results.disturbance = disturbance.fraction()
    return results


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError, subprocess.SubprocessError) as error:
        print(f"bench/run: {error}", file=sys.stderr)
        sys.exit(2)
