"""git, without the settings of whoever runs the benchmark."""

import os
import random
import subprocess
from pathlib import Path

from . import MIB, Failure

SETTINGS = ["user.name=bench", "user.email=bench@localhost", "core.compression=0", "gc.auto=0"]


def git(folder: Path, *words: object) -> None:
    options = [word for setting in SETTINGS for word in ("-c", setting)]
    command, env = ["git", *options, *map(str, words)], {"PATH": os.environ["PATH"]}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"git {words[0]}: {done.stderr}")


def commit_random_files(folder: Path, mebibytes: int) -> None:
    """They do not compress, so a pack of them is as large as they are."""
    chance = random.Random(4)
    (folder / ".gitattributes").write_text("* -delta\n")
    for number in range(mebibytes):
        (folder / f"file{number}").write_bytes(chance.randbytes(MIB))
    git(folder, "add", ".")
    git(folder, "commit", "--message", "Large")
