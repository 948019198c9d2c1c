"""Child processes: a clean environment, output in files, and an end by process id."""

import contextlib
import itertools
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

# Generous: only a failing test ever waits this long.
DEADLINE = 120

type Arg = str | Path

_serial = itertools.count(1)


class Process:
    """A program that runs in `home`, with only PATH, HOME and `env` in its environment."""

    def __init__(self, argv: Sequence[Arg], home: Path, env: Mapping[str, str] = {}) -> None:
        self._command = " ".join(map(str, argv))
        stem = f"{next(_serial)}-{Path(argv[0]).name}"
        logs = home.parent / "logs"
        logs.mkdir(exist_ok=True)
        self._stdout, self._stderr = logs / f"{stem}.out", logs / f"{stem}.err"
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._child = subprocess.Popen(
                argv,
                cwd=home,
                env={"PATH": os.environ["PATH"], "HOME": str(home), **env},
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __str__(self) -> str:
        return f"$ {self._command}\n[status {self.status}]\n{self.stdout}{self.stderr}"

    @property
    def stdout(self) -> str:
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def status(self) -> int | None:
        return self._child.poll()

    def send(self, line: str) -> None:
        assert self._child.stdin
        self._child.stdin.write(f"{line}\n".encode())
        self._child.stdin.flush()

    def expect(self, pattern: str) -> re.Match[str]:
        """Waits until either output matches."""
        return self.until(lambda: re.search(pattern, self.stdout + self.stderr), repr(pattern))

    def until[T](self, condition: Callable[[], T | None], what: str) -> T:
        """Like `wait_for`, but gives up as soon as this process has ended."""

        def check() -> T | None:
            ended = self.status is not None
            value = condition()
            assert value or not ended, f"ended before {what}:\n{self}"
            return value

        return wait_for(check, f"{what} from {self._command}")

    def finish(self, check: bool = True) -> Self:
        """Closes the input and waits for the end, which with `check` must be a success."""
        try:
            self._child.communicate(timeout=DEADLINE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {DEADLINE} s:\n{self}") from None
        finally:
            self.stop()
        assert self.status == 0 or not check, str(self)
        return self

    def signal(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def stop(self) -> None:
        """Asks the process to end, then kills whatever is left of its group."""
        if self._child.returncode is not None:
            return
        self._child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=DEADLINE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()


def run(*argv: Arg, home: Path, env: Mapping[str, str] = {}) -> str:
    """Runs a command that must succeed, and returns its standard output."""
    return Process(argv, home, env).finish().stdout


def wait_for[T](condition: Callable[[], T | None], what: str) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {DEADLINE} s for {what}"
        time.sleep(0.05)
    return value


_ports = itertools.count(20000)


def read_until(terminal: int, text: str) -> str:
    """Reads from a pseudo-terminal until `text` appears, and returns everything read."""
    shown = b""
    while text.encode() not in shown:
        assert select.select([terminal], [], [], DEADLINE)[0], shown
        shown += os.read(terminal, 65536)
    return shown.decode()


def free_port() -> int:
    """A port for a server that cannot pick its own.

    The network namespace is ours alone, and these lie below the range that the kernel hands out.
    """
    return next(_ports)
