"""The time that `run` and `diff` take. A person waits for these, so it is wall-clock time."""

import json
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from harness import SECRET, Failure
from harness.machine import LOAD_CORE, PROXY_CORE
from harness.testbed import Testbed
from report.results import Row, alone

SAME, WIDENS = 0, 1


def run(testbed: Testbed) -> list[Row]:
    """With the caller's PATH and home folder, one preset, and a CA that is already made."""
    work = testbed.folder / "work"
    work.mkdir()
    jailed = [testbed.settings.binary, "run", "--preset", "anthropic"]
    jailed += ["--state-dir", testbed.folder / "run-state", "--", "true"]
    seconds_for(jailed, work)
    turns = range(10 * testbed.settings.runs)
    added = [1000 * (seconds_for(jailed, work) - seconds_for(["true"], work)) for _ in turns]
    return [alone("Time that `run` adds to a command, ms", added, at_most=150)]


def diff(testbed: Testbed) -> list[Row]:
    def seconds(old: list[str], new: list[str], status: int, excuse: str | None = None) -> float:
        for name, rules in (("old.yaml", old), ("new.yaml", new)):
            policy = {"services": {"api": {"hosts": "api.example.com", "allow": rules}}}
            (testbed.folder / name).write_text(json.dumps(policy))
        command = [testbed.settings.binary, "diff", "old.yaml", "new.yaml"]
        return seconds_for(command, testbed.folder, status, excuse)

    usual = [f"GET|POST /v1/team{n % 40}/*/thing{n}/**" for n in range(1000)]
    changes = [
        ([*usual, "DELETE /v1/**"], WIDENS),
        (usual[::-1], SAME),
        ([rule.replace("GET|POST", "ANY") for rule in usual], WIDENS),
    ]
    tangled = [f"GET /**/a{n}/**/b{n}/**" for n in range(1000)]
    runs = range(testbed.settings.runs)
    slowest = [max(seconds(usual, *change) for change in changes) for _ in runs]
    hard = [seconds(tangled, tangled[::-1], SAME, excuse="gave up") for _ in runs]
    return [
        alone("`diff` of 1,000 rules, s", slowest, at_most=2),
        alone("`diff` of 1,000 rules that are built to be too hard, s", hard, at_most=2),
    ]


def seconds_for(
    command: Sequence[object], folder: Path, status: int = 0, excuse: str | None = None
) -> float:
    """The command has both cores. It must exit with `status`, or else give `excuse`."""
    words = ["taskset", "--cpu-list", f"{LOAD_CORE},{PROXY_CORE}", *map(str, command)]
    env = os.environ | {"ANTHROPIC_API_KEY": SECRET}
    began = time.perf_counter()
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - began
    if done.returncode != status and not (excuse and excuse in done.stderr):
        raise Failure(f"exit status {done.returncode}: {done.stderr}")
    return seconds
