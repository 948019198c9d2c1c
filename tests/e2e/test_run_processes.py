"""The processes of `keystile run`: signals, limits and the terminal."""

import fcntl
import os
import re
import signal
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from harness.process import Process, wait_for
from harness.user import PYTHON, SYSTEM_PATH


def is_running(marker):
    def has_marker(process):
        try:
            return marker.encode() in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return any(map(has_marker, Path("/proc").glob("[0-9]*")))


def test_root_has_no_capabilities_inside(user):
    user.become, user.has_users = [], False
    done = user.run("grep ^Cap /proc/self/status; ! cat /etc/shadow && ! umount keystile.yaml")
    assert {line.split()[1] for line in done.stdout.splitlines()} == {"0" * 16}
    assert user.run("find /proc/sys -type f -writable; echo x >/dev/stdout").stdout == "x\n"


def test_input_output_and_status_are_the_commands(user):
    with user.start('read line; echo "got $line"; exit 7') as command:
        command.send("text")
        assert (command.finish(check=False).stdout, command.status) == ("got text\n", 7)
    user.run("kill -KILL $$", status=137)
    for program, status in [("absent", 127), ("./keystile.yaml", 126)]:
        command = Process(user.argv(user.binary, "run", program), user.home, user.env)
        assert command.finish(check=False).status == status, str(command)


@pytest.mark.parametrize("name", ["TERM", "HUP", "INT"])
def test_a_signal_reaches_the_command(user, name):
    defaults = ["env", "--default-signal"]
    script = f"trap 'exit 9' {name}; echo ready; sleep 600 & wait"
    with user.start(script, before=defaults) as command:
        command.expect("ready")
        command.signal(signal.Signals[f"SIG{name}"])
        assert command.finish(check=False).status == 9


def test_an_ignored_signal_stays_ignored(user):
    assert user.run("kill -HUP $$; echo alive", before=["nohup"]).stdout == "alive\n"


@pytest.mark.parametrize("end", ["timeout", "exit", "kill"])
def test_nothing_outlives_the_run(user, end):
    marker = f"{user.root}/marker"
    user.write("app/stubborn", f"trap '' TERM; exec sh -c 'echo ready; sleep 600; :' {marker}")
    flags = ["--timeout=3s"] if end == "timeout" else []
    with user.start("setsid sh stubborn & read line; exit 0", *flags) as command:
        if end == "timeout":
            assert wait_for(lambda: command.status, "the timeout") == 124
        else:
            command.expect("ready")
            assert is_running(marker)
            command.finish() if end == "exit" else command.signal(signal.SIGKILL)
        wait_for(lambda: not is_running(marker), "the end of every process")


def test_cpu_time_and_memory_are_capped(user):
    user.run("while :; do :; done", "--cpu-time=1s", status=128 + signal.SIGXCPU)
    allocate = f"{PYTHON} -c 'bytearray(200 << 20)'"
    user.run(allocate, "--memory=400MiB")
    assert "MemoryError" in user.run(allocate, "--memory=100MiB", status=1).stderr


class Terminal:
    """An interactive shell on a terminal of its own."""

    def __init__(self, user):
        self.master, slave = os.openpty()
        os.set_blocking(self.master, False)
        self.screen = self.unread = ""
        shell = ["setsid", "--ctty", "env", "--default-signal", "bash", "--norc", "--noediting"]
        env = user.env | {"PATH": f"{user.root}:{SYSTEM_PATH}", "PS1": "outer> "}
        self.shell = subprocess.Popen(
            user.argv(*shell), stdin=slave, stdout=slave, stderr=slave, env=env
        )
        os.close(slave)
        self.expect("outer> ")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.screen)
        os.close(self.master)
        self.shell.kill()
        self.shell.wait()

    def type(self, keys, until):
        os.write(self.master, keys.encode())
        return self.expect(until)

    def expect(self, pattern):
        def shows():
            try:
                text = os.read(self.master, 65536).decode()
            except BlockingIOError:
                text = ""
            self.screen += text
            self.unread += text
            return re.search(pattern, self.unread)

        match = wait_for(shows, pattern)
        self.unread = self.unread[match.end() :]
        return match


def test_keys_and_resizing_work_on_a_terminal(user):
    code = """
import os, signal, sys
wanted = {signal.SIGINT, signal.SIGWINCH, signal.SIGCONT}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", os.isatty(0))
for _ in wanted:
    print(signal.Signals(signal.sigwait(wanted)).name, os.get_terminal_size().columns)
print("typed", input(), len(signal.sigpending()))
"""
    user.write("app/script.py", code)
    with Terminal(user) as terminal:
        terminal.type(f"keystile run {PYTHON} script.py\n", "ready True")
        fcntl.ioctl(terminal.master, termios.TIOCSWINSZ, struct.pack("4H", 30, 99, 0, 0))
        terminal.expect("SIGWINCH 99")
        terminal.type("\x03", "SIGINT")
        terminal.type("\x1a", "Stopped")
        terminal.type("fg\n", "SIGCONT")
        assert terminal.type("text\n", r"typed text (\d)")[1] == "0"
        terminal.expect("outer> ")

        terminal.type("keystile run sh -c 'echo $((6*7)); exec sleep 600'\n", "42")
        terminal.type("\x03", "outer> ")
        terminal.type("echo status $?\n", "status 130")


def test_a_shell_inside_has_job_control_and_the_terminal_comes_back(user):
    script = "keystile run --env 'PS1=inner> ' bash --norc --noediting; read x; echo \"then $x\""
    user.write("app/script", script)
    with Terminal(user) as terminal:
        terminal.type("sh script\n", "inner> ")
        terminal.type("sh -c 'echo $((6*7)); exec sleep 600'\n", "42")
        terminal.type("\x1a", r"Stopped[\s\S]*inner> ")
        terminal.type("kill -KILL %1; wait; exit; exit\n", "0 allowed")
        terminal.type("more\n", "then more")


def test_the_command_cannot_type_into_the_terminal(user):
    code = """
import errno, fcntl, termios
for request in termios.TIOCSTI, termios.TIOCLINUX:
    try:
        fcntl.ioctl(0, request, b"x")
    except OSError as error:
        print(errno.errorcode[error.errno], end=" ")
"""
    user.write("app/script.py", code)
    with Terminal(user) as terminal:
        terminal.type(f"keystile run {PYTHON} script.py\n", "EPERM EPERM ")
