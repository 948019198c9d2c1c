"""Commands that a person waits for, so they are timed by the wall clock, with both cores."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import SECRET, Failure
from .machine import LOAD_CORE, PROXY_CORE


@dataclass(frozen=True)
class Finished:
    seconds: float
    output: str


def execute(
    command: Sequence[object],
    folder: Path,
    status: int = 0,
    excuse: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Finished:
    """The command must exit with `status`, or else give `excuse`."""
    words = ["taskset", "--cpu-list", f"{LOAD_CORE},{PROXY_CORE}", *map(str, command)]
    usual = {name: os.environ[name] for name in ("PATH", "HOME")}
    env = usual | {"ANTHROPIC_API_KEY": SECRET, "KEY": SECRET} | dict(env or {})
    began = time.perf_counter()
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - began
    if done.returncode != status and not (excuse and excuse in done.stderr):
        raise Failure(f"exit status {done.returncode}: {done.stderr}")
    return Finished(seconds, done.stdout)
