"""A full-screen program on a terminal, driven through a tmux server of its own."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from harness.process import DEADLINE, Arg, Process

_ENDED = r"\[ended with status (\d+)\]"
# A program that is still starting drops keys, and a person would then press again.
_PRESS_AGAIN_AFTER = 15
# Agents treat an Enter that immediately follows text as part of a paste.
_PAUSE_BEFORE_ENTER = 0.5


class Tmux:
    def __init__(self, argv: Sequence[Arg], folder: Path, env: Mapping[str, str]) -> None:
        folder.mkdir()
        self._folder = folder
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", "socket"]
        self._server = Process([*self._tmux, "-D"], folder)
        self._server.until((folder / "socket").exists, "a socket")
        variables = {"TERM": "xterm-256color", "LANG": "C.UTF-8", **env}
        command = ["env", "-i", *map("=".join, variables.items()), *map(str, argv)]
        script = f'trap : TERM; {shlex.join(command)}; echo "[ended with status $?]"; exec cat'
        self._call("new-session", "-d", "-x", "120", "-y", "100", "sh", "-c", script)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._server:
            if not re.search(_ENDED, self.screen):
                os.killpg(int(self._call("display-message", "-p", "#{pane_pid}")), signal.SIGTERM)
                self._wait(lambda screen: re.search(_ENDED, screen), "the end")

    @property
    def screen(self) -> str:
        return self._call("capture-pane", "-p", "-J")

    def expect(self, pattern: str, answers: Mapping[str, str] = {}) -> list[str]:
        """Waits for `pattern`. Meanwhile presses the key for each question in `answers` that shows,
        and returns those questions."""
        asked: list[str] = []
        while True:
            screen = self._wait(
                lambda s: any(re.search(p, s) for p in [pattern, *answers]), pattern
            )
            question = next((q for q in answers if re.search(q, screen)), None)
            if question is None:
                return asked
            assert len(asked) < 30, f"no end of questions:\n{screen}"
            asked.append(question)
            self._press_until_changed(answers[question])

    def enter(self, line: str, echo: str | None = None) -> None:
        """`echo` is the pattern that shows the line, if that is not the line itself."""
        again = 0.0

        def is_typed(screen: str) -> bool:
            nonlocal again
            if re.search(echo or re.escape(line), screen):
                return True
            if time.monotonic() > again:
                if again:
                    self._call("send-keys", "C-u")
                self._call("send-keys", "-l", line)
                again = time.monotonic() + _PRESS_AGAIN_AFTER
            return False

        self._wait(is_typed, line)
        self._press_until_changed("Enter")

    def finish(self) -> str:
        """Waits for the program to succeed, and returns what it left on the screen."""
        screen = self._wait(lambda screen: re.search(_ENDED, screen), "the end")
        assert "[ended with status 0]" in screen, screen
        return screen

    def _press_until_changed(self, key: str) -> None:
        time.sleep(_PAUSE_BEFORE_ENTER)
        before, again = self.screen, time.monotonic() + _PRESS_AGAIN_AFTER
        self._call("send-keys", key)
        while self.screen == before:
            if time.monotonic() > again:
                self._call("send-keys", key)
                return
            time.sleep(0.1)

    def _wait(self, condition: Callable[[str], object], what: str) -> str:
        deadline = time.monotonic() + DEADLINE
        while not condition(screen := self.screen):
            if re.search(_ENDED, screen) or time.monotonic() > deadline:
                text = re.sub(r"\s*\n", "\n", screen)
                raise AssertionError(f"waited in vain for {what}:\n{text}")
            time.sleep(0.2)
        return screen

    def _call(self, *args: str) -> str:
        command = [*self._tmux, *args]
        return subprocess.check_output(command, cwd=self._folder, text=True, timeout=DEADLINE)
