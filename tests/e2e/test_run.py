"""`keystile run` under bubblewrap, as a user without root."""

import fcntl
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import termios
from pathlib import Path

import pytest
import yaml
from test_registries import INDEX, WHEEL, pages, wheel

from harness.git import git_backend
from harness.keys import assert_no_key, new_key
from harness.origin import Response
from harness.process import Process, run, wait_for
from harness.user import PYTHON, SYSTEM_PATH, UID

WAIT = "echo ready; read line"


def is_running(marker):
    def has_marker(process):
        try:
            return marker.encode() in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return any(map(has_marker, Path("/proc").glob("[0-9]*")))


def test_curl_git_and_pip_work_with_a_key_that_they_never_hold(user, api, start_origin, key):
    seed = user.root / "repositories/app"
    seed.mkdir(parents=True)
    (seed / "README").write_text("from git\n")
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for args in (["init"], ["add", "README"], [*author, "commit", "-m", "Start"]):
        run("git", *args, home=seed)
    link = f'<a href="/packages/{WHEEL}">{WHEEL}</a>'.encode()
    index = {
        "/simple/greeting/": Response(link, headers={"Content-Type": "text/html"}),
        f"/packages/{WHEEL}": Response(wheel()),
    }
    services = {"api": api.service}
    for name, app in {"git": git_backend(seed.parent), "pypi": pages(index)}.items():
        origin = start_origin([f"{name}.corp.test"], app, [f"Bearer {key}"])
        place = {"hosts": [f"{name}.corp.test"], "upstream": origin.upstream}
        services[name] = place | {"inject": "bearer", "allow": ["GET|POST /**"]}
    user.policy(services)
    # pip as `pip install --user` leaves it.
    package = re.search(r" from (\S+)", run("pip", "--version", home=seed))[1]
    site = run(PYTHON, "-c", "import site; print(site.USER_SITE)", home=user.home).strip()
    shutil.copytree(package, Path(site, "pip"))
    user.write(".local/bin/pip", f'#!/bin/sh\nexec {PYTHON} -m pip "$@"\n', 0o755)
    user.env["PATH"] = f"{user.home}/.local/bin:{SYSTEM_PATH}"

    done = user.run(f"""set -e
        id -u
        curl -fsS -H "Authorization: Bearer $API_KEY" https://api.corp.test/v1/x >reply
        git clone -q https://git.corp.test/app/.git clone && cat clone/README
        pip -q install --disable-pip-version-check --index-url {INDEX} --target lib greeting
        {PYTHON} lib/greeting.py""")

    assert done.stdout == f"{UID}\nfrom git\nhello from a wheel\n"
    reply = (user.app / "reply").read_text()
    assert json.loads(reply)["ok"]
    assert_no_key(reply)
    assert "0 refused" in done.stderr


def test_servers_of_the_host_are_out_of_reach_and_the_commands_own_are_not(user, stack):
    tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    (user.app / "deep").mkdir()
    (user.home / "shared").mkdir()
    paths = [user.app / "deep/s", user.home / "shared/s", user.home / "s", user.root / "s"]
    names = [*map(str, paths), f"\0{user.root}"]
    for name in names:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(name)
        server.listen()
    for path in paths:
        path.chmod(0o777)
    code = f"""
import socket
def reaches(family, address):
    return socket.socket(family).connect_ex(address) == 0
print(reaches(socket.AF_INET, {tcp.getsockname()}), *(reaches(socket.AF_UNIX, n) for n in {names}))
"""
    assert user.python(code, "--no-isolation").split() == ["True"] * 6
    assert user.python(code, "--read", user.home / "shared").split() == ["False"] * 6

    own = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(urllib.request.urlopen(f"http://localhost:{server.server_port}/").status)
"""
    assert user.python(own) == "200\n"


def test_a_search_of_environment_proc_and_files_finds_no_secret(user, api, key):
    user.policy({"api": api.service}, {"file": "keys/api"})
    for name in ["app/keys/api", ".netrc", "other/.env"]:
        user.write(name, key)
    user.write("app/control", "PRIVATE KEY")
    user.env |= {"UNRELATED_TOKEN": new_key(), "WANTED": "passed on"}
    search = """
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
        curl -fsS https://api.corp.test/v1/x
        grep -rs -D skip -e "r3alk""3y" -e "PRIVATE KEY" "$HOME" /tmp /run/keystile/ca-* /var /etc
        echo; echo processes $(cat /proc/[0-9]*/comm); echo descriptors $(ls /proc/self/fd)"""
    leaking = ["bash", "-c", 'exec "$@" 7<../.netrc 77</', "bash"]

    seen = user.run(search, "--state-dir=state", "--env=WANTED", before=leaking).stdout

    assert "WANTED=passed on\n" in seen and "API_KEY=keystile-placeholder\n" in seen
    assert '"ok": true' in seen
    assert "control:PRIVATE KEY" in seen and "BEGIN PRIVATE KEY" not in seen
    assert re.search("\nprocesses (.*)", seen)[1].split().count("keystile") == 1
    assert "descriptors 0 1 2 3\n" in seen


def test_only_the_working_folder_and_what_is_granted_can_be_used(user):
    for name in ["notes", "docs/page", "out/old"]:
        user.write(name, "text")
    possible = ["touch new", "cat ../docs/page", "touch ../out/new", "touch ~/cache /tmp/x"]
    impossible = ["cat ../notes", "touch ../docs/new", "touch /usr/x", "touch /x", "ls /var/lib"]
    flags = ["--read", "../docs", "--write", "../out"]

    assert user.succeeding(possible + impossible, *flags) == possible

    assert (user.app / "new").exists() and (user.home / "out/new").exists()
    assert not (user.home / "cache").exists()


def test_tools_under_home_work_without_the_credentials_beside_them(user, key):
    def program(name, script):
        return user.write(name, f"#!/bin/sh\n{script}\n", 0o755)

    program(".cargo/bin/cargo", "exec ~/.rustup/toolchains/stable/bin/cargo")
    program(".rustup/toolchains/stable/bin/cargo", "echo cargo")
    program(".pyenv/shims/snake", "exec ~/.pyenv/libexec/pyenv")
    program(".pyenv/libexec/pyenv", "echo pyenv")
    program(".nvm/versions/node/v1/bin/nodelike", "cat ~/.nvm/versions/node/v1/lib/name")
    user.write(".nvm/versions/node/v1/lib/name", "nvm\n")
    tool = program(".local/share/pipx/venvs/tool/bin/tool", 'cat "$(dirname "$(realpath "$0")")"/../lib/name')
    user.write(".local/share/pipx/venvs/tool/lib/name", "pipx\n")
    (user.home / ".local/bin").mkdir()
    (user.home / ".local/bin/tool").symlink_to(tool)
    beside = [".cargo/credentials.toml", ".npmrc", ".nvm/versions/node/v1/etc/npmrc"]
    for name in [*beside, ".local/share/keyrings/login", ".local/bin/.env"]:
        user.write(name, key)
    folders = [".cargo/bin", ".pyenv/shims", ".nvm/versions/node/v1/bin", ".local/bin", ""]
    user.env["PATH"] = ":".join([*(str(user.home / name) for name in folders), SYSTEM_PATH])

    done = user.run("cargo; snake; nodelike; tool; ! grep -rs -D skip 'r3alk''3y' ~")

    assert done.stdout.split() == ["cargo", "pyenv", "nvm", "pipx"]


def test_home_and_the_root_are_no_working_folders(user, key):
    user.write(".ssh/id_ed25519", key)
    flags = ["--policy", user.app / "keystile.yaml"]
    assert "--write ." in user.run("true", *flags, cwd=user.home, status=2).stderr
    assert "project's folder" in user.run("true", *flags, "--write=/", cwd="/", status=2).stderr

    user.run("touch made && ! cat .ssh/id_ed25519", *flags, "--write=.", cwd=user.home)
    assert (user.home / "made").exists()


def test_the_gateways_files_cannot_be_changed_inside_the_working_folder(user, api, key):
    policy = user.policy({"api": api.service}, {"file": "../../key"}, "app/a/b/policy.yaml")
    user.write("app/key", key)
    (user.app / "logs").mkdir()
    (user.app / "links").mkdir()
    (user.app / "links/current").symlink_to("../a/b")
    before = policy.read_text()
    files = ["a/b/policy.yaml", "keystile.yaml", "certs/ca.pem", "logs/audit", "key"]
    changes = ["echo >>{}", "rm {}", "mv {} moved", "touch new; mv new {}", "ln {} second"]
    impossible = [change.format(name) for name in files for change in changes]
    impossible += [f"mv {name} moved" for name in ["a", "a/b", "certs", "logs", "state", "links"]]
    impossible += ["ln -sfn /tmp links/current", "cat key", "cat state/ca-key.pem"]
    impossible += ["touch state/x", "unshare --user true"]
    possible = ["cat a/b/policy.yaml", "touch a/b/other"]
    flags = ["--policy=links/current/policy.yaml", "--audit-log=logs/audit", "--state-dir=state"]

    assert user.succeeding(possible + impossible, *flags) == possible
    assert policy.read_text() == before


def test_a_rotated_secret_is_used_and_stays_hidden(user, api, key):
    user.policy({"api": api.service}, {"file": "config/key"})
    user.write("app/config/key", new_key())
    user.write("app/config/settings", "settings\n")
    call = "until curl -fs -o /dev/null https://api.corp.test/v1/x; do sleep 0.2; done"
    with user.start(f"{WAIT}; {call}; cat config/*") as command:
        command.expect("ready")
        user.write("app/config/next", key).rename(user.app / "config/key")
        assert command.finish().stdout == "ready\nsettings\n"


@pytest.mark.parametrize("name", ["key", "keystile.yaml"])
def test_the_run_ends_when_a_protected_file_is_replaced_from_outside(user, key, name):
    user.policy({}, {"file": "key"})
    user.write("app/key", key)
    with user.start(WAIT) as command:
        command.expect("ready")
        user.write("next", (user.app / name).read_text()).rename(user.app / name)
        wait_for(lambda: command.status, "the end")
        assert command.status == 2
        assert f"{name} was replaced from outside" in command.stderr


def test_the_run_ends_when_a_reload_names_a_secret_that_is_not_hidden(user):
    user.write("app/key", "text")
    with user.start(WAIT) as command:
        command.expect("ready")
        user.policy({}, {"file": "key"})
        wait_for(lambda: command.status, "the end")
        assert command.status == 2
        assert "only a new run can protect" in command.stderr


def test_root_has_no_capabilities_inside(user):
    user.become, user.has_users = [], False
    done = user.run("grep ^Cap /proc/self/status; ! cat /etc/shadow && ! umount keystile.yaml")
    assert {line.split()[1] for line in done.stdout.splitlines()} == {"0" * 16}
    assert user.run("find /proc/sys -type f -writable; echo x >/dev/stdout").stdout == "x\n"


def test_runs_share_a_state_folder_and_each_has_its_own_log(user, api, stack):
    user.policy({"api": api.service})
    script = f"{WAIT}; curl -fsS https://api.corp.test/v1/x"
    argv = user.argv(user.binary, "run", "--", "sh", "-c", script)
    commands = [stack.enter_context(Process(argv, user.home, user.env)) for _ in range(3)]
    for command in commands:
        command.expect("ready")
    for command in commands:
        command.finish()
    logs = (user.home / ".local/state/keystile/runs").glob("*.jsonl")
    records = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert len({r["sandbox_id"] for r in records if r["event"] == "request"}) == 3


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


def test_a_secrets_command_must_be_out_of_the_sandboxs_reach(user):
    secret = {"command": ["echo", "made-by-a-command"]}
    user.policy({}, secret)
    assert "`command` secret" in user.run("true", status=2).stderr

    outside = user.policy({}, secret, name="elsewhere/keystile.yaml")
    user.run("true", "--policy", outside)

    user.env["PATH"] = f"{user.app}/.venv/bin:{SYSTEM_PATH}"
    assert ".venv/bin" in user.run("true", "--policy", outside, status=2).stderr
