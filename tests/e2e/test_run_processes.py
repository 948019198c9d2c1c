"""The processes of `keystile run`: signals, streams, limits, nesting and the terminal."""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from harness.process import Process, run, wait_for
from harness.user import PYTHON, SYSTEM_PATH, UID


def state_of(marker):
    """The state letter of a process with this in its command line."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if marker.encode() in (process / "cmdline").read_bytes():
                return (process / "stat").read_text().rpartition(") ")[2][0]
    return None


def is_running(marker):
    return state_of(marker) is not None


def test_root_has_no_capabilities_inside(user):
    user.become, user.has_users = [], False
    run("chown", "-R", "0:0", user.home, home=user.home)
    done = user.run("grep ^Cap /proc/self/status; ! cat /etc/shadow && ! umount keystile.yaml")
    assert {line.split()[1] for line in done.stdout.splitlines()} == {"0" * 16}
    assert user.run("find /proc/sys -type f -writable; echo x >/dev/stdout").stdout == "x\n"
    assert user.succeeding(["touch -c /dev/null", "echo >/dev/null"]) == ["echo >/dev/null"]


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
    errors = user.run(allocate, "--memory=100MiB", status=1).stderr
    assert "MemoryError" in errors and "binds each process" in errors


@pytest.fixture
def cgroup(user):
    """A cgroup with the memory controller, delegated to the user, who starts inside it."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in lines}
    if "memory" in own:
        top = start = Path(f"/sys/fs/cgroup/memory{own['memory']}", user.root.name)
        top.mkdir()
    else:
        top = Path(f"/sys/fs/cgroup{Path(own['']).parent}", user.root.name)
        start = top / "start"
        start.mkdir(parents=True)
        (top / "cgroup.subtree_control").write_text("+memory")
    run("chown", "-R", str(UID), top, home=user.home)
    user.become = ["sh", "-c", f'echo 0 >{start}/cgroup.procs && exec "$@"', "sh", *user.become]
    yield top
    wait_for(lambda: not (start / "cgroup.procs").read_text(), "the last process")
    start.rmdir()
    if top != start:
        top.rmdir()


def test_memory_binds_the_whole_tree_in_a_cgroup(user, cgroup):
    code = """
import os, sys, time
for _ in range(3):
    done, notify = os.pipe()
    if os.fork() == 0:
        held = b"x" * (60 << 20)
        os.close(notify)
        time.sleep(600)
    os.close(notify)
    os.read(done, 1)
if sys.argv[1] == "wait":
    sys.exit(128 + os.WTERMSIG(os.wait()[1]))
"""
    user.write("app/three.py", code)
    assert "--memory" not in user.run(f"{PYTHON} three.py exit", "--memory=400MiB").stderr
    errors = user.run(f"{PYTHON} three.py wait", "--memory=128MiB", status=137).stderr
    assert "reached its --memory limit" in errors
    assert not list(cgroup.glob("keystile-*"))


def test_the_cgroup_cannot_be_changed_and_goes_even_after_a_kill(user, cgroup):
    raise_limit = """
        mkdir /tmp/c; mount -t cgroup -o memory none /tmp/c || mount -t cgroup2 none /tmp/c || exit
        mkdir /tmp/c/child
        echo -1 >/tmp/c/memory.memsw.limit_in_bytes; echo -1 >/tmp/c/memory.limit_in_bytes
        echo max >/tmp/c/memory.max; echo ready; read line"""
    user.write("app/raise", raise_limit)
    with user.start("unshare -rmC sh raise", "--memory=128MiB", "--nested") as command:
        command.expect("ready")
        [made] = cgroup.glob("keystile-*")
        [limit] = list(made.glob("memory.max")) + list(made.glob("memory.limit_in_bytes"))
        assert int(limit.read_text()) == 128 << 20
        members = (made / "sandbox/cgroup.procs").read_text().split()
        assert members and str(command.pid) not in members
        command.signal(signal.SIGKILL)
        wait_for(lambda: not made.exists(), "the cgroup's removal")


def test_bubblewrap_works_inside_only_when_nested(user):
    inner = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev /usr/bin/seq 1"
    user.run(inner, status=1)
    assert user.run(inner, "--nested").stdout == "1\n"
    assert "/usr/bin/seq" in programs(user, inner, "--nested")
    policy = user.write("nested.yaml", "version: 1\nrun: {nested: true}\n")
    assert user.run(inner, "--policy", policy).stdout == "1\n"


@pytest.mark.parametrize("flag", ["--memory=1GiB", "--cpu-time=1s"])
def test_no_isolation_refuses_what_it_cannot_enforce(user, flag):
    assert "cannot enforce" in user.run("true", "--no-isolation", flag, status=2).stderr


def test_ubuntus_restriction_gets_one_command_that_installs_the_profile(user):
    # With the rest of /proc/sys/kernel covered, bubblewrap fails as it does there.
    switch = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    cover = f'mount -t tmpfs none /proc/sys/kernel && echo $0 >{switch} && exec "$@"'
    become = user.become
    user.become = ["unshare", "--mount", "sh", "-c", cover, "0", *become]
    assert "AppArmor" not in user.run("true", status=2).stderr
    user.become = ["unshare", "--mount", "sh", "-c", cover, "1", *become]
    [command] = re.findall(r"\n  (printf .*)", user.run("true", status=2).stderr)

    file = "/etc/apparmor.d/keystile"
    writer, rest = command.split(" | ")
    assert rest == f"sudo tee {file} && sudo apparmor_parser -r {file}"
    profile = run("sh", "-c", writer, home=user.home)
    assert f"profile keystile {user.binary} flags=(unconfined) {{\nuserns,\n" in profile
    if " version 3." in run("apparmor_parser", "--version", home=user.home):
        profile = profile.replace("abi/4.0", "abi/3.0").replace("userns,", "")
    path = user.write("profile", profile)
    run("apparmor_parser", "--skip-kernel-load", "--skip-cache", path, home=user.home)


def test_landlock_refuses_a_host_socket_that_appears_later(user, stack):
    def listen(name):
        # Bound under one name and then renamed, so that no kernel list shows its path.
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(user.root / "new"))
        server.listen()
        (user.root / "new").chmod(0o777)
        (user.root / "new").rename(user.home / name)

    code = """
import os, socket
own = socket.socket(socket.AF_UNIX)
own.bind("own")
own.listen()
os.mkdir("folder")
os.rename("own", "folder/own")
input("ready ")
names = ["folder/own", "../given", "deep/late"]
print(*(socket.socket(socket.AF_UNIX).connect_ex(name) == 0 for name in names))
"""
    user.write("app/script.py", code)
    (user.app / "deep").mkdir()
    listen("given")
    with user.start(f"{PYTHON} script.py", "--write=../given") as command:
        command.expect("ready")
        listen("app/deep/late")
        command.send("")
        _, own, given, late = command.finish().stdout.split()
    abi = ctypes.CDLL(None).syscall(444, None, 0, 1)  # landlock_create_ruleset's version query
    assert (own, given) == ("True", "True")
    assert late == "False" or abi < 9


def programs(user, script, *flags):
    """How often the log says that each path was started."""
    log = user.home / "programs.jsonl"
    log.unlink(missing_ok=True)
    user.run(script, "--audit-log", log, "--name=build", *flags)
    assert "an-argument" not in log.read_text()
    starts = {}
    for record in map(json.loads, log.read_text().splitlines()):
        if record["event"] == "program":
            assert record["sandbox"] == "build" and record["sandbox_id"] and record["role"]
            starts.setdefault(record["path"], []).append(record["count"])
    return starts


def test_the_log_has_each_program_that_started_and_no_other(user, api, key):
    user.policy({"api": api.service})
    user.write("app/static.c", "int main(void) { return 0; }")
    run("cc", "-static", "-o", "static", "static.c", home=user.app)
    user.write("app/tool", "#!/usr/bin/cat\n", 0o755)
    user.write("app/broken", "#!/absent\n", 0o755)
    user.write("app/first/seq", "not executable")
    user.write(f"app/named/{key}", "#!/usr/bin/true\n", 0o755)
    deep = user.write(f"app/{'d' * 250}/{'e' * 250}/long", "#!/usr/bin/true\n", 0o755)
    code = """
import ctypes, os
ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE, as some agents set it
if os.fork() == 0:
    os.execv("/usr/bin/id", ["id"])
os.wait()
ctypes.CDLL(None).prctl(4, 1)
os.execve(os.open("/usr/bin/uname", os.O_RDONLY), ["uname"], {})
"""
    user.write("app/hard.py", code)
    script = f"""
        for n in 1 2 3 4 5; do ./static an-argument; done
        ./tool; ./broken; ./first; named/*; dd*/*/long; {PYTHON} hard.py
        env PATH=/absent:first:/usr/bin seq 1; /proc/self/exe -c :"""

    once = ["/usr/bin/cat", "/usr/bin/env", "/usr/bin/seq", "/usr/bin/id", "/usr/bin/uname"]
    once += [os.path.realpath(PYTHON), f"{user.app}/tool", str(deep)[:512]]
    once += [f"{user.app}/named/{'*' * len(key)}"]
    assert programs(user, script) == {path: [1] for path in once} | {
        f"{user.app}/static": [1, 4],
        os.path.realpath("/bin/sh"): [1, 1],
        "/usr/bin/true": [1, 1],
    }


def test_endless_new_programs_are_only_counted(user):
    code = """
import os, shutil
shutil.copy("/usr/bin/true", "/tmp/0")
folder = "/tmp/" + "/".join(["\\1" * 240] * 2)
os.makedirs(folder)
for n in range(400):
    os.link("/tmp/0", f"{folder}/{n}")
    os.waitpid(os.posix_spawn(f"{folder}/{n}", ["true"], {}), 0)
"""
    user.write("app/many.py", code)
    starts = programs(user, f"exec {PYTHON} many.py")
    assert sum(map(sum, starts.values())) == 402
    assert len(starts) < 200 and starts[None][1] > 200


def test_debuggers_work_inside(user):
    script = "strace -f -e execve sh -c /usr/bin/true; gdb -batch -ex run --args /usr/bin/seq 7 7"
    done = user.run(script)
    assert re.search(r'execve\("/usr/bin/true".* = 0', done.stderr, re.DOTALL)
    assert "7\n" in done.stdout and "exited normally" in done.stdout


def shell(user, script):
    """Runs a script outside, in which `inside` runs its argument in a sandbox."""
    inside = f'inside() {{ {user.binary} run -- sh -c "$1"; }}'
    argv = user.argv("bash", "-c", f"{inside}\n{script}")
    return Process(argv, user.home, user.env).finish()


def test_a_stream_gives_no_more_than_its_direction(user):
    user.write("in", "input\n")
    user.write("out", "earlier\n")
    done = shell(user, """
        inside 'echo x >/proc/self/fd/0; chmod 777 /proc/self/fd/0; cat' <../in
        inside 'chmod 777 /proc/self/fd/1; echo later >/proc/self/fd/1' >>../out
        echo piped | { inside 'read x; echo injected >/proc/self/fd/0'; ! grep injected; }
        inside 'cat /proc/self/fd/0/in' <.. || echo refused""")  # fmt: skip
    assert done.stdout == "input\nrefused\n"
    for name, text in {"in": "input\n", "out": "earlier\nlater\n"}.items():
        path = user.home / name
        assert (path.read_text(), path.stat().st_mode & 0o777) == (text, 0o644)


def test_pipes_and_redirections_behave_as_without_a_sandbox(user):
    user.write("in", "1\n2\n3\n4\n")
    done = shell(user, """
        share() { read a; inside true; inside 'read b; echo got $b'; cat; }
        share <../in; cat ../in | share
        { read a; inside 'head -n 1; stat -L -c %F /dev/stdin'; cat; } <../in
        seq 300000 | inside cat | cmp - <(seq 300000)
        inside yes | head -n 1; echo ${PIPESTATUS[0]}
        inside 'for n in 1 2; do echo out; echo error >&2; done' 2>&1 | grep -x -e out -e error
        inside 'echo lost' >/dev/full || echo full""")  # fmt: skip
    shared = "got 2\n3\n4\n" * 2 + "2\nregular file\n3\n4\n"
    assert done.stdout == shared + "y\n141\n" + "out\nerror\n" * 2 + "full\n"


class Terminal:
    """An interactive shell on a terminal of its own."""

    def __init__(self, user, command=("bash", "--norc", "--noediting"), prompt="outer> "):
        self.master, slave = os.openpty()
        os.set_blocking(self.master, False)
        self.screen = self.unread = ""
        shell = ["setsid", "--ctty", "env", "--default-signal", *command]
        env = user.env | {"PATH": f"{user.root}:{SYSTEM_PATH}", "PS1": prompt, "TERM": "xterm"}
        self.shell = subprocess.Popen(
            user.argv(*shell), stdin=slave, stdout=slave, stderr=slave, env=env
        )
        os.close(slave)
        self.expect(prompt)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.screen[-4000:])
        os.close(self.master)
        self.shell.kill()
        self.shell.wait()
        wait_for(self.is_deserted, "the end of the terminal's processes")

    def is_deserted(self):
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session, *_ = stat.read_bytes().rpartition(b") ")[2].split()
                if int(session) == self.shell.pid and state != b"Z":
                    return False
        return True

    @property
    def is_raw(self):
        return not termios.tcgetattr(self.master)[3] & termios.ISIG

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


def test_the_command_cannot_signal_the_rest_of_the_job(user):
    script = "sleep 600 & keystile run sh -c 'kill -KILL 0'; echo status $?; kill $!; wait $!"
    user.write("app/script", script)
    with Terminal(user) as terminal:
        terminal.type("sh script; echo sleep $?\n", r"0 allowed[\s\S]*status 137[\s\S]*sleep 143")


def test_in_the_background_the_command_writes_but_cannot_read(user):
    user.write("app/script", "trap '' TTIN; echo started; read x </dev/tty; echo \"got $x\"")
    with Terminal(user) as terminal:
        terminal.type("set -b; keystile run sh script &\n", "Stopped")
        terminal.type("read y; echo shell $y\nprivate\n", "shell private")
        terminal.type("fg\n", "sh script\r\n")
        terminal.type("public\n", r"got public[\s\S]*outer> ")
        terminal.type(
            "keystile run seq 41 42 & wait; echo status $?\n", r"41\r\n42\r\n[\s\S]*status 0"
        )
        terminal.type("keystile run sh -c 'stty -echo; sleep 600' &\n", "Stopped")
        assert termios.tcgetattr(terminal.master)[3] & termios.ECHO
        terminal.type("kill %%\n", "Exit 143")


def test_lines_arrive_however_they_are_awaited_and_are_echoed_once(user):
    code = """
import select, sys, time
print("first", input().upper(), flush=True)
while not select.select([0], [], [], 0)[0]:
    time.sleep(0.01)
print("rest", repr(sys.stdin.read().upper()))
"""
    user.write("app/script.py", code)
    with Terminal(user) as terminal:
        terminal.type(f"keystile run {PYTHON} script.py\nahead\n", "first AHEAD\r\n")
        terminal.type("lateX\x7f\nopen\x04\x04", r"rest 'LATE\\nOPEN'[\s\S]*outer> ")
        assert [terminal.screen.count(word) for word in ["ahead", "late", "open"]] == [1, 1, 1]
        terminal.type("keystile run sleep 0.5 </dev/null\necho $((6*7))\n", "42")


def test_a_pager_keeps_the_keyboard(user):
    user.write("app/script", "seq 100; until [ -e done ]; do sleep 0.1; done")
    with Terminal(user) as terminal:
        terminal.type("keystile run sh script 2>/dev/null | less\n", r"\n23\r\n")
        terminal.type(" ", r"\n46\r\n")
        terminal.type(" ", r"\n69\r\n")
        (user.app / "done").touch()
        terminal.type("q", "outer> ")


def test_a_password_prompt_works_in_a_pipeline(user):
    user.write("app/script.py", "import getpass; print(input(), getpass.getpass().upper())")
    with Terminal(user) as terminal:
        terminal.type(f"echo piped | keystile run {PYTHON} script.py | cat\n", "Password: ")
        terminal.type("hidden\n", r"piped HIDDEN\r\n[\s\S]*outer> ")
        assert "hidden" not in terminal.screen and not terminal.is_raw


FULL_SCREEN = """
import os, signal, termios, tty
saved = termios.tcgetattr(0)
while True:
    tty.setraw(0)
    os.write(1, b"raw\\n" + os.ttyname(0).encode() + b".")
    while (key := os.read(0, 1)) not in b"\\x1ak":
        os.write(1, b"<%d>" % key[0])
    if key == b"k":
        os.kill(os.getpid(), signal.SIGKILL)
    termios.tcsetattr(0, termios.TCSADRAIN, saved)
    os.kill(0, signal.SIGTSTP)
"""


def test_a_full_screen_program_gets_every_key_and_the_modes_come_back(user):
    user.write("app/script.py", FULL_SCREEN)
    user.write("app/inside", f"setsid sh -c 'sleep 600; :' {user.root}/other & {PYTHON} script.py")
    user.write("app/script", "keystile run sh inside; echo status $?")
    with Terminal(user) as terminal:
        modes = termios.tcgetattr(terminal.master)
        terminal.type("sh script\n", r"raw\n/dev/pts/0\.")
        terminal.type("\x03\r\x13\x04", "<3><13><19><4>")
        terminal.type("\x1a", r"Stopped[\s\S]*outer> ")
        wait_for(lambda: state_of(f"{user.root}/other") == "T", "the rest to stop")
        terminal.type("fg\n", r"raw\n")
        terminal.type("a", "<97>")
        wait_for(lambda: state_of(f"{user.root}/other") == "S", "the rest to go on")
        terminal.type("k", r"0 allowed.*\r\n[\s\S]*status 137")
        assert termios.tcgetattr(terminal.master) == modes


def test_ctrl_z_does_not_stop_a_run_that_no_shell_could_continue(user):
    user.write("app/script.py", FULL_SCREEN)
    with Terminal(user, [user.binary, "run", PYTHON, "script.py"], "raw") as terminal:
        terminal.type("\x1a", "raw")
        terminal.type("k", "0 allowed")


@pytest.mark.parametrize("first", ["true", "stty -echo"])
def test_ctrl_c_ends_a_script_around_the_run(user, first):
    user.write("app/script", f"keystile run sh -c '{first}; echo ready; exec sleep 600'; echo next")
    with Terminal(user) as terminal:
        terminal.type("sh script\n", "ready")
        terminal.type("\x03", "outer> ")
        terminal.type("echo status $?\n", "status 130")
        assert "next" not in terminal.screen


def test_fg_is_not_lost_on_a_command_that_is_slow_to_stop(user):
    code = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
print("ready")
signal.sigwait([signal.SIGTSTP])
open("asked", "w").close()
input()
os.kill(os.getpid(), signal.SIGSTOP)
"""
    user.write("app/script.py", code)
    user.write("app/script", f"keystile run sh -c 'exec {PYTHON} script.py'; echo status $?")
    with Terminal(user) as terminal:
        terminal.type("sh script\n", "ready")
        terminal.type("\x1a", "Stopped")
        wait_for((user.app / "asked").exists, "the signal")
        terminal.type("fg\n\n", "status 0")


@pytest.mark.parametrize("first", ["true", "stty raw", "stty raw; echo ready; head -c 1"])
def test_a_command_that_stops_itself_still_times_out(user, first):
    user.write(
        "app/script", f"keystile run --timeout 4s sh -c '{first}; kill -STOP $$'; echo status $?"
    )
    with Terminal(user) as terminal:
        if "ready" in first:
            terminal.type("sh script\n", "ready")
            terminal.type("x", "status 124")
        else:
            terminal.type("sh script\n", "status 124")
        assert "Stopped" not in terminal.screen


@pytest.mark.parametrize("first", ["true", "stty -echo", "stty raw"])
def test_a_command_that_stops_itself_still_hears_keys(user, first):
    user.write("app/script", f"keystile run sh -c '{first}; kill -STOP $$; echo $((6*7))'")
    with Terminal(user) as terminal:
        terminal.type("sh script\n", "stopped itself")
        terminal.type("\x03", "outer> ")
        terminal.type("echo status $?\n", "status 130")
        terminal.type("sh script\n", "stopped itself")
        terminal.type("\x1a", "Stopped")
        terminal.type("fg\n", r"42[\s\S]*0 allowed")


@pytest.mark.parametrize("flags", [[], ["--no-isolation"]])
def test_a_signal_ends_a_command_that_has_stopped_itself(user, flags):
    user.write("app/script", f"exec sh -c 'kill -STOP $$; sleep 600' {user.root}/marker")
    with user.start("exec sh script", *flags) as command:
        wait_for(lambda: state_of(f"{user.root}/marker") == "T", "the stop")
        command.signal(signal.SIGTERM)
        assert command.finish(check=False).status == 143


def test_a_program_can_stop_the_job_on_a_key_of_its_own(user):
    user.write("app/inside", "stty raw; echo ready; head -c 1; kill -STOP $$; echo $((6*7))")
    user.write("app/script", "keystile run sh inside; true")
    with Terminal(user) as terminal:
        terminal.type("sh script\n", "ready")
        terminal.type("s", "Stopped")
        terminal.type("fg\n", r"42[\s\S]*0 allowed")


@pytest.mark.parametrize(
    ("cause", "job"),
    [
        ("read x", "{} &"),
        ("stty -echo; read x", "{} &"),
        ("echo text; read x <fifo", "stty tostop; {} &"),
        ("echo text; read x <fifo", "{} | sh -c 'read x; read x </dev/tty; cat' &"),
    ],
)
def test_a_job_that_stops_in_the_background_stops_the_whole_sandbox(user, cause, job):
    marker = f"{user.root}/other"
    other = f"setsid sh -c 'touch up; sleep 600; :' {marker} &"
    user.write("app/inside", f"mkfifo fifo; {other} until [ -e up ]; do sleep 0.1; done; {cause}")
    with Terminal(user) as terminal:
        terminal.type(f"set -b; {job.format('keystile run sh inside')}\n", "Stopped")
        wait_for(lambda: state_of(marker) == "T", "the rest to stop")
        terminal.type("fg\n", "sh inside")
        wait_for(lambda: state_of(marker) == "S", "the rest to go on")


def test_a_background_job_that_cannot_stop_goes_on(user):
    user.write("app/inside", "echo $((6*7))x; sleep 600")
    with Terminal(user) as terminal:
        terminal.type("stty tostop; (trap '' TTOU; keystile run sh inside) &\n", "42x")
        terminal.type("kill %%\n", "outer> ")


def test_all_output_comes_before_the_summary(user):
    with Terminal(user) as terminal:
        terminal.type("keystile run seq 20000\n", "0 allowed")
        lines = terminal.screen.replace("\r\r", "\r").split("\r\n")
        assert [int(line) for line in lines if line.isdigit()] == list(range(1, 20001))


def test_a_closed_terminal_ends_the_run(user):
    marker = f"{user.root}/marker"
    with Terminal(user) as terminal:
        terminal.type(f"keystile run sh -c 'trap \"\" HUP; echo $((6*7)); cat; :' {marker}\n", "42")
    wait_for(lambda: not is_running(marker), "the end of every process")


def test_without_isolation_the_terminal_comes_back_from_a_killed_shell(user):
    inner = "keystile run --no-isolation --env 'PS1=inner> ' bash --norc --noediting"
    user.write("app/script", f'{inner}; read x; echo "then $x"')
    with Terminal(user) as terminal:
        terminal.type("sh script\n", "inner> ")
        terminal.type("stty raw; kill -KILL $$\n", "0 allowed")
        terminal.type("more\r", "then more")
