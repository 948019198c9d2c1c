#!/usr/bin/env python3
"""Times `keystile diff` on policies of 1,000 rules.

Exits 1 if a comparison takes longer than the budget or gives the wrong answer. Giving up in time is
right only for the policy that is built to be too hard.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUDGET_SECONDS = 2.0
SAME, WIDENS, GAVE_UP = 0, 1, 2


def policy(rules: list[str]) -> str:
    head = "services:\n  api:\n    hosts: api.example.com\n    allow:\n"
    return head + "".join(f"      - {rule}\n" for rule in rules)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of keystile")
    binary = parser.parse_args().binary
    usual = [f"GET|POST /v1/team{n % 40}/*/thing{n}/**" for n in range(1000)]
    tangled = [f"GET /**/a{n}/**/b{n}/**" for n in range(1000)]
    cases = [
        ("one rule added", usual, [*usual, "DELETE /v1/**"], {WIDENS}),
        ("all reordered", usual, usual[::-1], {SAME}),
        ("all widened", usual, [r.replace("GET|POST", "ANY") for r in usual], {WIDENS}),
        ("tangled", tangled, tangled[::-1], {SAME, GAVE_UP}),
    ]
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder, "old.yaml"), Path(folder, "new.yaml")
        for name, before, after, expected in cases:
            old.write_text(policy(before))
            new.write_text(policy(after))
            start = time.perf_counter()
            done = subprocess.run([binary, "diff", old, new], capture_output=True, check=False)
            seconds = time.perf_counter() - start
            answered = done.returncode != GAVE_UP or b"gave up" in done.stderr
            passed &= answered and done.returncode in expected and seconds <= BUDGET_SECONDS
            print(f"{name}: {seconds:.2f} s, exit status {done.returncode}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
